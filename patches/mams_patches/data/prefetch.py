"""Reading the next batch while the model works on this one."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
_END = object()


def prefetched(items: Iterable[T]) -> Iterator[T]:
    """A thread is enough, because PyAV and torch both release the interpreter lock."""
    source = iter(items)
    with ThreadPoolExecutor(1) as reader:
        coming: Any = reader.submit(next, source, _END)
        while (item := coming.result()) is not _END:
            coming = reader.submit(next, source, _END)
            yield item
