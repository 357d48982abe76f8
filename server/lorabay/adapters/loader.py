"""Produces packed adapters, by loading them from a source or by merging loaded ones.

A load is a straight pipeline: fetch, read the header, check the size, read, convert, pack.

With tensor parallelism, every shard converts the whole adapter and then keeps its slice. So DoRA's
gains come from the whole weights, and the digest is that of the whole. A merge likewise gathers its
members whole before it slices the result."""

import io
import sys
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import torch
from loguru import logger

from lorabay.adapters import base_model
from lorabay.adapters.convert.patches import ConvertedAdapter, convert_adapter
from lorabay.adapters.convert.size_check import min_packed_bytes
from lorabay.adapters.convert.tensor_parallel import join_slices, take_slice
from lorabay.adapters.formats import contents
from lorabay.adapters.formats.base import Shapes
from lorabay.adapters.formats.base_config import BaseModelConfig
from lorabay.adapters.formats.config import AdapterConfig, peft_defaults
from lorabay.adapters.formats.peft_adapter import build_peft_adapter, locate_tensors
from lorabay.adapters.formats.registry import read_config
from lorabay.adapters.formats.weights import open_weights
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
from lorabay.utils.fair_queue import FairQueue

# An adapter is in memory twice while it is packed. Two at a time let a small one pass a large one.
_MAX_CONCURRENT_PACKS = 2


class LoadedAdapter(NamedTuple):
    adapter: PackedAdapter
    tokenizer_files: TokenizerFiles
    source: str = ""
    fingerprint: Fingerprint | None = None
    source_version: SourceVersion | None = None


