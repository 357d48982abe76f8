"""Keeps tensors that are slow to compute on disk, for later processes.

The cache has a directory for each key, and in it a file for each value. A file is written under
another name and then renamed, so processes share the cache without locks. Everything that is read
is checked against a checksum, so nothing needs to be synced. Tensors are copied out of their files,
and so it does no harm to delete or change a file at any time.

A file has a `_PREFIX`, a pickle of the value without its tensors, and then the tensors' bytes.
"""

import hashlib
import io
import os
import pickle
import re
import shutil
import struct
import tempfile
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
import xxhash
from loguru import logger
from torch import Tensor

from lorabay.utils.memory import dtype_name

FORMAT_VERSION = 2
_PREFIX = struct.Struct("<I8s")  # the pickle's length and checksum
_MAX_PICKLE_BYTES = 16 << 20
_READ_BYTES = 1 << 20  # this much is still in the CPU's cache when it is checked
# The cache touches no other directory, whatever else lies beside its own.
_KEY_DIRECTORY = re.compile(r"lorabay-v\d+-[0-9a-f]{32}")
_PARTIAL_SUFFIX = ".partial"
_ABANDONED_AFTER_S = 3600
# Other processes write too, so the cache's size is measured again after this many bytes.
_BYTES_BETWEEN_SCANS = 256 << 20
# Uploads and downloads may share the disk, and Kubernetes evicts pods once less than this is free.
_RESERVED_DISK_SHARE = 0.15

Allocate = Callable[[tuple[int, ...], torch.dtype], Tensor]


class _KeyDirectory(NamedTuple):
    last_used: float
    size: int
    path: Path


class DiskCache:
    """The cached values of one key. Any thread may call it, and no fault of the disk raises.

    A value is made of tensors, Python's plain types and the given `classes`. To stay within
    `max_bytes`, the values of other keys are deleted, starting with the least recently used key.
    """

    def __init__(self, root: Path, max_bytes: int, key: str, classes: Collection[type]) -> None:
        self.root = root
        self._max_bytes = max_bytes
        self._classes = classes
        self._directory = root / f"lorabay-v{FORMAT_VERSION}-{_short_hash(key)}"
        self._is_readable = True
        self._is_writable = True
        self._write_lock = threading.Lock()
        self._room = 0  # the bytes that may be written before the next scan
        with suppress(OSError):
            os.utime(self._directory)  # marks it as used

    def load(self, name: str, allocate: Allocate) -> Any:
        """Returns a value, or `None` if it is not cached. `allocate` provides its tensors."""
        if not self._is_readable:
            return None
        path = self._directory / _short_hash(name)
        try:
            with path.open("rb") as file:
                if os.fstat(file.fileno()).st_uid not in (os.geteuid(), 0):
                    raise PermissionError("another user wrote it")
                return _read(file, self._label(name), self._classes, allocate)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            # Each failure wastes the memory that it has allocated, so there is only one.
            self._is_readable = False
            logger.warning("Ignoring the weight cache, since {} is unusable: {}", path, error)
            return None

    def store(self, name: str, value: Any) -> None:
        """Writes a value. After the first that cannot be written, it writes no more."""
        with self._write_lock:
            if not self._is_writable:
                return
            parts = _serialize(value, self._label(name))
            try:
                self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._make_room(sum(map(len, parts)))
                self._directory.mkdir(mode=0o700, exist_ok=True)
                _write_atomically(self._directory / _short_hash(name), parts)
            except OSError as error:
                self._is_writable = False
                logger.warning("Writing no more to the weight cache in {}: {}", self.root, error)

    def _label(self, name: str) -> bytes:
        """Returns what ties a file's checksum to its place, so that no other file can stand in."""
        return f"{self._directory.name}/{name}".encode()

    def _make_room(self, size: int) -> None:
        """Evicts until `size` more bytes fit, or raises `OSError`."""
        if size > self._room:
            self._room = min(self._evict_for(size), max(size, _BYTES_BETWEEN_SCANS))
        self._room -= size

    def _evict_for(self, size: int) -> int:
        """Deletes other keys' values until there is room for `size` bytes, and returns the room."""
        directories = _scan(self.root)
        others = sorted(other for other in directories if other.path != self._directory)
        evictable = sum(other.size for other in others)
        room_in_limit = self._max_bytes - sum(directory.size for directory in directories)
        if room_in_limit + evictable < size:
            raise OSError("this model needs a larger --weight-cache-size")
        disk = shutil.disk_usage(self.root)
        room_on_disk = disk.free - int(_RESERVED_DISK_SHARE * disk.total)
        if room_on_disk + evictable < size:
            raise OSError(f"less than {_RESERVED_DISK_SHARE:.0%} of its disk would be free")
        room = min(room_in_limit, room_on_disk)
        for other in others:
            if room >= size:
                break
            with suppress(FileNotFoundError):  # another process is deleting it too
                shutil.rmtree(other.path)
            room += other.size
        return room


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _scan(root: Path) -> list[_KeyDirectory]:
    """Measures each key's directory, and deletes the files that killed writers have left."""
    directories = []
    for directory in root.iterdir():
        if not _KEY_DIRECTORY.fullmatch(directory.name):
            continue
        # Another process may delete it meanwhile, and another user's is that user's to evict.
        with suppress(FileNotFoundError, PermissionError):
            last_used = directory.stat().st_mtime
            size = sum(map(_size_unless_abandoned, directory.iterdir()))
            directories.append(_KeyDirectory(last_used, size, directory))
    return directories


