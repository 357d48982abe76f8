"""Runs a batch job, which writes one record for each line of its input."""

import asyncio
import json
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from contextlib import ExitStack, aclosing, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from lorabay.client.batch.digests import UsedAdapters, digests_in_record, digests_to_record
from lorabay.client.batch.errors import Interruption, TransientFailure
from lorabay.client.batch.lines import COMPLETIONS, Line, Record, read_lines
from lorabay.client.batch.results import Results
from lorabay.client.batch.server import Response, Server
from lorabay.utils.errors import UserError

# A result is written only after those of earlier lines. Reading this many lines ahead for each
# concurrent request keeps the server busy meanwhile.
_READ_AHEAD = 8
# Lines that name no user share this one, so that a split gives them all the same version.
_DEFAULT_USER = {"user": "lorabay batch"}

T = TypeVar("T")


class Job:
    """Runs the lines that have no result yet. With `--retry-failed` it also reruns failed ones.

    `results` is usually `earlier`. For a retry it is a new file, which copies the successes of
    `earlier` and replaces it at the end."""

    def __init__(
        self,
        requests: Path,
        merge: list[str] | None,
        earlier: Results,
        results: Results,
        used: UsedAdapters,
    ) -> None:
        self._requests = requests
        self._merge = merge
        self._earlier = earlier
        self._results = results
        self._used = used
        self.total = sum(1 for _ in self._lines())

    @staticmethod
    @contextmanager
    def open(
        requests: Path, output: Path, merge: list[str] | None, retry_failed: bool = False
    ) -> Iterator["Job"]:
        if not requests.is_file():
            raise UserError(f"{requests} is not a file")
        retry_path = Path(f"{output.resolve()}.retrying")
        used = UsedAdapters(output)
        with ExitStack() as files:
            lines = read_lines(requests, merge)
            earlier = files.enter_context(Results.open(output, lines, used, retry_failed))
            results = earlier
            if not earlier.count:
                retry_path.unlink(missing_ok=True)  # its output file has been removed
            if retry_failed and earlier.failures:
                results = files.enter_context(
                    Results.open(retry_path, read_lines(requests, merge), used)
                )
            job = Job(requests, merge, earlier, results, used)
            yield job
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
        """Says whether to run. A finished output is still checked against the server's model."""
        return not self.is_finished or self._results.base_model is not None

    async def run(self, server: Server, concurrency: int, on_result: Callable[[], object]) -> None:
        try:
            base_model = await server.base_model()
            self._check_model(base_model)
            await self._check_adapters(server, concurrency)
        except TransientFailure:
            if self.is_finished:
                return
            raise
        await self._check_merge(server)

        remaining = islice(enumerate(self._lines()), self.done, None)
        lines = (line for position, line in remaining if not self._has_succeeded(position))
        earlier = islice(self._earlier, self.done, self._earlier.count)
        async with aclosing(_in_order(partial(_run_line, server), lines, concurrency)) as completed:
            for position in range(self.done, self.total):
                record = next(earlier, None)
                if not (record and self._has_succeeded(position)):
                    if not (result := await anext(completed, None)):
                        raise UserError(f"{self._requests} was cut short while the job ran")
                    line, record = result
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
        """Refuses to add to results whose adapter has changed. A deleted one does no harm."""

        async def tokenize(line: Line) -> Response:
            return await server.post("/tokenize", _DEFAULT_USER | line.body | {"prompt": "a"})

        lines = (used.line for used in self._used.by_selection.values())
        async with aclosing(_in_order(tokenize, lines, concurrency)) as responses:
            async for line, response in responses:
                self._used.check(line, response.digests)

    async def _check_merge(self, server: Server) -> None:
        """Ends the job if its merge cannot be served, before every line fails for that."""
        if self._merge and not self.is_finished:
            # A gateway's picker wants a `model`, and a prompt of text.
            body = {"model": "", "prompt": "a", "max_tokens": 1, "lora_adapters": self._merge}
            response = await server.post(COMPLETIONS, body)
            if response.status == 400:  # the merge may serve pooling, and only refuse generation
                response = await server.post(
                    "/tokenize", {"prompt": "a", "lora_adapters": self._merge}
                )
            if response.status != 200:
                raise UserError(response.error)

    def _lines(self) -> Iterator[Line]:
        return read_lines(self._requests, self._merge)


async def _in_order(
    send: Callable[[Line], Coroutine[Any, Any, T]], lines: Iterator[Line], concurrency: int
) -> AsyncGenerator[tuple[Line, T], None]:
    """Sends the lines concurrently, and yields each with its result, in their order."""
    semaphore = asyncio.Semaphore(concurrency)
    pending: deque[asyncio.Task[tuple[Line, T]]] = deque()

    async def send_in_turn(line: Line) -> tuple[Line, T]:
        async with semaphore:
            return line, await send(line)

    try:
        while True:
            next_lines = islice(lines, concurrency * _READ_AHEAD - len(pending))
            pending.extend(asyncio.create_task(send_in_turn(line)) for line in next_lines)
            if not pending:
                return
            yield await pending.popleft()
    finally:
        for task in pending:
            task.cancel()
        await asyncio.gather(*pending, return_exceptions=True)


async def _run_line(server: Server, line: Line) -> Record:
    """Sends a line's request, and returns its record."""
    if line.problem:
        return line.record(None, "invalid_line", line.problem)
    try:
        response = await server.post(line.route, _DEFAULT_USER | line.body)
    except Interruption as error:
        raise Interruption(f"line {line.number}: {error.cause}") from error
    try:
        body = json.loads(response.text)
    except ValueError as error:
        raise Interruption(f"line {line.number}: the server answered {response.error}") from error
    result = {"status_code": response.status, "request_id": line.id, "body": body}
    if response.status != 200:
        return line.record(result, "request_failed", response.error)
    return line.record(result | {"digests": digests_to_record(response.digests)})
