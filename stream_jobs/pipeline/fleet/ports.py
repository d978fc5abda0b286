"""Follows a node's InfiniBand and RoCE ports from one reading to the next."""

from collections.abc import Sequence

from msgspec import Struct

from schemas.clock import DAY_MS, HOUR_MS
from schemas.events import Port
from schemas.text import clean_name

_MAX_PORTS = 64
_FLAPS = ("link_downed", "link_error_recovery")
_ERRORS = (
    "symbol_error",
    "port_rcv_errors",
    "local_link_integrity_errors",
    "excessive_buffer_overrun_errors",
    "rnr_nak_retry_err",
)
_COUNTED = frozenset(_FLAPS + _ERRORS)
# A port that has been worse for this long has been unplugged or recabled for good.
_PERMANENT_AFTER_MS = 7 * DAY_MS


class _PortState(Struct, array_like=True):
    counters: dict[str, int]
    # Zero for a port that has never been up: many are simply not cabled.
    best_gbit_s: float = 0
    bad_since_ms: int | None = None
    flapped_ms: int | None = None
    erred_ms: int | None = None


class Ports(Struct):
    states: dict[str, _PortState] = {}
    flaps: int = 0
    errors: int = 0

    @property
    def bad(self) -> list[str]:
        return [name for name, state in self.states.items() if state.bad_since_ms is not None]

    def update(self, ports: Sequence[Port], time_ms: int) -> bool:
        """Returns whether any port has changed."""
        if [port.name for port in ports] == list(self.states) and all(
            map(_is_as_before, self.states.values(), ports)
        ):
            return False
        listed = {clean_name(port.name): port for port in ports}
        flaps = 0
        for name in list(dict.fromkeys([*self.states, *listed]))[:_MAX_PORTS]:
            port, state = listed.get(name, Port(name)), self.states.setdefault(name, _PortState({}))
            gbit_s = _gbit_s(state, port)
            if gbit_s >= state.best_gbit_s or time_ms - (state.bad_since_ms or time_ms) > _PERMANENT_AFTER_MS:
                state.best_gbit_s, state.bad_since_ms = gbit_s, None
            elif state.bad_since_ms is None:
                state.bad_since_ms = time_ms
            if risen := _rise(state, port, _FLAPS):
                flaps, state.flapped_ms = max(flaps, risen), time_ms
            if risen := _rise(state, port, _ERRORS):
                self.errors, state.erred_ms = self.errors + risen, time_ms
        # A switch that restarts takes every port down at once, which is one event.
        self.flaps += flaps
        return True

    def by_trouble(self, now_ms: int) -> dict[str, list[str]]:
        lately_ms = now_ms - HOUR_MS
        return {
            "port down": self.bad,
            "port flaps": [name for name, each in self.states.items() if (each.flapped_ms or 0) > lately_ms],
            "port errors": [name for name, each in self.states.items() if (each.erred_ms or 0) > lately_ms],
        }


def _gbit_s(state: _PortState, port: Port) -> float:
    """Not every port reports its rate, and then it is only up or down."""
    return (port.rate_gbit_s or state.best_gbit_s or 1) if port.state in ("active", "armed") else 0


def _is_as_before(state: _PortState, port: Port) -> bool:
    known = state.counters
    return (
        state.bad_since_ms is None
        and _gbit_s(state, port) == state.best_gbit_s
        and known.items() <= port.counters.items()
        and (len(known) == len(_COUNTED) or _COUNTED.intersection(port.counters) == known.keys())
    )


def _rise(state: _PortState, port: Port, names: tuple[str, ...]) -> int:
    """The most that any of these counters rose, since one event moves several of them."""
    counts = {name: min(max(port.counters[name], 0), 2**40) for name in names if name in port.counters}
    risen = max((count - state.counters.get(name, count) for name, count in counts.items()), default=0)
    state.counters |= counts
    return max(risen, 0)
