"""Uploads adapters and manages their versions, through `/adapters/NAME`."""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from urllib.parse import quote

import aiohttp
from tqdm import tqdm

from lorabay.adapters.formats import contents, export, other_files
from lorabay.client.endpoint import Endpoint
from lorabay.client.http import call
from lorabay.utils.errors import UserError
from lorabay.utils.files import ADAPTER_CONFIG

_CHUNK_BYTES = 1 << 20
_MAX_NAMED_FILES = 100  # one is enough for a refusal, and the server limits an upload's parts
_INVALID_IN_HEADER = re.compile(r'[\x00-\x1f\x7f"\\\ud800-\udfff]')


def route(name: str) -> str:
    return f"/adapters/{quote(name, safe='')}"


def push(
    endpoint: Endpoint, name: str, path: Path, delay: float = 0, stage: bool = False
) -> dict[str, Any]:
    """Sends the files that the server reads, and an empty part for each that it may refuse.

    `path` is a directory or a GGUF file. A progress bar shows after `delay` seconds."""
    if path.is_dir():
        if not contents.has_config(contents.present(path)):
            entries = [entry.name for entry in path.iterdir()]
            raise contents.no_adapter(f"{path} has no {ADAPTER_CONFIG}", entries)
        unused = other_files.unused_files(other_files.local_listing(path))[:_MAX_NAMED_FILES]
    elif contents.is_single_file(path.name) and path.is_file():
        unused = []
    else:
        raise UserError(f"{path} is not a directory or a GGUF file")
    with ExitStack() as cleanup:
        directory = cleanup.enter_context(export.as_uploadable(path))
        files = contents.present(directory)
        total = sum((directory / file).stat().st_size for file in files)
        progress = cleanup.enter_context(tqdm(total=total, unit="B", unit_scale=True, delay=delay))
        form = aiohttp.FormData(quote_fields=False)
        for file in unused:
            safe_name = _INVALID_IN_HEADER.sub("?", file)
            form.add_field(safe_name, b"", filename=safe_name)
        for file in files:
            form.add_field(file, _read_chunks(directory / file, progress.update), filename=file)
        target = route(name) + ("?activate=false" if stage else "")
        return dict(json.loads(call(endpoint, target, method="PUT", data=form)))


def versions(endpoint: Endpoint, name: str) -> dict[str, Any]:
    return dict(json.loads(call(endpoint, route(name))))


def promote(
    endpoint: Endpoint, name: str, version: int, share: float | None = None
) -> dict[str, Any]:
    """Gives a version all traffic or a share of it, and returns the name's versions."""
    body = {"version": version, "share": share}
    return dict(json.loads(call(endpoint, f"{route(name)}/activate", body)))


def rollback(endpoint: Endpoint, name: str, version: int | None) -> int:
    """Gives a version all traffic and returns it. The default is the server's `rollback_to`."""
    if version is None:
        history = versions(endpoint, name)
        if history["current"] is None:
            raise UserError(f"{name} has only staged versions")
        version = history["rollback_to"]
        if version is None:
            raise UserError(f"{name} has no version before {history['current']}")
    promote(endpoint, name, version)
    return version


def delete(endpoint: Endpoint, name: str) -> None:
    call(endpoint, route(name), method="DELETE")


async def _read_chunks(path: Path, advance: Callable[[int], object]) -> AsyncIterator[bytes]:
    with path.open("rb") as file:
        while chunk := await asyncio.to_thread(file.read, _CHUNK_BYTES):
            yield chunk
            advance(len(chunk))
