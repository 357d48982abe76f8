"""Turns an adapter id into a folder."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from lorabay.adapters.sources import hub, local, s3
from lorabay.errors import AdapterNotFound
from lorabay.proto.shard_pb2 import AdapterSource


def operator_source(id: str) -> AdapterSource:
    """Whoever runs a command may read any folder, and uses their own Hub token."""
    return AdapterSource(id=id, anywhere=True, use_server_token=True)


class Fetched(NamedTuple):
    source: str
    folder: Path


@dataclass(frozen=True)
class Sources:
    adapter_dirs: Sequence[Path]
    scratch: Path | None = None  # where downloads lie until they are read

    @contextmanager
    def fetch(self, adapter: AdapterSource) -> Iterator[Fetched]:
        """A downloaded folder lasts as long as the context."""
        id, kinds = adapter.id, [adapter.source] if adapter.source else ["local", "s3", "hub"]
        if "local" in kinds and (folder := local.find(id, self.adapter_dirs, adapter.anywhere)):
            yield Fetched("local", folder)
            return
        with TemporaryDirectory(dir=self.scratch) as temporary:
            if kinds == ["s3"] or ("s3" in kinds and id.startswith(s3.SCHEME)):
                yield Fetched("s3", s3.download(id, Path(temporary)))
            elif "hub" in kinds and hub.ID.fullmatch(id):
                token = adapter.token or (None if adapter.use_server_token else False)
                yield Fetched("hub", hub.download(id, token, Path(temporary)))
            else:
                forms = {
                    "local": "a folder" + ("" if adapter.anywhere else " within an --adapter-dir"),
                    "s3": "an address such as s3://bucket/prefix",
                    "hub": "a Hub id such as org/repo",
                }
                raise AdapterNotFound("it is not " + ", nor ".join(forms[kind] for kind in kinds))
