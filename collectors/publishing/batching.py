"""Lets events wait for the next tick, since a broker's cost is per request and hardly per byte."""


def may_wait(log_ms: int, interval_ms: int, batch_s: int) -> bool:
    """Whether the next tick is in the same window, so that waiting for it makes nothing late.

    >>> [may_wait(ms, 10_000, 30) for ms in (4_000, 14_000, 24_000)], may_wait(4_000, 10_000, 0)
    ([True, True, False], False)
    """
    return batch_s > 0 and (log_ms + interval_ms) // (1000 * batch_s) == log_ms // (1000 * batch_s)
