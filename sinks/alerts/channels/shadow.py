"""Takes a channel's place in shadow mode, so that what would have been sent is stored and logged."""

from sinks.alerts.channels.base import Channel, Notice

SHADOW_SUFFIX = " (shadow)"
SHADOW_NOTICE = "This is shadow mode: alerts are routed and stored, and nothing is sent."


class Shadow(Channel):
    """Has a name of its own, so that the real channel's notification log is empty when the mode ends."""

    def __init__(self, real: Channel) -> None:
        super().__init__(real.name + SHADOW_SUFFIX)
        self.wanted_reasons, self.backlog, self.keeps_state = (
            real.wanted_reasons,
            real.backlog,
            real.keeps_state,
        )
        self._real = real

    async def send(self, notice: Notice) -> None:
        """The queue's row is the record."""

    async def close(self) -> None:
        await self._real.close()
