"""Calls to `/adapters/NAME`."""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

import aiohttp
from tqdm import tqdm

from lorabay.adapters.formats import contents, other_files
from lorabay.client.http import call
from lorabay.utils.errors import UserError
from lorabay.utils.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, ORBAX_DIR, ORBAX_METADATA

_CHUNK_BYTES = 1 << 20
_MAX_NAMED_FILES = 100  # one is enough for a refusal, and the server limits an upload's parts
_UNFIT_FOR_HEADER = re.compile(r'[\x00-\x1f\x7f"\\\ud800-\udfff]')


def route(name: str) -> str:
    return f"/adapters/{quote(name, safe='')}"


def push(url: str, name: str, folder: Path, key: str | None, delay: float = 0) -> dict[str, Any]:
    """Sends the files that the server reads, and an empty part for each that it may refuse.

    A progress bar shows after `delay` seconds."""
    if not folder.is_dir():
        raise UserError(f"{folder} is not a directory")
    if ADAPTER_CONFIG not in (files := contents.present(folder)):
        entries = (entry.name for entry in folder.iterdir())
        raise contents.no_adapter(f"{folder} has no {ADAPTER_CONFIG}", entries)
    unused = other_files.unused_files(other_files.local_listing(folder))[:_MAX_NAMED_FILES]
    with ExitStack() as cleanup:
        if ORBAX_METADATA in files:  # an upload's files have fixed names
            folder = cleanup.enter_context(_as_peft(folder, files))
            files = contents.present(folder)
        total = sum((folder / file).stat().st_size for file in files)
        progress = cleanup.enter_context(tqdm(total=total, unit="B", unit_scale=True, delay=delay))
        form = aiohttp.FormData(quote_fields=False)
        for file in (_UNFIT_FOR_HEADER.sub("?", file) for file in unused):
            form.add_field(file, b"", filename=file)
        for file in files:
            form.add_field(file, _read(folder / file, progress.update), filename=file)
        return dict(json.loads(call(url, route(name), key=key, method="PUT", data=form)))


def versions(url: str, name: str, key: str | None) -> dict[str, Any]:
    return dict(json.loads(call(url, route(name), key=key)))


def rollback(url: str, name: str, version: int | None, key: str | None) -> int:
    if version is None:
        history = versions(url, name, key)
        current, stored = (
            history["current"],
            {each["version"]: each for each in history["versions"]},
        )
        version = stored[current]["replaced"]
        if version not in stored:
            version = max((number for number in stored if number < current), default=None)
        if version is None:
            raise UserError(f"{name} has no version before {current}")
    call(url, f"{route(name)}/activate", {"version": version}, key)
    return version


def delete(url: str, name: str, key: str | None) -> None:
    call(url, route(name), key=key, method="DELETE")


@contextmanager
def _as_peft(folder: Path, files: list[str]) -> Iterator[Path]:
    from safetensors.torch import save_file  # torch takes seconds to import

    from lorabay.adapters.formats.weights import read_weights

    others = (file for file in files if not file.startswith(ORBAX_DIR))
    with contents.only(folder, others) as converted:
        save_file(read_weights(folder, lambda _: None), converted / ADAPTER_WEIGHTS[0])
        yield converted


async def _read(path: Path, advance: Callable[[int], object]) -> AsyncIterator[bytes]:
    with path.open("rb") as file:
        while chunk := await asyncio.to_thread(file.read, _CHUNK_BYTES):
            yield chunk
            advance(len(chunk))
