"""Builds a request for each prompt of a call, and sends them."""

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

from lorabay.client.api.merging import MergedAdapters
from lorabay.client.api.outputs import Adapter
from lorabay.client.background import run
from lorabay.client.batch import Server
from lorabay.client.batch.errors import Interruption
from lorabay.client.batch.server import ChunkHandler
from lorabay.client.concurrency import send_all
from lorabay.client.endpoint import Endpoint
from lorabay.client.http import DeadlineExceeded
from lorabay.utils.errors import UserError

BASE_MODEL = "__base_model__"
_MAX_CONCURRENT_SEQUENCES = 256

T = TypeVar("T")


@dataclass(frozen=True)
class Request:
    route: str
    body: dict[str, Any]
    adapter: Adapter

    @property
    def num_outputs(self) -> int:
        return int(self.body.get("n") or 1)

    async def send(self, server: Server, on_chunk: ChunkHandler | None = None) -> str:
        """Returns the response's text, or hands a stream's chunks to `on_chunk`."""
        try:
            response = await server.post(self.route, self.body, on_chunk)
        except Interruption as error:
            raise UserError(error.cause) from None
        if response.status != 200:
            raise UserError(response.error)
        return response.text


def as_prompts(prompts: Any, item_type: type) -> list[Any]:
    """Turns one prompt or several into a list of prompts.

    One prompt is a text or a list of `item_type`. Lists may come as tensors or dataset columns."""
    if isinstance(prompts, Mapping):
        raise TypeError("expected a list, not a mapping; of a tokenizer's output, give `input_ids`")
    if isinstance(prompts, str):
        return [prompts]
    items = list(prompts.tolist() if hasattr(prompts, "tolist") else prompts)
    if items and isinstance(items[0], item_type):
        return [items]
    for index, item in enumerate(items):
        if _holds_several_prompts(item):
            raise TypeError(f"prompt {index} is itself a list of prompts")
    return items


def as_adapters(adapters: Any, count: int) -> list[Adapter]:
    """Turns a list of adapters, or one adapter that stands for `count` of them, into a list."""
    is_list = isinstance(adapters, Iterable) and not isinstance(adapters, str | Mapping)
    return list(map(_as_adapter, adapters)) if is_list else [_as_adapter(adapters)] * count


def build_requests(route: str, bodies: list[dict[str, Any]], adapter: Any) -> list[Request]:
    """Gives each body its adapter. `adapter` is one for all bodies, or one for each."""
    adapters = as_adapters(adapter, len(bodies))
    if len(adapters) != len(bodies):
        raise ValueError(f"there are {len(bodies)} prompts, but {len(adapters)} adapters")
    return [
        Request(route, body | _adapter_fields(adapter), adapter)
        for body, adapter in zip(bodies, adapters, strict=True)
    ]


def send_requests(
    endpoint: Endpoint,
    requests: Sequence[Request],
    read: Callable[[dict[str, Any], Adapter], Sequence[T]],
    return_exceptions: bool,
) -> list[T | UserError]:
    """Sends the requests concurrently, and returns the outputs that `read` finds, in order.

    With `return_exceptions`, a failed request's error stands in for each of its outputs."""
    num_outputs = requests[0].num_outputs if requests else 1
    results: dict[int, Sequence[T | UserError]] = {}

    async def send(server: Server, index: int) -> None:
        try:
            text = await requests[index].send(server)
        except (UserError, TypeError) as error:  # The second is for a prompt that JSON cannot hold.
            message = f"prompt {index}: {error}" if len(requests) > 1 else str(error)
            if not return_exceptions:
                raise type(error)(message) from None
            results[index] = [UserError(message)] * num_outputs
        else:
            results[index] = read(json.loads(text), requests[index].adapter)

    indices = range(len(requests))
    concurrency = max(_MAX_CONCURRENT_SEQUENCES // num_outputs, 1)
    try:
        run(send_all(endpoint, indices, send, concurrency, "prompt"))
    except DeadlineExceeded as error:
        if not return_exceptions:
            raise
        for index in indices:
            results.setdefault(index, [error] * num_outputs)
    return [output for index in indices for output in results[index]]


def _holds_several_prompts(item: Any) -> bool:
    """The server would answer each of them, and so shift the outputs of the later prompts."""
    if isinstance(item, list | tuple):
        return len(item) > 1 and isinstance(item[0], str | list | tuple)
    return getattr(item, "ndim", 1) > 1 and len(item) > 1


def _as_adapter(adapter: Any) -> Adapter:
    if isinstance(adapter, str | os.PathLike):
        return str(os.fspath(adapter))
    if adapter is None or isinstance(adapter, MergedAdapters):
        return adapter
    raise TypeError(
        f"an adapter is an id, a `MergedAdapters` or None, not a {type(adapter).__name__}"
    )


def _adapter_fields(adapter: Adapter) -> dict[str, Any]:
    if isinstance(adapter, MergedAdapters):
        return {"merged_adapters": asdict(adapter)}
    return {"model": BASE_MODEL if adapter is None else adapter}
