"""Says in words how an attempt exited."""

import signal

from schemas.runs import (
    DELETED,
    EVICTED,
    GPU_OUT_OF_MEMORY,
    NODE_LOST,
    OUT_OF_MEMORY,
    OUT_OF_TIME,
    PREEMPTED,
    REQUEUED,
    Exit,
)

_BY_REASON = {
    **dict.fromkeys(OUT_OF_MEMORY, "was killed for lack of host memory"),
    **dict.fromkeys(OUT_OF_TIME, "reached its time limit"),
    **dict.fromkeys(PREEMPTED, "was preempted"),
    **dict.fromkeys(EVICTED, "was evicted"),
    **dict.fromkeys(NODE_LOST, "lost its node"),
    GPU_OUT_OF_MEMORY: "ran out of GPU memory",
    DELETED: "was deleted",
    "CANCELLED": "was cancelled",
    "REVOKED": "was revoked",
    REQUEUED: "was requeued",
}
# These say no more than the exit code does.
_PLAIN_REASONS = ("", "Error", "FAILED")
# Linux's numbers, which the machine that reads this may not share beyond the first few.
_SIGNALS = {7: "SIGBUS", 10: "SIGUSR1", 12: "SIGUSR2"} | {
    number: signal.Signals(number).name for number in (1, 2, 3, 4, 6, 8, 9, 11, 13, 14, 15)
}


def signal_of(exit: Exit) -> str | None:
    return _SIGNALS.get((exit.code or 0) - 128)


def exit_words(exit: Exit) -> str:
    """
    >>> exit_words(Exit(0, "failed", "Error", 139)), exit_words(Exit(0, "failed", "TIMEOUT"))
    ('exited with code 139 (SIGSEGV)', 'reached its time limit (TIMEOUT)')
    """
    if exit.outcome == "succeeded":
        return "finished with exit code 0"
    if exit.reason in (DELETED, "CANCELLED", "REVOKED", REQUEUED):
        return _BY_REASON[exit.reason] + (f" after exit code {exit.code}" if _failed_first(exit) else "")
    if words := _BY_REASON.get(exit.reason):
        return f"{words} ({exit.reason})"
    notes = ", ".join(
        filter(None, (signal_of(exit), (exit.reason not in _PLAIN_REASONS and exit.reason) or ""))
    )
    if exit.code is None and exit.outcome == "unknown":
        return "gave up its GPUs"
    return ("failed" if exit.code is None else f"exited with code {exit.code}") + f" ({notes})" * bool(notes)


def _failed_first(exit: Exit) -> bool:
    return exit.reason == REQUEUED and bool(exit.code)
