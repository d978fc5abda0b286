"""Lets the server work on the next queries while we read a large answer."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from threading import Thread
from typing import TypeVar

# Prometheus gives a query one core, and has its own rules and dashboards to serve.
_QUERIES_AT_ONCE = 2
_Answer = TypeVar("_Answer")


def answers(
    names: Iterable[str], ask: Callable[[str], _Answer], is_large: Callable[[_Answer], bool]
) -> Iterator[tuple[str, _Answer]]:
    """In the order of `names`. An error is raised in its turn."""
    waiting, asked = deque(names), deque[tuple[str, Future[_Answer]]]()
    while asked or waiting:
        if asked:
            name, future = asked.popleft()
            answer = future.result()
        else:
            answer = ask(name := waiting.popleft())
        while waiting and len(asked) < _QUERIES_AT_ONCE and is_large(answer):
            asked.append((waiting[0], _in_background(ask, waiting.popleft())))
        yield name, answer


def _in_background(ask: Callable[[str], _Answer], name: str) -> Future[_Answer]:
    """An executor's threads would keep the program from ending on Ctrl-C until the server had answered."""
    future: Future[_Answer] = Future()

    def run() -> None:
        try:
            future.set_result(ask(name))
        except Exception as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future
