"""Gives each line a record."""

import asyncio
import json
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from contextlib import ExitStack, aclosing, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from lorabay.client.batch.digests import UsedAdapters, digests_in_record
from lorabay.client.batch.errors import Interruption, PassingFailure
from lorabay.client.batch.lines import COMPLETIONS, Line, Record, read_lines
from lorabay.client.batch.results import Results
from lorabay.client.batch.server import Reply, Server
from lorabay.utils.errors import UserError

# Results wait for earlier lines. This many per concurrent request keep the server busy meanwhile.
_READ_AHEAD = 8

T = TypeVar("T")


class Job:
    def __init__(
        self,
        requests: Path,
        merge: list[str] | None,
        earlier: Results,
        results: Results,
        used: UsedAdapters,
    ) -> None:
        """`results` is `earlier`, or a draft that takes its successes and then its place."""
        self._requests, self._merge = requests, merge
        self._earlier, self._results = earlier, results
        self._used = used
        self.total = sum(1 for _ in self._lines())

    @staticmethod
    @contextmanager
    def open(
        requests: Path, output: Path, merge: list[str] | None, retry_failed: bool = False
    ) -> Iterator["Job"]:
        if not requests.is_file():
            raise UserError(f"{requests} is not a file")
        draft = Path(f"{output.resolve()}.retrying")
        used = UsedAdapters(output)
        with ExitStack() as files:
            lines = read_lines(requests, merge)
            earlier = results = files.enter_context(Results.open(output, lines, used, retry_failed))
            if not earlier.count:
                draft.unlink(missing_ok=True)  # it is of an output that has been removed
            if retry_failed and earlier.failures:
                results = files.enter_context(
                    Results.open(draft, read_lines(requests, merge), used)
                )
            yield (job := Job(requests, merge, earlier, results, used))
            if results is not earlier and job.is_finished:
                results.replace(earlier)

    @property
    def done(self) -> int:
        return self._results.count

    @property
    def failed(self) -> int:
        return len(self._results.failures)

    @property
    def is_finished(self) -> bool:
        return self.done == self.total

    @property
    def needs_server(self) -> bool:
        """Even a finished output must not pass for the work of another model."""
        return not self.is_finished or self._results.base_model is not None

    async def run(self, server: Server, concurrency: int, on_result: Callable[[], None]) -> None:
        try:
            base_model = await server.base_model()
            self._check_model(base_model)
            await self._check_adapters(server, concurrency)
        except PassingFailure:
            if self.is_finished:
                return
            raise
        await self._check_merge(server)

        remaining = islice(enumerate(self._lines()), self.done, None)
        lines = (line for position, line in remaining if not self._has_succeeded(position))
        earlier = islice(self._earlier, self.done, self._earlier.count)
        async with aclosing(_in_order(partial(_answer, server), lines, concurrency)) as answers:
            for position in range(self.done, self.total):
                record = next(earlier, None)
                if not (record and self._has_succeeded(position)):
                    if not (answer := await anext(answers, None)):
                        raise UserError(f"{self._requests} was cut short while the job ran")
                    line, record = answer
                    record["base_model"] = base_model
                    digests = digests_in_record(record)
                    self._used.check(line, digests)
                    self._used.remember(line, digests)
                self._results.append(record)
                on_result()

    def _has_succeeded(self, position: int) -> bool:
        return position < self._earlier.count and position not in self._earlier.failures

    def _check_model(self, base_model: str | None) -> None:
        for results in (self._earlier, self._results):
            if results.base_model not in (None, base_model):
                raise UserError(
                    f"{results.path} has results of {results.base_model}, but the server has "
                    f"{base_model or 'no /info that names its model'}; "
                    "use that model, or choose another output file"
                )

    async def _check_adapters(self, server: Server, concurrency: int) -> None:
        """Refuses to add to results whose adapter has changed. One that is gone mixes nothing."""

        async def tokenize(line: Line) -> Reply:
            return await server.post("/tokenize", line.body | {"prompt": "a"})

        lines = (used.line for used in self._used.by_selection.values())
        async with aclosing(_in_order(tokenize, lines, concurrency)) as replies:
            async for line, reply in replies:
                self._used.check(line, reply.digests)

    async def _check_merge(self, server: Server) -> None:
        """A merge that cannot work ends the job before it fails every line."""
        if self._merge and not self.is_finished:
            # A gateway's picker wants a `model`, and a prompt of text.
            body = {"model": "", "prompt": "a", "max_tokens": 1, "lora_adapters": self._merge}
            reply = await server.post(COMPLETIONS, body)
            if reply.status == 400:  # it may work, and only not generate
                reply = await server.post(
                    "/tokenize", {"prompt": "a", "lora_adapters": self._merge}
                )
            if reply.status != 200:
                raise UserError(reply.error)

    def _lines(self) -> Iterator[Line]:
        return read_lines(self._requests, self._merge)


async def _in_order(
    send: Callable[[Line], Coroutine[Any, Any, T]], lines: Iterator[Line], concurrency: int
) -> AsyncGenerator[tuple[Line, T], None]:
    """Sends the lines concurrently, and yields each with its result, in their order."""
    slots = asyncio.Semaphore(concurrency)
    pending: deque[asyncio.Task[tuple[Line, T]]] = deque()

    async def answer(line: Line) -> tuple[Line, T]:
        async with slots:
            return line, await send(line)

    try:
        while True:
            more = islice(lines, concurrency * _READ_AHEAD - len(pending))
            pending.extend(asyncio.create_task(answer(line)) for line in more)
            if not pending:
                return
            yield await pending.popleft()
    finally:
        for task in pending:
            task.cancel()
        await asyncio.gather(*pending, return_exceptions=True)


async def _answer(server: Server, line: Line) -> Record:
    if line.problem:
        return line.record(None, "invalid_line", line.problem)
    try:
        reply = await server.post(line.route, line.body)
    except Interruption as error:
        raise Interruption(f"line {line.number}: {error.cause}") from error
    try:
        body = json.loads(reply.text)
    except ValueError as error:
        raise Interruption(f"line {line.number}: the server answered {reply.error}") from error
    response = {"status_code": reply.status, "request_id": line.id, "body": body}
    if reply.status != 200:
        return line.record(response, "request_failed", reply.error)
    return line.record(response | {"digests": reply.digests})
