"""Turns an adapter id into a folder."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from lorabay.adapters.sources import hub, local, s3
from lorabay.adapters.sources.limits import UNLIMITED, SizeLimits
from lorabay.errors import AdapterNotFound, unavailable
from lorabay.proto.shard_pb2 import AdapterSource
from lorabay.s3 import SCHEME
from lorabay.scratch import Scratch

__all__ = ["Fetched", "SizeLimits", "Sources", "operator_source"]


def operator_source(id: str) -> AdapterSource:
    """Whoever runs a command may read any folder, and uses their own Hub token."""
    return AdapterSource(id=id, anywhere=True, use_server_token=True)


class Fetched(NamedTuple):
    source: str
    folder: Path
    commit: str | None = None


@dataclass(frozen=True)
class Sources:
    adapter_dirs: Sequence[Path]
    scratch: Scratch | None = None  # where downloads lie until they are read
    limits: SizeLimits = UNLIMITED
    adapter_buckets: Sequence[str] | None = None  # `s3://bucket/prefix` each; None allows any
    private_dirs: Sequence[Path] = ()  # which no request may reach, such as the registry

    @contextmanager
    def fetch(self, adapter: AdapterSource, commit: str | None = None) -> Iterator[Fetched]:
        """A downloaded folder lasts as long as the context. `commit` overrides a Hub revision."""
        with ExitStack() as cleanup:

            def new_folder() -> Path:
                parent = self.scratch.folder() if self.scratch else None
                return Path(cleanup.enter_context(TemporaryDirectory(dir=parent)))

            try:
                fetched = self._fetch(adapter, commit, new_folder)
                # Also after a download, as a source may deliver more than it announced.
                self.limits.check_folder(fetched.folder)
            except OSError as error:
                raise unavailable("fetching it", error) from error
            with local.undisturbed(fetched.folder):
                yield fetched

    def check_access(self, adapter: AdapterSource) -> None:
        """Only the Hub tells callers apart."""
        if adapter.source in ("", "hub") and hub.ID.fullmatch(adapter.id):
            hub.check_access(adapter.id, _token(adapter))

    def _fetch(
        self, adapter: AdapterSource, commit: str | None, new_folder: Callable[[], Path]
    ) -> Fetched:
        id, kinds, reach = adapter.id, _kinds(adapter), self._reach(adapter)
        if kinds == ["s3"] or ("s3" in kinds and id.startswith(SCHEME)):
            return Fetched("s3", s3.download(id, new_folder(), self.limits))
        if "local" in kinds and (folder := local.find(id, reach)):
            return Fetched("local", folder)
        if "hub" in kinds and hub.ID.fullmatch(id):
            downloaded = hub.download(id, _token(adapter), new_folder(), self.limits, commit)
            return Fetched("hub", *downloaded)
        if adapter.HasField("tenant_dir"):
            raise AdapterNotFound(
                "it is no name that this tenant can use, nor a folder within its adapter_dir, "
                "nor a Hub id that came with its own token"
            )
        forms = {
            "local": "a folder" + ("" if adapter.anywhere else " within an --adapter-dir"),
            "s3": "an address such as s3://bucket/prefix",
            "hub": "a Hub id such as org/repo",
        }
        raise AdapterNotFound("it is not " + ", nor ".join(forms[kind] for kind in kinds))

    def _reach(self, adapter: AdapterSource) -> local.Reach:
        if adapter.HasField("tenant_dir"):
            own = [Path(adapter.tenant_dir)] if adapter.tenant_dir else []
            return local.Reach(own, own, "the tenant's adapter_dir")
        if adapter.anywhere:
            return local.Reach([Path(), *self.adapter_dirs])
        return local.Reach([*self.adapter_dirs, Path()], self.adapter_dirs, "every --adapter-dir")


def _kinds(adapter: AdapterSource) -> list[str]:
    allowed = ["local", "s3", "hub"]
    if adapter.HasField("tenant_dir"):
        allowed = ["local", "hub"] if adapter.token else ["local"]
    return [kind for kind in allowed if adapter.source in ("", kind)]


def _token(adapter: AdapterSource) -> hub.Token:
    return adapter.token or (None if adapter.use_server_token else False)
