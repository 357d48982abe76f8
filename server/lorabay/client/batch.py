"""A batch job. Results are appended in input order, so the output file is its own checkpoint."""

import asyncio
import codecs
import fcntl
import hashlib
import json
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import aiohttp

from lorabay.client.http import address, connect, error_message
from lorabay.errors import UserError

FORMAT_VERSION = 1
_COMPLETIONS, _CHAT = "/v1/completions", "/v1/chat/completions"
# Results wait for earlier lines. This many per concurrent request keep the server busy meanwhile.
_READ_AHEAD = 8
_OVERLOAD_PAUSE_SECONDS = 0.5
_RESUME = "run the same command again to resume"

Record = dict[str, Any]


@dataclass(frozen=True)
class Line:
    number: int
    id: str  # ties a result to its request, so that resuming notices a changed input
    custom_id: Any
    route: str
    body: dict[str, Any]
    problem: str | None

    def record(self, response: Record | None, code: str = "", message: str = "") -> Record:
        error = {"code": code, "message": f"line {self.number}: {message}", "line": self.number}
        return {
            "id": self.id,
            "custom_id": self.custom_id,
            "response": response,
            "error": error if code else None,
            "format_version": FORMAT_VERSION,
        }


class Job:
    def __init__(self, requests: Path, output: BinaryIO, merge: list[str] | None) -> None:
        self._requests, self._output, self._merge = requests, output, merge
        self.total = sum(1 for _ in self._lines())
        self.done = self.failed = 0
        self._resume()

    @staticmethod
    @contextmanager
    def open(requests: Path, output: Path, merge: list[str] | None) -> Iterator["Job"]:
        if not requests.is_file():
            raise UserError(f"{requests} is not a file")
        with output.open("a+b") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                raise UserError(f"another job is writing {output}") from error
            yield Job(requests, file, merge)

    async def run(
        self, url: str, concurrency: int, on_result: Callable[[], None], key: str | None = None
    ) -> None:
        slots, lines = asyncio.Semaphore(concurrency), islice(self._lines(), self.done, None)
        pending: deque[asyncio.Task[Record]] = deque()
        async with connect(url, key) as session:

            async def answer(line: Line) -> Record:
                async with slots:
                    return await _answer(session, url, line)

            try:
                await self._check_merge(session, url)
                while self.done < self.total:
                    more = islice(lines, concurrency * _READ_AHEAD - len(pending))
                    pending.extend(asyncio.create_task(answer(line)) for line in more)
                    if not pending:
                        raise UserError(f"{self._requests} was cut short while the job ran")
                    record = await pending.popleft()
                    self._output.write(json.dumps(record).encode() + b"\n")
                    self._output.flush()
                    self._count(record)
                    on_result()
            finally:
                for task in pending:
                    task.cancel()
                await asyncio.gather(*pending, return_exceptions=True)

    async def _check_merge(self, session: aiohttp.ClientSession, url: str) -> None:
        """A merge that cannot work ends the job before it fails every line."""
        if self._merge:
            body = {"prompt": [0], "max_tokens": 1, "lora_adapters": self._merge}
            status, text = await _post(session, address(url, _COMPLETIONS), body)
            if status != 200:
                raise UserError(error_message(status, text))

    def _resume(self) -> None:
        self._output.seek(0)
        lines, end = self._lines(), 0
        for text in self._output:
            line = next(lines, None)
            start = json.dumps({"id": line.id}).removesuffix("}").encode() if line else b"\0"
            if not (text.startswith(start) or start.startswith(text)):
                raise UserError(
                    f"line {self.done + 1} of {self._output.name} is not a result of this job; "
                    "remove that file or choose another"
                )
            if text.endswith(b"\n"):  # otherwise a kill cut it off
                try:
                    self._count(json.loads(text))
                except (ValueError, KeyError) as error:
                    place = f"line {self.done + 1} of {self._output.name}"
                    raise UserError(f"{place} is damaged") from error
                end += len(text)
        self._output.truncate(end)

    def _count(self, record: Record) -> None:
        self.failed += record["error"] is not None
        self.done += 1

    def _lines(self) -> Iterator[Line]:
        with self._requests.open("rb") as file:
            if file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                raise UserError(f"{self._requests} is in UTF-16; save it as UTF-8")
            texts = (text.removeprefix(codecs.BOM_UTF8).strip() for text in file)
            filled = ((number, text) for number, text in enumerate(texts, 1) if text)
            for index, (number, text) in enumerate(filled):
                yield _parse(index, number, text, self._merge)


def _parse(index: int, number: int, text: bytes, merge: list[str] | None) -> Line:
    body: dict[str, Any] = {}
    custom_id, route, problem = None, "", None
    try:
        request = json.loads(text.decode())
        text = json.dumps(request, sort_keys=True, allow_nan=False).encode()
        custom_id = request.get("custom_id") if isinstance(request, dict) else None
        route, body = _request(request, merge)
    except (ValueError, RecursionError) as error:
        problem = f"not valid JSON: {getattr(error, 'msg', error)}"
    except UserError as error:
        problem = str(error)
    digest = hashlib.sha256(json.dumps([index, merge]).encode() + text).hexdigest()
    return Line(number, f"batch_req_{digest[:24]}", custom_id, route, body, problem)


def _request(request: Any, merge: list[str] | None) -> tuple[str, dict[str, Any]]:
    if not isinstance(request, dict) or not isinstance(request.get("body"), dict):
        raise UserError("expected an object with the request in `body`")
    body: dict[str, Any] = request["body"]
    route = request.get("url", _CHAT if "messages" in body else _COMPLETIONS)
    if request.get("method", "POST") != "POST" or route not in (_COMPLETIONS, _CHAT):
        raise UserError(f"only POST {_COMPLETIONS} and {_CHAT} are supported")
    if body.get("stream"):
        raise UserError("a batch cannot `stream`")
    if merge and body.get("lora_adapters") not in (None, merge):
        raise UserError("its `lora_adapters` contradicts --lora-adapters")
    return route, body | {"lora_adapters": merge} if merge else body


async def _answer(session: aiohttp.ClientSession, url: str, line: Line) -> Record:
    if line.problem:
        return line.record(None, "invalid_line", line.problem)
    status, text = await _post(session, address(url, line.route), line.body)
    try:
        response = {"status_code": status, "request_id": line.id, "body": json.loads(text)}
    except ValueError as error:  # not the line's fault either
        raise UserError(f"{url} answered {error_message(status, text)}; {_RESUME}") from error
    if status == 200:
        return line.record(response)
    return line.record(response, "request_failed", error_message(status, text))


async def _post(session: aiohttp.ClientSession, url: str, body: dict[str, Any]) -> tuple[int, str]:
    while True:
        async with session.post(url, json=body) as response:
            status, text = response.status, await response.text()
        is_stopping = status == 503 and "Retry-After" in response.headers
        # Not the line's fault, so it must not become its result.
        if status in (401, 403, 500) or is_stopping:
            raise UserError(f"the server failed: {error_message(status, text)}; {_RESUME}")
        if status != 429:
            return status, text
        await asyncio.sleep(_OVERLOAD_PAUSE_SECONDS)
