"""Run the tiers' blocking work in threads, and see their tasks through."""

import asyncio
import errno
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from milepost.core.protocols import Postponed, StepFailed

T = TypeVar("T")

PARALLEL_COPIES = 4  # enough to keep a solid-state disk busy while others hash
MAX_THREADS = 4 * PARALLEL_COPIES  # so that a short job does not queue behind copies

PASSING_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.EMFILE, errno.ETIMEDOUT)


class Threads:
    """A pool of threads, and the tasks that must end before it is closed."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(MAX_THREADS, thread_name_prefix="tiers")
        self._tasks: set[asyncio.Task[Any]] = set()

    async def run(self, work: Callable[..., T], *arguments: object) -> T:
        """Run blocking work in a thread. An OSError is raised as StepFailed."""
        try:
            return await asyncio.get_running_loop().run_in_executor(
                self._executor, work, *arguments
            )
        except OSError as error:
            if error.errno in PASSING_ERRORS:
                raise Postponed(error.strerror) from error
            raise StepFailed(error.strerror or str(error)) from error

    async def run_all(self, jobs: Iterable[Callable[[], None]]) -> None:
        """Run jobs a few at a time.

        After a failure no more start, and it is raised once the others have ended.
        """
        waiting = list(jobs)[::-1]

        async def work() -> None:
            try:
                while waiting:
                    await self.run(waiting.pop())
            finally:
                waiting.clear()

        workers = [work() for _ in range(PARALLEL_COPIES)]
        for outcome in await asyncio.gather(*workers, return_exceptions=True):
            if outcome:
                raise outcome

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start a task that `settle` waits for. A StepFailed that nobody awaits is ignored."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    async def finish(self, work: Coroutine[Any, Any, T]) -> T:
        """Await work that goes on if the caller is cancelled.

        A thread cannot be stopped, and its result must count.
        """
        return await asyncio.shield(self.spawn(work))

    async def settle(self) -> None:
        """Wait until no task is left."""
        while self._tasks:
            await asyncio.wait(self._tasks)

    async def close(self) -> None:
        """Wait for the tasks, and end the threads."""
        await self.settle()
        self._executor.shutdown(wait=False)

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if task.cancelled():
            return
        error = task.exception()
        if error and not isinstance(error, StepFailed):
            task.get_loop().call_exception_handler(
                {"message": "a task of the store failed", "exception": error}
            )
