"""Reading the next batch while the model works on this one."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")
_END = object()


def prefetched(items: Iterable[T]) -> Iterator[T]:
    """A thread is enough, because PyAV and torch both release the interpreter lock."""
    source = iter(items)
    with ThreadPoolExecutor(1) as reader:
        coming: Any = reader.submit(next, source, _END)
        while (item := coming.result()) is not _END:
            coming = reader.submit(next, source, _END)
            yield item


def read_in_batches(read: Callable[[T], R], items: Iterable[T], size: int, workers: int) -> Iterator[list[R]]:
    """`read` of each item, in order, by `workers` threads. Unlike processes, they need nothing pickled or forked."""
    results = _read_ahead(read, iter(items), workers) if workers else map(read, items)
    while batch := list(islice(results, size)):
        yield batch


def _read_ahead(read: Callable[[T], R], items: Iterator[T], workers: int) -> Iterator[R]:
    with ThreadPoolExecutor(workers) as pool:
        coming = deque(pool.submit(read, item) for item in islice(items, workers))
        while coming:
            result = coming.popleft().result()
            coming.extend(pool.submit(read, item) for item in islice(items, 1))
            yield result
