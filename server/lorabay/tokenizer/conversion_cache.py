"""Caches the results of tokenizer conversions by their input files."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future

Files = dict[str, bytes]  # contents by name

_ENTRY_BYTES = 4096  # an entry's own cost, so that empty results are bounded too


class ConversionCache:
    """An LRU cache in which callers with equal inputs share one conversion, even while it runs."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._lock = threading.Lock()
        self._running: dict[bytes, Future[Files]] = {}
        self._results: OrderedDict[bytes, Files] = OrderedDict()  # least recently used first
        self._cached_bytes = 0

    def get(self, inputs: Files, convert: Callable[[Files], Files]) -> Files:
        """Returns `convert(inputs)`. A failure is not cached, since its cause may pass."""
        key = _digest(inputs)
        new_future: Future[Files] = Future()
        with self._lock:
            if key in self._results:
                self._results.move_to_end(key)
                return self._results[key]
            future = self._running.setdefault(key, new_future)
        if future is new_future:
            try:
                new_future.set_result(convert(inputs))
                self._insert(key, new_future.result())
            except BaseException as error:
                new_future.set_exception(error)
            finally:
                with self._lock:
                    del self._running[key]
        return future.result()

    def _insert(self, key: bytes, result: Files) -> None:
        with self._lock:
            self._results[key] = result
            self._cached_bytes += _size(result)
            while self._cached_bytes > self._max_bytes:
                _, evicted = self._results.popitem(last=False)
                self._cached_bytes -= _size(evicted)


def _digest(inputs: Files) -> bytes:
    digest = hashlib.sha256()
    for name, content in sorted(inputs.items()):
        digest.update(f"{name} {len(content)}\n".encode())
        digest.update(content)
    return digest.digest()


def _size(result: Files) -> int:
    return _ENTRY_BYTES + sum(map(len, result.values()))
