"""Calls to `/adapters/NAME`."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import quote

import aiohttp
from tqdm import tqdm

from lorabay.adapters import contents
from lorabay.client.http import call
from lorabay.errors import UserError
from lorabay.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, ORBAX_FOLDER, ORBAX_METADATA

_CHUNK_BYTES = 1 << 20


def route(name: str) -> str:
    return f"/adapters/{quote(name, safe='')}"


def push(url: str, name: str, folder: Path, key: str | None, delay: float = 0) -> dict[str, Any]:
    """Sends only the files that the server reads. A progress bar shows after `delay` seconds."""
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder")
    if ADAPTER_CONFIG not in (files := contents.present(folder)):
        entries = (entry.name for entry in folder.iterdir())
        raise contents.no_adapter(f"{folder} has no {ADAPTER_CONFIG}", entries)
    if ORBAX_METADATA in files:  # an upload's files have fixed names
        with _as_peft(folder, files) as converted:
            return push(url, name, converted, key, delay)
    total = sum((folder / file).stat().st_size for file in files)
    with tqdm(total=total, unit="B", unit_scale=True, delay=delay) as progress:
        form = aiohttp.FormData(quote_fields=False)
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

    from lorabay.adapters.weights import read_weights

    with TemporaryDirectory() as scratch:
        for file in (file for file in files if not file.startswith(ORBAX_FOLDER)):
            (link := Path(scratch, file)).parent.mkdir(exist_ok=True)
            link.symlink_to(folder.absolute() / file)
        save_file(read_weights(folder, lambda _: None), Path(scratch, ADAPTER_WEIGHTS[0]))
        yield Path(scratch)


async def _read(path: Path, advance: Callable[[int], object]) -> AsyncIterator[bytes]:
    with path.open("rb") as file:
        while chunk := await asyncio.to_thread(file.read, _CHUNK_BYTES):
            yield chunk
            advance(len(chunk))
