"""Downloads the files of an uploaded version, through `/adapters/NAME/files`."""

import json
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import quote

from tqdm import tqdm

from lorabay.adapters.sources import fingerprints
from lorabay.client.background import run
from lorabay.client.endpoint import Endpoint
from lorabay.client.http import address, call, check_status, connect
from lorabay.client.uploads import route
from lorabay.utils.errors import SourceUnavailable, UserError


def pull(endpoint: Endpoint, adapter: str, directory: Path, delay: float = 0) -> int:
    """Downloads `NAME@2`, or a name's current version, and returns its number.

    The files appear in `directory` only once their hash has been checked. A progress bar shows
    after `delay` seconds."""
    # Another adapter's tokenizer or template would become a part of this one.
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise UserError(f"{directory} exists, and is not an empty directory")
    listing = json.loads(call(endpoint, f"{route(adapter)}/files"))
    # The current version may change during the download.
    version_id = f"{listing['name']}@{listing['version']}"
    directory.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".pull-", dir=directory) as temporary:
        partial = Path(temporary)
        run(_download(endpoint, version_id, listing["files"], partial, delay))
        try:
            fingerprints.bind(partial, listing["sha256"])
        except SourceUnavailable:
            raise UserError(f"the files of {version_id} differ from those uploaded") from None
        for entry in list(partial.iterdir()):
            entry.rename(directory / entry.name)
    return int(listing["version"])


async def _download(
    endpoint: Endpoint, version_id: str, files: list[dict[str, Any]], directory: Path, delay: float
) -> None:
    total = sum(file["size"] for file in files)
    with tqdm(total=total, unit="B", unit_scale=True, delay=delay) as progress:
        async with connect(endpoint) as session:
            for file in files:
                path = _path_within(directory, file["name"])
                path.parent.mkdir(parents=True, exist_ok=True)
                url = address(endpoint.url, f"{route(version_id)}/files/{quote(file['name'])}")
                async with session.get(url) as response:
                    await check_status(response)
                    with path.open("xb") as output:
                        async for chunk in response.content.iter_any():
                            progress.update(output.write(chunk))


def _path_within(directory: Path, name: str) -> Path:
    relative = PurePosixPath(name)
    if relative.is_absolute() or ".." in relative.parts:
        raise UserError(f"the server lists a file outside the adapter's directory: {name!r}")
    return directory / relative
