"""Sends the requests of many items at once, and shows their progress."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from tqdm import tqdm

from lorabay.client.batch import Server
from lorabay.client.batch.errors import Interruption
from lorabay.client.endpoint import Endpoint
from lorabay.client.http import connect
from lorabay.utils.errors import UserError

SECONDS_BEFORE_PROGRESS = 2
_MAX_RETRIES = 6

Item = TypeVar("Item")
Result = TypeVar("Result")


@asynccontextmanager
async def connect_with_retries(endpoint: Endpoint) -> AsyncIterator[Server]:
    """Opens a session that retries while the server is overloaded or unavailable."""
    async with connect(endpoint) as session:
        yield Server(session, endpoint.url, _MAX_RETRIES, lambda _: None, may_restart=False)


async def send_all(
    endpoint: Endpoint,
    items: Sequence[Item],
    send: Callable[[Server, Item], Awaitable[Result]],
    concurrency: int,
    unit: str,
) -> list[Result]:
    """Calls `send` for each item, and returns the results in order. An error cancels the rest."""
    results: dict[int, Result] = {}
    waiting = iter(enumerate(items))

    async def send_waiting(server: Server, progress: Any) -> None:
        for index, item in waiting:
            results[index] = await send(server, item)
            progress.update()

    async def refresh_elapsed_time(progress: Any) -> None:
        while True:
            await asyncio.sleep(1)
            progress.update(0)

    with tqdm(total=len(items), unit=unit, miniters=0, delay=SECONDS_BEFORE_PROGRESS) as progress:
        async with connect_with_retries(endpoint) as server:
            num_workers = min(len(items), concurrency)
            workers = [
                asyncio.create_task(send_waiting(server, progress)) for _ in range(num_workers)
            ]
            tasks = [*workers, asyncio.create_task(refresh_elapsed_time(progress))]
            try:
                await asyncio.gather(*workers)
            except Interruption as error:
                raise UserError(error.cause) from None
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)
    return [results[index] for index in range(len(items))]
