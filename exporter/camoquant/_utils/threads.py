"""Thread-based prefetching and memory limits. Pillow, OpenCV and all runtimes release the GIL while they compute."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from threading import Condition

_AVAILABLE_CORE_COUNT = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
CORE_COUNT = max(_AVAILABLE_CORE_COUNT // int(os.environ.get("LOCAL_WORLD_SIZE") or 1), 1)
"""The number of CPU cores for this process. Under torchrun, the cores are divided among the local processes."""

THREAD_COUNT = min(CORE_COUNT, 8)
"""The number of worker threads. It is capped because each thread keeps a decoded image in memory."""


def prefetch_results[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Generator[Result, None, None]:
    """Yield `function(item)` for each of `items` in order, computing a bounded number of results in advance."""
    pool = ThreadPoolExecutor(THREAD_COUNT)
    pending_futures = deque[Future[Result]]()
    try:
        for item in items:
            pending_futures.append(pool.submit(function, item))
            if len(pending_futures) > 2 * THREAD_COUNT:
                yield pending_futures.popleft().result()
        while pending_futures:
            yield pending_futures.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


class MemoryBudget:
    """A limit of `capacity_bytes` on the total memory that concurrent threads reserve."""

    def __init__(self, capacity_bytes: int) -> None:
        self._capacity_bytes = capacity_bytes
        self._reserved_bytes = 0
        self._condition = Condition()

    @contextmanager
    def reserve_bytes(self, byte_count: int) -> Iterator[None]:
        """Block until `byte_count` bytes are available, and reserve them for the duration of the context.

        A request that exceeds the capacity is granted once no other reservation is active.
        """
        with self._condition:
            self._condition.wait_for(
                lambda: not self._reserved_bytes or self._reserved_bytes + byte_count <= self._capacity_bytes
            )
            self._reserved_bytes += byte_count
        try:
            yield
        finally:
            with self._condition:
                self._reserved_bytes -= byte_count
                self._condition.notify_all()
