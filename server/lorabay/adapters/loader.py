"""Makes packed adapters, from a source or by merging."""

import io
import sys
import threading
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import torch
from loguru import logger

from lorabay.adapters import base_model, contents, fingerprints, header
from lorabay.adapters.config import AdapterConfig
from lorabay.adapters.merge.held import merge_held
from lorabay.adapters.merge.recipe import Recipe
from lorabay.adapters.packed import pack, unpack
from lorabay.adapters.patches import Fitted, fit
from lorabay.adapters.saved import read_saved
from lorabay.adapters.slices import join_slices, take_slice
from lorabay.adapters.sources import Sources
from lorabay.adapters.store import Store, Stored
from lorabay.errors import AdapterTooLarge, SourceUnavailable, abridge
from lorabay.models.sites import Sites
from lorabay.ops.matrix import Format
from lorabay.parallel import ALONE, Group
from lorabay.proto.shard_pb2 import AdapterSource, Fingerprint, Merge, SourceVersion, Vocabulary
from lorabay.vocabulary import read_adapter_vocabulary

# Packing holds an adapter twice over. Two at a time let a small one pass a large one.
_PACKING_AT_ONCE = 2


class Loaded(NamedTuple):
    adapter: Stored
    vocabulary: Vocabulary
    source: str = ""
    fingerprint: Fingerprint | None = None
    source_version: SourceVersion | None = None


@dataclass(frozen=True)
class Loader:
    model_id: str
    sites: Sites
    format: Format
    sources: Sources
    pool_bytes: int
    group: Group = ALONE
    base_vocabulary: Vocabulary = field(default_factory=Vocabulary)
    quantization: str = ""
    # By lane, so that a read which hangs holds up no other source.
    _packing: dict[str, threading.Semaphore] = field(default_factory=dict)

    def load(
        self, source: AdapterSource, lane: str = "", known: Fingerprint | None = None
    ) -> Loaded:
        """`known` is given for a name, and is empty if its files have never been read."""
        commit = known.commit if known else None
        with self.sources.fetch(source, commit or None) as fetched, ExitStack() as cleanup:
            folder = fetched.folder
            fingerprint = None
            if known is not None:
                bound = fingerprints.bind(folder, known.sha256)
                fingerprint = Fingerprint(sha256=bound.sha256, commit=fetched.commit)
                if bound.left_out:
                    folder = cleanup.enter_context(contents.only(folder, bound.names))
                    logger.warning(
                        "Adapter {!r} was loaded without {}; load its name again to apply that",
                        source.id,
                        abridge(bound.left_out),
                    )
            adapter, vocabulary = self._read(folder, source, lane)
        return Loaded(adapter, vocabulary, fetched.source, fingerprint, fetched.version)

    def merge(self, handle: int, order: Merge, store: Store) -> Loaded:
        """The router derives the tokenizer and end-of-sequence ids from the members'."""
        members = self._members(handle, list(order.handles), store)
        density = order.density if order.HasField("density") else None
        recipe = Recipe.checked(
            len(order.handles),
            list(order.weights),
            order.strategy,
            density,
            order.majority_sign_method,
        )
        fitted = merge_held(list(zip(order.names, members, strict=True)), recipe, self.sites)
        return Loaded(self._pack(fitted), Vocabulary(size=fitted.vocabulary_size))

    def _read(self, folder: Path, source: AdapterSource, lane: str) -> tuple[Stored, Vocabulary]:
        config = AdapterConfig(folder)
        if not source.is_stored:
            base_model.check(config.base_model, self.model_id)
        with self._packing.setdefault(lane, threading.Semaphore(_PACKING_AT_ONCE)):
            saved = read_saved(folder, config, self._check_size, self.sites.find)
            adapter = self._pack(fit(saved, self.sites, self.format.dtype))
        size = adapter.layout.vocabulary_size
        vocabulary = read_adapter_vocabulary(folder, size, self.base_vocabulary)
        base_model.warn_of_difference(
            source.id, config.base_model, self.model_id, self.quantization
        )
        return adapter, vocabulary

    def _pack(self, whole: Fitted) -> Stored:
        """This shard's slice, under the digest of the whole."""
        if self.group.size == 1:
            return Stored(*pack(whole, self.sites, self.format, self.pool_bytes))
        digest = pack(whole, self.sites, self.format, sys.maxsize)[0].digest
        own = take_slice(whole, self.sites, self.group.rank)
        layout, memory = pack(own, self.sites, self.format, self.pool_bytes)
        return Stored(replace(layout, digest=digest), memory)

    def _members(self, tag: int, handles: list[int], store: Store) -> list[Fitted]:
        """Whole, since pruning and SVD look at whole matrices."""
        if self.group.size == 1:
            return [unpack(*store.read(handle), self.sites, self.format) for handle in handles]
        # The other shards wait for an answer, even if this one has lost a member.
        try:
            held = [store.read(handle) for handle in handles]
        except (KeyError, OSError):
            held = []
        torch.save([(layout.entries, memory) for layout, memory in held], own := io.BytesIO())
        payloads = self.group.exchange(tag, own.getvalue())
        shards = [torch.load(io.BytesIO(payload), weights_only=True) for payload in payloads]
        if not all(shards):
            raise SourceUnavailable("a shard lost one of the adapters to merge")
        members = []
        for (layout, _), *slices in zip(held, *shards, strict=True):
            layouts = ((replace(layout, entries=entries), memory) for entries, memory in slices)
            parts = [unpack(*part, self.sites, self.format) for part in layouts]
            members.append(join_slices(parts, self.sites))
        return members

    def _check_size(self, shapes: header.Shapes) -> None:
        # A shard holds at least this share.
        size = header.least_size(shapes, self.sites, self.format) // self.group.size
        if size > self.pool_bytes:
            raise AdapterTooLarge(size)