def _size_unless_abandoned(path: Path) -> int:
    with suppress(FileNotFoundError):
        status = path.stat()
        if path.suffix != _PARTIAL_SUFFIX or time.time() - status.st_mtime < _ABANDONED_AFTER_S:
            return status.st_size
        path.unlink()
    return 0


def _write_atomically(path: Path, parts: list[bytes | memoryview]) -> None:
    """Writes a file that only this user can read."""
    descriptor, partial_path = tempfile.mkstemp(_PARTIAL_SUFFIX, dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.writelines(parts)
        os.replace(partial_path, path)
    finally:
        Path(partial_path).unlink(missing_ok=True)


def _serialize(value: Any, label: bytes) -> list[bytes | memoryview]:
    """Returns the parts of a value's file."""
    contents: list[memoryview] = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, tensor: Any) -> Any:
            if not isinstance(tensor, Tensor):
                return None
            content = _as_bytes(tensor.cpu().contiguous())
            contents.append(content)
            dtype = dtype_name(tensor.dtype)
            return tuple(tensor.shape), dtype, _new_checksum(content).digest()

    buffer = io.BytesIO()
    Pickler(buffer).dump(value)
    pickled = buffer.getvalue()
    prefix = _PREFIX.pack(len(pickled), _new_checksum(label + pickled).digest())
    return [prefix, pickled, *contents]


def _read(file: BinaryIO, label: bytes, classes: Collection[type], allocate: Allocate) -> Any:
    """Reads a value's file. Its pickle can name only `classes` and dtypes, and so runs no code."""
    allowed: dict[tuple[str, str], Any] = {(cls.__module__, cls.__name__): cls for cls in classes}

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
                return dtype
            if (module, name) not in allowed:
                raise pickle.UnpicklingError(f"it holds a {module}.{name}")
            return allowed[module, name]

        def persistent_load(self, description: Any) -> Tensor:
            shape, dtype_id, checksum = description
            dtype = self.find_class("torch", dtype_id)
            tensor = allocate(shape, dtype)
            on_host = tensor if tensor.is_cpu else torch.empty(shape, dtype=dtype)
            _read_checked(file, _as_bytes(on_host), checksum)
            return tensor if tensor.is_cpu else tensor.copy_(on_host)

    prefix = file.read(_PREFIX.size)
    if len(prefix) < _PREFIX.size:
        raise EOFError("it is cut short")
    length, checksum = _PREFIX.unpack(prefix)
    pickled = file.read(min(length, _MAX_PICKLE_BYTES))
    if _new_checksum(label + pickled).digest() != checksum:
        raise OSError("it is damaged")
    return Unpickler(io.BytesIO(pickled)).load()


def _read_checked(file: Any, out: memoryview, expected_checksum: bytes) -> None:
    checksum = _new_checksum()
    for start in range(0, len(out), _READ_BYTES):
        part = out[start : start + _READ_BYTES]
        if file.readinto(part) < len(part):
            raise EOFError("it is cut short")
        checksum.update(part)
    if checksum.digest() != expected_checksum:
        raise OSError("it is damaged")


def _as_bytes(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


def _new_checksum(content: bytes | memoryview = b"") -> Any:
    return xxhash.xxh3_64(content)
