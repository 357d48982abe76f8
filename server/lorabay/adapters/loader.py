"""Makes packed adapters, from a source or by merging."""

import io
import re
import sys
import threading
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from loguru import logger

from lorabay.adapters import contents
from lorabay.adapters.layouts import one_expert
from lorabay.adapters.merge.held import merge_held
from lorabay.adapters.merge.recipe import Recipe
from lorabay.adapters.packed import pack, unpack
from lorabay.adapters.patches import Fitted, fit
from lorabay.adapters.saved import read_saved
from lorabay.adapters.slices import join_slices, take_slice
from lorabay.adapters.sources import Fetched, Sources
from lorabay.adapters.store import Store, Stored
from lorabay.errors import AdapterTooLarge, SourceUnavailable
from lorabay.models.sites import Sites
from lorabay.ops.matrix import Format
from lorabay.ops.patch import Patch
from lorabay.parallel import ALONE, Group
from lorabay.proto.shard_pb2 import AdapterSource, Fingerprint, Merge, Vocabulary
from lorabay.vocabulary import read_adapter_vocabulary

# Packing holds an adapter twice over. Two at a time let a small one pass a large one.
_PACKING_AT_ONCE = 2
_FOUR_BITS = re.compile(r"4-?bit|[nf][fp]4|int4|w4a|gptq(?!.*(int8|8-?bit))|awq", re.IGNORECASE)


class Loaded(NamedTuple):
    adapter: Stored
    vocabulary: Vocabulary
    source: str = ""
    fingerprint: Fingerprint | None = None


@dataclass(frozen=True)
class Loader:
    model_id: str
    sites: Sites
    format: Format
    sources: Sources
    pool_bytes: int
    group: Group = ALONE
    base_tokenizer: bytes = b""
    quantization: str = ""
    # By lane, so that a read which hangs holds up no other source.
    _packing: dict[str, threading.Semaphore] = field(default_factory=dict)

    def load(
        self, source: AdapterSource, lane: str = "", known: Fingerprint | None = None
    ) -> Loaded:
        """`known` is given for a name, and is empty if its files have never been read."""
        commit = known.commit if known else None
        with self.sources.fetch(source, commit or None) as fetched:
            folder, fingerprint = fetched.folder, known and _fingerprint(fetched, known)
            with self._packing.setdefault(lane, threading.Semaphore(_PACKING_AT_ONCE)):
                saved = read_saved(folder, self._check_size, self.sites.find)
                stored = self._pack(fit(saved, self.sites, self.format.dtype))
            size = stored.layout.vocabulary_size
            vocabulary = read_adapter_vocabulary(folder, size, self.base_tokenizer)
        if (trained_on := saved.config.base_model) not in ("", self.model_id):
            remark = self._remark(trained_on)
            logger.warning(
                "Adapter {!r} names {!r} as its base model{}", source.id, trained_on, remark
            )
        return Loaded(stored, vocabulary, fetched.source, fingerprint)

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

    def _remark(self, trained_on: str) -> str:
        if not _FOUR_BITS.search(trained_on):
            return ""
        served = f"{self.quantization} weights" if self.quantization else "unquantised weights"
        is_nf4 = re.search("bnb|nf4", trained_on, re.IGNORECASE)
        if is_nf4 and self.quantization == "nf4":
            return (
                ", a 4-bit one, which may leave other layers unquantised than --quantize nf4 does"
            )
        return (
            f", a 4-bit one, and is served on the {served} of {self.model_id!r}. Its answers may "
            f"differ unless you serve that model{', or use --quantize nf4' if is_nf4 else ''}"
        )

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

    def _check_size(self, shapes: dict[str, list[int]]) -> None:
        """Refuses by the LoRA factors alone, since other tensors may turn out to be the base's."""
        experts = min((site.experts for site in self.sites if site.experts), default=0)
        sizes: dict[str, int] = defaultdict(int)
        for key, a in shapes.items():
            b = shapes.get(
                key.replace("lora_A", "lora_B").replace("embedding_A", "embedding_B"), []
            )
            if b is not a and len(a) == len(b) in (2, 3) and a[-2] == b[-1]:
                factors = torch.empty(a, device="meta"), torch.empty(b, device="meta")
                size = Patch(b[-2], 1.0, *factors).size(self.format)
                # Where experts are saved apart, each takes as much as the largest.
                if experts and (expert := one_expert(key.partition(".lora_")[0])):
                    key, size = expert.site, experts * size
                sizes[key] = max(sizes[key], size)
        # A shard holds at least this share.
        if (size := sum(sizes.values()) // self.group.size) > self.pool_bytes:
            raise AdapterTooLarge(size)


def _fingerprint(fetched: Fetched, known: Fingerprint) -> Fingerprint:
    found = Fingerprint(sha256=contents.sha256(fetched.folder), commit=fetched.commit)
    if known.sha256 in ("", found.sha256):
        return found
    if known.sha256 == contents.sha256(fetched.folder, without=contents.LATER_FILES):
        return Fingerprint(sha256=known.sha256, commit=fetched.commit)
    raise SourceUnavailable(
        "its files have changed since it was loaded; put them back, or load the name again with "
        "`load_inplace`"
    )
