"""Makes packed adapters, from a source or by merging."""

import threading
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from loguru import logger

from lorabay.adapters.merge.held import merge_held
from lorabay.adapters.merge.recipe import Recipe
from lorabay.adapters.packed import pack, unpack
from lorabay.adapters.patches import fit
from lorabay.adapters.saved import read_saved
from lorabay.adapters.sources import Sources
from lorabay.adapters.store import Store, Stored
from lorabay.errors import AdapterError, AdapterTooLarge
from lorabay.files import read_vocabulary
from lorabay.models.decoder import Decoder
from lorabay.ops.patch import lora_size
from lorabay.proto.shard_pb2 import AdapterSource, Merge, Vocabulary

# Packing holds an adapter twice over. Two at a time let a small one pass a large one.
_PACKING_AT_ONCE = 2


class Loaded(NamedTuple):
    adapter: Stored
    vocabulary: Vocabulary
    source: str = ""


@dataclass(frozen=True)
class Loader:
    model_id: str
    model: Decoder
    dtype: torch.dtype
    sources: Sources
    pool_bytes: int
    _packing: threading.Semaphore = field(
        default_factory=lambda: threading.Semaphore(_PACKING_AT_ONCE)
    )

    def load(self, source: AdapterSource) -> Loaded:
        with self.sources.fetch(source) as (kind, folder), self._packing:
            saved = read_saved(folder, self._check_size)
            fitted = fit(saved, self.model, self.dtype)
            layout, memory = pack(fitted, self.model, self.dtype, self.pool_bytes)
            vocabulary = read_vocabulary(folder, layout.vocabulary_size, AdapterError)
        if (trained_on := saved.config.base_model) not in ("", self.model_id):
            logger.warning("Adapter {!r} names {!r} as its base model", source.id, trained_on)
        return Loaded(Stored(layout, memory), vocabulary, kind)

    def merge(self, order: Merge, store: Store) -> Loaded:
        """The router derives the tokenizer and end-of-sequence ids from the members'."""
        density = order.density if order.HasField("density") else None
        recipe = Recipe.checked(
            len(order.handles),
            list(order.weights),
            order.strategy,
            density,
            order.majority_sign_method,
        )
        members = [unpack(*store.read(handle), self.model, self.dtype) for handle in order.handles]
        fitted = merge_held(list(zip(order.names, members, strict=True)), recipe, self.model)
        layout, memory = pack(fitted, self.model, self.dtype, self.pool_bytes)
        return Loaded(Stored(layout, memory), Vocabulary(size=layout.vocabulary_size))

    def _check_size(self, shapes: dict[str, list[int]]) -> None:
        """Refuses by the LoRA factors alone, since other tensors may turn out to be the base's."""
        size = 0
        for key, a in shapes.items():
            b = shapes.get(
                key.replace("lora_A", "lora_B").replace("embedding_A", "embedding_B"), []
            )
            if b is not a and len(a) == len(b) == 2 and a[0] == b[1]:
                size += lora_size(b[0], a[1], a[0], self.dtype)
        if size > self.pool_bytes:
            raise AdapterTooLarge(size)
