"""The modules of a model that adapters may change."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from lorabay.pooling.task import Task
from lorabay.proto.shard_pb2 import Tasks
from lorabay.utils.module_names import NameResolver, canonical_name

# A head is a linear layer that follows pooling. An adapter may bring its own, of another width.
ModuleKind = Literal["linear", "embedding", "norm", "experts", "head"]
SCORE_NAMES = ("score", "classifier", "classifier.out_proj")  # as transformers' classes have it


@dataclass(frozen=True)
class TensorParallelSplit:
    """How shards divide one axis of a matrix. Each takes an equal run of every section."""

    axis: int
    sections: tuple[int, ...]
    shards: int

    def runs(self, rank: int) -> list[slice]:
        runs, start = [], 0
        for section in self.sections:
            length = section // self.shards
            runs.append(slice(start + rank * length, start + (rank + 1) * length))
            start += section
        return runs

    def indices(self, rank: int) -> Tensor:
        return torch.cat([torch.arange(run.start, run.stop) for run in self.runs(rank)])


@dataclass(frozen=True)
class TargetModule:
    """One of transformers' modules, as adapters see it: whole, and on the host."""

    index: int
    name: str
    kind: ModuleKind
    shape: tuple[int, ...]  # [outputs, inputs], [tokens, hidden_size] or a norm's [size]
    weight: Callable[[], Tensor]  # a copy of that shape
    bias: Tensor | None = None
    split: TensorParallelSplit | None = None  # None where every shard has all of it
    transposed: bool = False  # in files, as GPT-2's are
    unquantized: Callable[[], Tensor] | None = None  # the checkpoint's, if `--quantize` changed it
    offset: float = 0.0  # what a norm adds to its saved weight
    refusal: str | None = None  # why it cannot be adapted: what the model does with it
    # A site of experts is one projection of them all, named `experts.gate_up_proj`, `gate_proj`,
    # `up_proj` or `down_proj`. Its shape, split and `transposed` are those of one expert's matrix.
    num_experts: int = 0
    interleaved: bool = False  # in files the outputs of gate and up alternate, as gpt-oss's do

    @property
    def outputs(self) -> int:
        return self.shape[1] if self.kind == "embedding" else self.shape[0]

    @property
    def patch_inputs(self) -> int | None:
        """As `Patch.read` takes them."""
        return None if self.kind in ("embedding", "norm") else self.inputs_per_shard

    @property
    def inputs_per_shard(self) -> int:
        """Those of a linear layer that one shard has."""
        return self._own(1)

    @property
    def outputs_per_shard(self) -> int:
        return self._own(0)

    def _own(self, axis: int) -> int:
        split = self.split
        return self.shape[axis] // (split.shards if split and split.axis == axis else 1)


@dataclass(frozen=True, kw_only=True)
class TargetModules:
    """All that an adapter needs to know of its base model."""

    by_index: Sequence[TargetModule]
    embed_tokens: TargetModule  # the embedding
    lm_head: TargetModule  # the embedding again, in a model that generates nothing
    is_tied: bool
    vocab_size: int
    unused_modules: tuple[str, ...] = ()  # how the stems begin of those that text never reaches
    can_add_tokens: bool = True  # not where a second table has a row for each
    rename: Callable[[str], str] = str  # from an older name that has another stem
    task: Task = field(default_factory=lambda: Task(Tasks(generates=True)))  # the base model's own
    pooler: TargetModule | None = None  # of an encoder: what a classifier of sequences begins with
    score: TargetModule | None = (
        None  # the last layer of a classifier, or an embedder's Dense module
    )
    pad_token_id: int | None = None
    tower_modules: tuple[str, ...] = ()  # how the stems begin of those that images pass through
    supports_alora: bool = True  # whether an adapter can leave a request's first tokens alone

    def __getitem__(self, index: int) -> TargetModule:
        return self.by_index[index]

    def __iter__(self) -> Iterator[TargetModule]:
        return iter(self.by_index)

    def __len__(self) -> int:
        return len(self.by_index)

    def find(self, spelling: str) -> str:
        """The name of the site that it stands for, if any."""
        if (found := self._names.find(spelling)) in self._names:
            return found
        if self.score and canonical_name(spelling) in SCORE_NAMES:
            return self.score.name
        renamed = self._names.find(self.rename(spelling))
        return renamed if renamed in self._names else spelling

    def is_unused(self, name: str) -> bool:
        return canonical_name(name).startswith(self.unused_modules)

    def is_in_vision_tower(self, name: str) -> bool:
        return canonical_name(name).startswith(self.tower_modules)

    @cached_property
    def _names(self) -> NameResolver:
        return NameResolver(site.name for site in self)
