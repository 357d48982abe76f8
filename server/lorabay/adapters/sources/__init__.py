"""Turns an adapter id into a directory, and checks later whether its source has changed."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from lorabay.adapters.formats import contents, other_files
from lorabay.adapters.sources import hub, local, s3
from lorabay.adapters.sources.limits import UNLIMITED, SizeLimits
from lorabay.adapters.sources.private_dirs import PrivateDirResolver
from lorabay.proto.shard_pb2 import AdapterSource, SourceVersion
from lorabay.utils.errors import AdapterNotFound, source_unavailable
from lorabay.utils.hub import Token
from lorabay.utils.s3 import SCHEME
from lorabay.utils.scratch import ScratchDir

__all__ = ["AdapterSources", "FetchedAdapter", "SizeLimits", "operator_source"]


def operator_source(id: str) -> AdapterSource:
    """Describes an adapter that a command names.

    Whoever runs the command may read any directory, and uses their own Hub token."""
    return AdapterSource(id=id, is_unconfined=True, use_server_token=True)


class FetchedAdapter(NamedTuple):
    source: str
    directory: Path
    version: SourceVersion

    @property
    def commit(self) -> str | None:
        return self.version.commit or None


@dataclass(frozen=True)
class AdapterSources:
    """Fetches adapters from local directories, S3 and the Hub, as far as each caller may."""

    adapter_dirs: Sequence[Path]
    scratch: ScratchDir | None = None  # where downloads lie until they are read
    limits: SizeLimits = UNLIMITED
    adapter_buckets: Sequence[str] | None = None  # `s3://bucket/prefix` each; None allows any
    private_dirs: Sequence[Path] = ()  # which no request may reach, such as the registry
    private_buckets: Sequence[str] = ()  # the same for a registry in S3
    _resolver: PrivateDirResolver = field(default_factory=PrivateDirResolver)

    @contextmanager
    def fetch(self, adapter: AdapterSource, commit: str | None = None) -> Iterator[FetchedAdapter]:
        """Yields the adapter's directory. That of a download or of a single file is temporary.

        `commit` overrides a Hub revision."""
        with ExitStack() as cleanup:

            def new_directory() -> Path:
                parent = self.scratch.directory() if self.scratch else None
                return Path(cleanup.enter_context(TemporaryDirectory(dir=parent)))

            try:
                fetched = self._fetch(adapter, commit, new_directory)
                # Also after a download, as a source may deliver more than it announced.
                self.limits.check_directory(fetched.directory)
            except OSError as error:
                raise source_unavailable("fetching it", error) from error
            with local.detecting_writes(fetched.directory):
                yield fetched

    def current_version(self, adapter: AdapterSource, cached: SourceVersion) -> SourceVersion:
        """Returns the version that `fetch` would give now from `adapter.source`, or its error.

        Nothing is downloaded."""
        if adapter.source == "hub":
            return hub.current_version(adapter.id, _token(adapter), cached)
        if adapter.source == "s3":
            return s3.current_version(adapter.id)
        try:
            if path := self._find_local(adapter):
                return local.current_version(path)
            local.check_mount(Path(cached.directory))
        except OSError as error:
            raise source_unavailable("checking it", error) from error
        raise self._not_found(adapter)

    def _fetch(
        self, adapter: AdapterSource, commit: str | None, new_directory: Callable[[], Path]
    ) -> FetchedAdapter:
        id = adapter.id
        sources = _allowed_sources(adapter)
        if sources == ["s3"] or ("s3" in sources and id.startswith(SCHEME)):
            if not _is_unconfined(adapter):
                if self.adapter_buckets is not None:
                    s3.check_allowed(id, self.adapter_buckets)
                s3.check_not_private(id, self.private_buckets)
            into = new_directory()
            version = s3.download(id, into, self.limits, adapter.skipped_files)
            return FetchedAdapter("s3", into, version)
        if "local" in sources and (path := self._find_local(adapter)):
            directory = contents.link_single_file(path, new_directory()) if path.is_file() else path
            return FetchedAdapter("local", directory, local.current_version(path))
        if "hub" in sources and hub.ID.fullmatch(id):
            try:
                directory, version = hub.download(
                    id, _token(adapter), new_directory(), self.limits, commit
                )
            except hub.RepositoryNotFound as error:
                raise AdapterNotFound(f"{error}{self._search_hint(adapter)}") from error
            return FetchedAdapter("hub", directory, version)
        raise self._not_found(adapter)

    def _find_local(self, adapter: AdapterSource) -> Path | None:
        """Returns the adapter's directory or GGUF file, if the caller may read it."""
        scope = self._search_scope(adapter)
        path = local.find(adapter.id, scope)
        if path and not path.is_file():
            other_files.check([*local.listing(path, scope), *adapter.skipped_files])
        return path

    def _search_scope(self, adapter: AdapterSource) -> local.SearchScope:
        if _is_unconfined(adapter):
            if adapter.is_unconfined:
                return local.SearchScope(starts=[Path(), *self.adapter_dirs])
            return local.SearchScope(starts=[*self.adapter_dirs, Path()])
        private = self._private_dirs(adapter)
        if adapter.HasField("tenant_dir"):
            tenant_dirs = [Path(adapter.tenant_dir)] if adapter.tenant_dir else []
            return local.SearchScope(
                starts=tenant_dirs,
                roots=tenant_dirs,
                roots_name="the tenant's adapter_dir",
                private=private,
            )
        starts = [*self.adapter_dirs, Path()]
        return local.SearchScope(
            starts=starts,
            roots=self.adapter_dirs,
            roots_name="every --adapter-dir",
            private=private,
        )

    def _private_dirs(self, adapter: AdapterSource) -> frozenset[Path]:
        """Returns the directories that this caller may not reach, with links resolved."""
        # Other callers' private adapters lie in the scratch directory while they are read.
        server_dirs = [*self.private_dirs, *([self.scratch.shared] if self.scratch else [])]
        resolved = self._resolver.resolve([*server_dirs, *map(Path, adapter.private_dirs)])
        tenant_dirs = set(resolved[len(server_dirs) :])
        if adapter.tenant_dir:
            # Its own directory may lie within another tenant's.
            own_dir = Path(os.path.realpath(adapter.tenant_dir))
            tenant_dirs -= {own_dir, *own_dir.parents}
        return frozenset([*resolved[: len(server_dirs)], *tenant_dirs])

    def _not_found(self, adapter: AdapterSource) -> AdapterNotFound:
        kind = "file" if contents.is_single_file(adapter.id) else "directory"
        if adapter.HasField("tenant_dir"):
            return AdapterNotFound(
                f"it is no name that this tenant can use, nor a {kind} within its adapter_dir, "
                "nor a Hub id that came with its own token"
            )
        confinement = "" if _is_unconfined(adapter) else " within an --adapter-dir"
        descriptions = {
            "local": f"a {kind}{confinement}",
            "s3": "an address such as s3://bucket/prefix",
            "hub": "a Hub id such as org/repo",
        }
        tried = ", nor ".join(descriptions[source] for source in _allowed_sources(adapter))
        return AdapterNotFound(f"it is not {tried}{self._search_hint(adapter)}")

    def _search_hint(self, adapter: AdapterSource) -> str:
        """Says where the server looked for a directory.

        It shows only those that the caller may name, and does not depend on what exists."""
        if "local" not in _allowed_sources(adapter) or adapter.HasField("tenant_dir"):
            return ""
        if _is_unconfined(adapter):
            return ""
        advice = "To use an adapter from elsewhere, upload it with `lorabay adapters push`"
        if not self.adapter_dirs:
            return f". The server has no --adapter-dir. {advice}"
        directories = ", ".join(os.path.abspath(path) for path in self.adapter_dirs)
        return f". The server looked in {directories}. {advice}, or add an --adapter-dir"


def _is_unconfined(adapter: AdapterSource) -> bool:
    """Returns whether the adapter may be anywhere, as those that the operator names may.

    The operator names adapters in flags and in the registry."""
    return (adapter.is_unconfined or adapter.is_stored) and not adapter.HasField("tenant_dir")


def _allowed_sources(adapter: AdapterSource) -> list[str]:
    """Returns the sources in which to look for the adapter."""
    allowed = ["local", "s3", "hub"]
    if adapter.HasField("tenant_dir"):
        allowed = ["local", "hub"] if adapter.token else ["local"]
    return [source for source in allowed if adapter.source in ("", source)]


def _token(adapter: AdapterSource) -> Token:
    return adapter.token or (None if adapter.use_server_token else False)
