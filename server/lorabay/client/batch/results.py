"""Writes the output file of a job. Records are in input order, so it is also the checkpoint.

Each line is a record in OpenAI's format, with three further fields: `format_version`, `base_model`
and, after a success, `response.digests`. `base_model` is the `model_id` in the server's `/info`.
The record's `id` is a hash of its request, its position and the job's merge.
"""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from lorabay.client.batch.digests import UsedAdapters, digests_in_record
from lorabay.client.batch.errors import Interruption
from lorabay.client.batch.lines import Line, Record
from lorabay.utils.errors import UserError, safe_error_name


class Results:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path = path
        self._file = file
        self.count = 0
        self.failures: set[int] = set()  # positions in the file
        self.base_model: str | None = None
        self._size = 0

    @staticmethod
    @contextmanager
    def open(
        path: Path, lines: Iterator[Line], used: UsedAdapters, retry_failed: bool = False
    ) -> Iterator["Results"]:
        """Reads the records that the file has, and adds the adapters that made them to `used`."""
        # A buffer would hold on to what a full disk refused, and write it on closing.
        with path.open("ab", buffering=0) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                raise UserError(f"another job is writing {path}") from error
            results = Results(path, file)
            results._resume(lines, used, retry_failed)
            yield results

    def __iter__(self) -> Iterator[Record]:
        with self.path.open("rb") as file:
            yield from map(json.loads, file)

    def append(self, record: Record) -> None:
        text = json.dumps(record).encode() + b"\n"
        rest = text
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            self._file.truncate(self._size)
            raise Interruption(f"cannot write {self.path}: {safe_error_name(error)}") from error
        self._count(record, text)

    def replace(self, other: "Results") -> None:
        """Moves this file over the other one."""
        os.fsync(self._file.fileno())  # or a power cut might leave neither
        shutil.copymode(other.path, self.path)
        self.path.replace(other.path.resolve())

    def _resume(self, lines: Iterator[Line], used: UsedAdapters, retry_failed: bool) -> None:
        with self.path.open("rb") as file:
            for text in file:
                line = next(lines, None)
                record = _parse(text)
                location = f"line {self.count + 1} of {self.path}"
                # A record that is to be replaced may be from another model, or an edited line.
                is_kept = not (retry_failed and record and record["error"])
                if not line or (is_kept and not _belongs_to(line, text)):
                    raise UserError(
                        f"{location} is not a result of this job; "
                        "remove that file or choose another"
                    )
                if not text.endswith(b"\n"):  # the job was killed while it wrote this
                    self._file.truncate(self._size)
                    return
                if not record:
                    raise UserError(f"{location} is damaged")
                self._count(record, text)
                if is_kept:
                    self.base_model = self.base_model or record.get("base_model")
                    used.remember(line, digests_in_record(record))

    def _count(self, record: Record, text: bytes) -> None:
        if record["error"]:
            self.failures.add(self.count)
        self.count += 1
        self._size += len(text)


def _parse(text: bytes) -> Record | None:
    with suppress(ValueError, RecursionError):
        record = json.loads(text)
        if isinstance(record, dict) and {"error", "format_version"} <= record.keys():
            return record
    return None


def _belongs_to(line: Line, text: bytes) -> bool:
    """Says whether a record belongs to the line. It checks only the start, as it may be cut off."""
    start = json.dumps({"id": line.id}).removesuffix("}").encode()
    return text.startswith(start) or start.startswith(text)
