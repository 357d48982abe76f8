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

from lorabay.adapters import base_model
from lorabay.adapters.convert import size_check
from lorabay.adapters.convert.patches import ConvertedAdapter, convert_adapter
from lorabay.adapters.convert.tensor_parallel import join_slices, take_slice
from lorabay.adapters.formats import contents
from lorabay.adapters.formats.config import AdapterConfig
from lorabay.adapters.formats.peft_adapter import read_peft_adapter
from lorabay.adapters.merge.loaded import merge_loaded
from lorabay.adapters.merge.recipe import Recipe
from lorabay.adapters.pool.packed import pack_adapter, unpack_adapter
from lorabay.adapters.pool.store import AdapterStore, PackedAdapter
from lorabay.adapters.sources import AdapterSources, fingerprints
from lorabay.layers.target_modules import TargetModules
from lorabay.ops.matrix import WeightFormat
from lorabay.proto.shard_pb2 import AdapterSource, Fingerprint, Merge, SourceVersion, TokenizerFiles
from lorabay.tokenizer.loader import read_adapter_tokenizer
from lorabay.utils.distributed import SINGLE_SHARD, TensorParallelGroup
from lorabay.utils.errors import AdapterTooLarge, SourceUnavailable, abridge

# Packing holds an adapter twice over. Two at a time let a small one pass a large one.
_PACKING_AT_ONCE = 2


class LoadedAdapter(NamedTuple):
    adapter: PackedAdapter
    tokenizer_files: TokenizerFiles
    source: str = ""
    fingerprint: Fingerprint | None = None
    source_version: SourceVersion | None = None


@dataclass(frozen=True)
class AdapterLoader:
    model_id: str
    target_modules: TargetModules
    format: WeightFormat
    sources: AdapterSources
    pool_bytes: int
    group: TensorParallelGroup = SINGLE_SHARD
    base_tokenizer_files: TokenizerFiles = field(default_factory=TokenizerFiles)
    quantization: str = ""
    # By lane, so that a read which hangs holds up no other source.
    _packing: dict[str, threading.Semaphore] = field(default_factory=dict)

    def load(
        self, source: AdapterSource, download_queue: str = "", known: Fingerprint | None = None
    ) -> LoadedAdapter:
        """`known` is given for a name, and is empty if its files have never been read."""
        commit = known.commit if known else None
        with self.sources.fetch(source, commit or None) as fetched, ExitStack() as cleanup:
            folder = fetched.directory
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
            adapter, vocabulary = self._read(folder, source, download_queue)
        return LoadedAdapter(adapter, vocabulary, fetched.source, fingerprint, fetched.version)

    def merge(self, handle: int, order: Merge, store: AdapterStore) -> LoadedAdapter:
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
        fitted = merge_loaded(
            list(zip(order.names, members, strict=True)), recipe, self.target_modules
        )
        return LoadedAdapter(self._pack(fitted), TokenizerFiles(vocab_size=fitted.vocab_size))

    def _read(
        self, folder: Path, source: AdapterSource, download_queue: str
    ) -> tuple[PackedAdapter, TokenizerFiles]:
        config = AdapterConfig(folder)
        if not source.is_stored:
            base_model.check(config.base_model, self.model_id)
        with self._packing.setdefault(download_queue, threading.Semaphore(_PACKING_AT_ONCE)):
            saved = read_peft_adapter(folder, config, self._check_size, self.target_modules.find)
            adapter = self._pack(convert_adapter(saved, self.target_modules, self.format.dtype))
        size = adapter.layout.vocab_size
        vocabulary = read_adapter_tokenizer(folder, size, self.base_tokenizer_files)
        base_model.warn_of_difference(
            source.id, config.base_model, self.model_id, self.quantization
        )
        return adapter, vocabulary

    def _pack(self, whole: ConvertedAdapter) -> PackedAdapter:
        """This shard's slice, under the digest of the whole."""
        if self.group.size == 1:
            return PackedAdapter(
                *pack_adapter(whole, self.target_modules, self.format, self.pool_bytes)
            )
        digest = pack_adapter(whole, self.target_modules, self.format, sys.maxsize)[0].digest
        own = take_slice(whole, self.target_modules, self.group.rank)
        layout, memory = pack_adapter(own, self.target_modules, self.format, self.pool_bytes)
        return PackedAdapter(replace(layout, digest=digest), memory)

    def _members(self, tag: int, handles: list[int], store: AdapterStore) -> list[ConvertedAdapter]:
        """Whole, since pruning and SVD look at whole matrices."""
        if self.group.size == 1:
            return [
                unpack_adapter(*store.read(handle), self.target_modules, self.format)
                for handle in handles
            ]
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
            parts = [unpack_adapter(*part, self.target_modules, self.format) for part in layouts]
            members.append(join_slices(parts, self.target_modules))
        return members

    def _check_size(self, shapes: size_check.Shapes) -> None:
        # A shard holds at least this share.
        size = size_check.least_size(shapes, self.target_modules, self.format) // self.group.size
        if size > self.pool_bytes:
            raise AdapterTooLarge(size)
