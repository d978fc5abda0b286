"""Threads that can be abandoned. Python waits at exit for those of an ordinary pool, stuck or not."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

_Result = TypeVar("_Result")


class Daemons(ThreadPoolExecutor):
    def submit(self, work: Callable[..., _Result], /, *args: Any, **options: Any) -> Future[_Result]:
        future: Future[_Result] = Future()
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                future.set_result(work(*args, **options))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return future


def run_async(work: Coroutine[Any, Any, _Result]) -> _Result:
    """A loop looks names up in its pool, and a name server can be as silent as any other."""
    with asyncio.Runner() as runner:
        runner.get_loop().set_default_executor(Daemons())
        return runner.run(work)
