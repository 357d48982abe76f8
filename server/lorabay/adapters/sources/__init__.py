"""Turns an adapter id into a folder."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from lorabay.adapters.sources import hub, local, s3
from lorabay.adapters.sources.limits import UNLIMITED, SizeLimits
from lorabay.errors import AdapterNotFound, SourceUnavailable, kind_of
from lorabay.proto.shard_pb2 import AdapterSource

__all__ = ["Fetched", "SizeLimits", "Sources", "operator_source"]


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
    limits: SizeLimits = UNLIMITED

    @contextmanager
    def fetch(self, adapter: AdapterSource) -> Iterator[Fetched]:
        """A downloaded folder lasts as long as the context."""
        with ExitStack() as cleanup:

            def new_folder() -> Path:
                return Path(cleanup.enter_context(TemporaryDirectory(dir=self.scratch)))

            try:
                fetched = self._fetch(adapter, new_folder)
                # Also after a download, as a source may deliver more than it announced.
                self.limits.check_folder(fetched.folder)
            except OSError as error:
                raise SourceUnavailable(f"fetching it failed ({kind_of(error)})") from error
            yield fetched

    def _fetch(self, adapter: AdapterSource, new_folder: Callable[[], Path]) -> Fetched:
        id, kinds = adapter.id, [adapter.source] if adapter.source else ["local", "s3", "hub"]
        if "local" in kinds and (folder := local.find(id, self.adapter_dirs, adapter.anywhere)):
            return Fetched("local", folder)
        if kinds == ["s3"] or ("s3" in kinds and id.startswith(s3.SCHEME)):
            return Fetched("s3", s3.download(id, new_folder(), self.limits))
        if "hub" in kinds and hub.ID.fullmatch(id):
            token = adapter.token or (None if adapter.use_server_token else False)
            return Fetched("hub", hub.download(id, token, new_folder(), self.limits))
        forms = {
            "local": "a folder" + ("" if adapter.anywhere else " within an --adapter-dir"),
            "s3": "an address such as s3://bucket/prefix",
            "hub": "a Hub id such as org/repo",
        }
        raise AdapterNotFound("it is not " + ", nor ".join(forms[kind] for kind in kinds))
