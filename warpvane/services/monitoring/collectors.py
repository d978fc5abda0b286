"""The probes of `collect`, `collect-cluster` and `watch`."""

import time
from collections import Counter
from collections.abc import Callable, Iterator

from collectors.agent import Agent
from collectors.publishing.spool import Spool
from warpvane.services.monitoring.probe import Metric, PlainProbe, Values

# A poll of a node whose every GPU hangs waits for each in turn.
_STUCK_S = 600


def spool_metrics(spools: list[Spool]) -> Iterator[Metric]:
    waiting, shed = sum(each.waiting for each in spools), sum(each.shed for each in spools)
    yield Metric("spool_waiting", "Events that are yet to be acknowledged.", (), {(): waiting})
    yield Metric("spool_shed_total", "Events that a full spool has dropped.", (), {(): shed})


class SpoolProbe(PlainProbe):
    def __init__(self, spool: Spool, source_problem: Callable[[], str | None]) -> None:
        super().__init__(lambda: source_problem() or spool.held_up)
        self._spool = spool

    def metrics(self) -> Iterator[Metric]:
        return spool_metrics([self._spool])


class AgentProbe(SpoolProbe):
    """A node with a broken GPU is ready, or the very collector that matters would look like the fault."""

    def __init__(self, spool: Spool, agent: Agent, interval_s: float) -> None:
        super().__init__(spool, lambda: None if agent.last_poll else "it is starting")
        self._agent = agent
        self._interval_s = interval_s

    def stuck(self) -> str | None:
        look = self._agent.last_poll
        still_s = time.monotonic() - look.at_s if look else 0
        return (
            f"it has taken no sample for {still_s:.0f} s" if still_s > self._interval_s + _STUCK_S else None
        )

    def metrics(self) -> Iterator[Metric]:
        yield from super().metrics()
        if look := self._agent.last_poll:
            yield Metric("node_gpus_expected", "GPUs that this node has had.", (), {(): look.gpus_known})
            yield Metric("node_gpus_reporting", "GPUs that answered the last look.", (), {(): look.gpus_read})
            kinds: Values = {(kind,): n for kind, n in Counter(each.kind for each in look.problems).items()}
            yield Metric("node_problems", "What the collector can't see, by kind.", ("kind",), kinds)