@dataclass(frozen=True)
class AdapterLoader:
    """Loads and merges adapters for one base model. Any thread may call it."""

    model_id: str
    target_modules: TargetModules
    format: WeightFormat
    sources: AdapterSources
    pool_bytes: int
    group: TensorParallelGroup = SINGLE_SHARD
    base_tokenizer_files: TokenizerFiles = field(default_factory=TokenizerFiles)
    quantization: str = ""
    base_config: BaseModelConfig | None = None  # by default, it is fetched from `model_id`
    # Each download queue has its own, so that a read which hangs holds up no other source.
    _pack_queues: dict[str, FairQueue] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # This may import PEFT, which holds the GIL for seconds. During a load it would stall steps.
        peft_defaults()

    def load(
        self, source: AdapterSource, download_queue: str = "", known: Fingerprint | None = None
    ) -> LoadedAdapter:
        """Fetches an adapter and packs it into host memory.

        `known` is the fingerprint that the registry has for a named adapter, whose files must still
        match it. It is empty if those files have never been read."""
        commit = known.commit if known else None
        with self.sources.fetch(source, commit or None) as fetched, ExitStack() as cleanup:
            directory = fetched.directory
            fingerprint = None
            if known is not None:
                bound = fingerprints.bind(directory, known.sha256)
                fingerprint = Fingerprint(sha256=bound.sha256, commit=fetched.commit)
                if bound.left_out:
                    directory = cleanup.enter_context(contents.only(directory, bound.names))
                    logger.warning(
                        "Adapter {!r} was loaded without {}; load its name again to apply that",
                        source.id,
                        abridge(bound.left_out),
                    )
            adapter, tokenizer_files = self._load_directory(directory, source, download_queue)
        return LoadedAdapter(
            adapter=adapter,
            tokenizer_files=tokenizer_files,
            source=fetched.source,
            fingerprint=fingerprint,
            source_version=fetched.version,
        )

    def merge(self, handle: int, request: Merge, store: AdapterStore) -> LoadedAdapter:
        """Merges adapters that are in the store into a new one.

        The router derives its tokenizer and EOS token ids from those of the members."""
        members = self._gather_members(handle, list(request.handles), store)
        recipe = Recipe(
            weights=tuple(request.weights),
            strategy=request.strategy,
            density=request.density if request.HasField("density") else None,
            majority_sign_method=request.majority_sign_method or "total",
        )
        named_members = list(zip(request.names, members, strict=True))
        merged = merge_loaded(named_members, recipe, self.target_modules)
        return LoadedAdapter(self._pack(merged), TokenizerFiles(vocab_size=merged.vocab_size))

    def _load_directory(
        self, directory: Path, source: AdapterSource, download_queue: str
    ) -> tuple[PackedAdapter, TokenizerFiles]:
        config = read_config(directory)
        if not source.is_stored:
            base_model.check(config.base_model, self.model_id)
        queue = self._pack_queues.setdefault(download_queue, FairQueue(_MAX_CONCURRENT_PACKS))
        with queue.turn():
            adapter = self._load_weights(directory, config)
        tokenizer_files = read_adapter_tokenizer(
            directory, adapter.layout.vocab_size, self.base_tokenizer_files
        )
        base_model.warn_of_difference(
            source.id, config.base_model, self.model_id, self.quantization
        )
        return adapter, tokenizer_files

    def _load_weights(self, directory: Path, config: AdapterConfig) -> PackedAdapter:
        with open_weights(directory) as weights:
            self._check_size(weights.shapes)
            tensors = weights.read(self.base_config or BaseModelConfig.of_id(self.model_id))
        located = locate_tensors(tensors, config)
        module_names = {saved.module: self.target_modules.find(saved.module) for saved in located}
        peft_adapter = build_peft_adapter(directory, config, located, module_names)
        converted = convert_adapter(peft_adapter, self.target_modules, self.format)
        return self._pack(converted)

    def _check_size(self, shapes: Shapes) -> None:
        """Refuses an adapter that cannot fit the pool, even if it is split evenly among shards."""
        size = min_packed_bytes(shapes, self.target_modules, self.format) // self.group.size
        if size > self.pool_bytes:
            raise AdapterTooLarge(min(size, sys.maxsize))  # a header may claim any size

    def _pack(self, whole: ConvertedAdapter) -> PackedAdapter:
        """Packs this shard's slice of an adapter, under the digest of the whole."""
        if self.group.size == 1:
            layout, memory = pack_adapter(whole, self.target_modules, self.format, self.pool_bytes)
            return PackedAdapter(layout, memory)
        digest = pack_adapter(whole, self.target_modules, self.format, sys.maxsize)[0].digest
        local = take_slice(whole, self.target_modules, self.group.rank)
        layout, memory = pack_adapter(local, self.target_modules, self.format, self.pool_bytes)
        return PackedAdapter(replace(layout, digest=digest), memory)

    def _gather_members(
        self, tag: int, handles: list[int], store: AdapterStore
    ) -> list[ConvertedAdapter]:
        """Returns the members of a merge whole, since pruning and SVD need whole matrices."""
        if self.group.size == 1:
            return [
                unpack_adapter(*store.read(handle), self.target_modules, self.format)
                for handle in handles
            ]
        try:
            local_slices = [store.read(handle) for handle in handles]
        except (KeyError, OSError):
            local_slices = []  # the other shards wait for an answer all the same
        buffer = io.BytesIO()
        torch.save([(layout.entries, memory) for layout, memory in local_slices], buffer)
        payloads = self.group.exchange(tag, buffer.getvalue())
        by_shard = [torch.load(io.BytesIO(payload), weights_only=True) for payload in payloads]
        if not all(by_shard):
            raise SourceUnavailable("a shard lost one of the adapters to merge")

        members = []
        for index, (local_layout, _) in enumerate(local_slices):
            slices = []
            for shard_slices in by_shard:
                entries, memory = shard_slices[index]
                layout = replace(local_layout, entries=entries)
                slices.append(unpack_adapter(layout, memory, self.target_modules, self.format))
            members.append(join_slices(slices, self.target_modules))
        return members
