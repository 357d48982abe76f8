"""Describes the modules of a model that adapters may change."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from lorabay.pooling.task import PoolerSpec, Task
from lorabay.proto.shard_pb2 import Tasks
from lorabay.utils.module_names import NameResolver, canonical_name

# A head is a linear layer that follows pooling. An adapter may bring its own, of another width.
ModuleKind = Literal["linear", "embedding", "norm", "experts", "head"]
SCORE_NAMES = ("score", "classifier", "classifier.out_proj")  # in transformers' classifiers


class ReplicatedSection(int):
    """The size of a section that every shard has whole, such as Mamba's B and C."""


@dataclass(frozen=True)
class TensorParallelSplit:
    """How shards divide one axis of a matrix. Each takes an equal run of every section."""

    axis: int
    sections: tuple[int, ...]
    shards: int

    def runs(self, rank: int) -> list[slice]:
        """Returns the run that a shard takes of each section."""
        runs = []
        start = 0
        for section in self.sections:
            if isinstance(section, ReplicatedSection):
                runs.append(slice(start, start + section))
            else:
                length = section // self.shards
                runs.append(slice(start + rank * length, start + (rank + 1) * length))
            start += section
        return runs

    def indices(self, rank: int) -> Tensor:
        """Returns the indices along the axis that a shard takes."""
        return torch.cat([torch.arange(run.start, run.stop) for run in self.runs(rank)])


@dataclass(frozen=True)
class TargetModule:
    """One of transformers' modules, as adapters see it: whole, and on the host."""

    index: int
    name: str
    kind: ModuleKind
    shape: tuple[int, ...]  # [outputs, inputs], [tokens, hidden_size] or a norm's [size]
    weight: Callable[[], Tensor]  # returns a copy, in that shape
    bias: Tensor | None = None
    split: TensorParallelSplit | None = None  # None if every shard has all of it
    transposed: bool = False  # saved as [inputs, outputs], like GPT-2's Conv1D
    unquantized: Callable[[], Tensor] | None = None  # the checkpoint's, if `--quantize` changed it
    offset: float = 0.0  # what a norm adds to its saved weight
    refusal: str | None = None  # why it cannot be adapted, in words that follow "the model"
    # A target of the kind "experts" is one projection of all experts: `experts.gate_up_proj`,
    # `gate_proj`, `up_proj` or `down_proj`. Its shape, split and `transposed` are one expert's.
    num_experts: int = 0
    interleaved: bool = False  # in files the outputs of gate and up alternate, as gpt-oss's do

    @property
    def outputs(self) -> int:
        return self.shape[1] if self.kind == "embedding" else self.shape[0]

    @property
    def patch_inputs(self) -> int | None:
        """The inputs that `Patch.read` expects, which an embedding and a norm do not have."""
        return None if self.kind in ("embedding", "norm") else self.inputs_per_shard

    @property
    def inputs_per_shard(self) -> int:
        """The inputs of one shard's slice of a linear layer."""
        return self._per_shard(1)

    @property
    def outputs_per_shard(self) -> int:
        return self._per_shard(0)

    def _per_shard(self, axis: int) -> int:
        if self.split and self.split.axis == axis:
            return sum(run.stop - run.start for run in self.split.runs(0))
        return self.shape[axis]


@dataclass(frozen=True)
class PoolerModules:
    """The modules with which an encoder's classifier begins."""

    spec: PoolerSpec
    dense: TargetModule
    norm: TargetModule | None = None

    def __iter__(self) -> Iterator[TargetModule]:
        return filter(None, (self.dense, self.norm))


@dataclass(frozen=True, kw_only=True)
class TargetModules:
    """Describes a base model to the code that converts adapters for it."""

    by_index: Sequence[TargetModule]
    embed_tokens: TargetModule
    lm_head: TargetModule  # `embed_tokens` again, in a model that generates nothing
    is_tied: bool
    vocab_size: int
    # Prefixes of the canonical names of the modules that text never passes through.
    unused_modules: tuple[str, ...] = ()
    # Prefixes of the canonical names of the modules that images pass through.
    tower_modules: tuple[str, ...] = ()
    can_add_tokens: bool = True  # false if a second table also has a row for each token
    supports_alora: bool = True  # whether an adapter can leave a request's first tokens alone
    rename: Callable[[str], str] = str  # translates a name from an older release of transformers
    task: Task = field(default_factory=lambda: Task(Tasks(generates=True)))  # the base model's
    pooler: PoolerModules | None = None  # only an encoder has one
    score: TargetModule | None = None  # a classifier's last layer, or an embedder's Dense module
    # Why the head of a classifier cannot be served, by PEFT's `task_type`.
    classifier_refusals: Mapping[str, str] = field(default_factory=dict)
    pad_token_id: int | None = None
    # Returns a tensor that depends only on its name and the base weights, from disk if it is there.
    cached_tensor: Callable[[str, Callable[[], Tensor]], Tensor] = lambda name, compute: compute()

    def __getitem__(self, index: int) -> TargetModule:
        return self.by_index[index]

    def __iter__(self) -> Iterator[TargetModule]:
        return iter(self.by_index)

    def __len__(self) -> int:
        return len(self.by_index)

    def find(self, saved_name: str) -> str:
        """Returns the name of the module that an adapter's name stands for, or else that name."""
        name = self._names.find(saved_name)
        if name in self._names:
            return name
        if self.score and canonical_name(saved_name) in SCORE_NAMES:
            return self.score.name
        renamed = self._names.find(self.rename(saved_name))
        return renamed if renamed in self._names else saved_name

    def is_unused(self, name: str) -> bool:
        return canonical_name(name).startswith(self.unused_modules)

    def is_in_vision_tower(self, name: str) -> bool:
        return canonical_name(name).startswith(self.tower_modules)

    @cached_property
    def _names(self) -> NameResolver:
        return NameResolver(module.name for module in self)
