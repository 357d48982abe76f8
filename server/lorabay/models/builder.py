"""Makes one shard's layers out of a checkpoint's tensors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from lorabay.layers.embedding import Embedding
from lorabay.layers.linear import Linear
from lorabay.layers.target_modules import (
    ModuleKind,
    TargetModule,
    TargetModules,
    TensorParallelSplit,
)
from lorabay.model_loader.experts import ExpertsLoader
from lorabay.model_loader.quantization.base import WeightRole
from lorabay.model_loader.weights import WeightLoader
from lorabay.models.decoder import Decoder
from lorabay.ops import Activation, AttentionConfig, FusedExperts, Norm, NormKind, OutputSlice
from lorabay.ops.matrix import Matrix, WeightFormat, matrix_pieces, pack_matrix
from lorabay.ops.quantized import ALL, Weight, dequantize
from lorabay.utils.distributed import TensorParallelGroup
from lorabay.utils.memory import TensorAllocator

_OUTPUTS, _INPUTS = 0, 1


class ModelBuilder:
    """Layers lie in memory in the order they are made, which should be the order they run in."""

    def __init__(
        self,
        weights: WeightLoader,
        format: WeightFormat,
        group: TensorParallelGroup,
        generates: bool = True,
    ) -> None:
        self._generates = generates
        self._weights, self._tensors = weights, weights.tensors
        self._format, self.group, self._region = format, group, TensorAllocator(format.device)
        self.matrix_bytes = 0
        self._target_modules: list[TargetModule] = []

    def heads(self, whole: AttentionConfig) -> AttentionConfig:
        num_heads = self.group.divide(whole.num_heads, "attention heads")
        num_kv_heads = self.group.divide(whole.num_kv_heads, "key and value heads")
        return replace(whole, num_heads=num_heads, num_kv_heads=num_kv_heads)

    def tie(self, embedding: str, head: str) -> bool:
        """Whether a pair that the config ties does share its weights."""
        return self._weights.tie(embedding, head)

    def embedding(
        self,
        name: str,
        count: int,
        size: int,
        by_position: bool = False,
        scale: float = 1.0,
        aliases: Mapping[int, int] | None = None,
        role: WeightRole = "vocabulary",
    ) -> Embedding:
        """Split by columns, not by token, so that an adapter may add tokens."""
        site = self._site(name, "embedding", (count, size), self._split(name, _INPUTS, [size]))
        weight, _ = self._load([site], role)
        pairs = self.constant(torch.tensor([*aliases.items()])) if aliases else None
        return Embedding(weight, site.index, by_position, scale, self.group, pairs)

    def norm(
        self,
        name: str,
        kind: NormKind,
        size: int,
        epsilon: float,
        bias: bool = False,
        offset: float = 0.0,
        is_split: bool = False,
    ) -> Norm:
        """If it `is_split`, each shard gets the weights for its share of a layer's outputs."""
        weight, shift = self._vector(f"{name}.weight", size), self._bias(name, size, bias)
        split = self._split(name, _OUTPUTS, [size]) if is_split else None
        site = TargetModule(
            len(self._target_modules),
            name,
            "norm",
            (size,),
            weight.clone,
            shift,
            split,
            offset=offset,
        )
        self._target_modules.append(site)
        own, device = split.runs(self.group.rank)[0] if split else slice(None), self._format.device
        shift = None if shift is None else shift[own].to(device)
        return Norm(kind, (weight[own] + offset).to(device), shift, epsilon, site.index)

    def fixed_norm(self, name: str, weight: Tensor, epsilon: float) -> Norm:
        """An RMSNorm that has no weight in transformers, followed by a scaling."""
        shape, refusal = (len(weight),), "has no weight for it"
        self._target_modules.append(
            site := TargetModule(
                len(self._target_modules), name, "norm", shape, weight.clone, refusal=refusal
            )
        )
        return Norm("rms", self.constant(weight), None, epsilon, site.index)

    def parameter(self, name: str, shape: tuple[int, ...], sections: Sequence[int] = ()) -> Tensor:
        """One that no adapter changes, on the host. Shards divide the sections of axis 0."""
        whole = self._tensors.read(name, shape).float()
        split = self._split(name, _OUTPUTS, sections) if sections else None
        return whole[split.indices(self.group.rank)] if split else whole

    def constant(self, tensor: Tensor) -> Tensor:
        """As an op takes it."""
        return tensor.contiguous().to(self._format.device)

    def replicated(
        self,
        name: str,
        inputs: int,
        outputs: int,
        bias: bool = False,
        role: WeightRole = "projection",
    ) -> Linear:
        """Every shard has all of it."""
        site = self._site(name, "linear", (outputs, inputs), None, bias)
        weight, parts = self._load([site], role)
        return Linear(weight, None if site.bias is None else self.constant(site.bias), parts)

    def column_parallel(
        self,
        inputs: int,
        outputs: dict[str, list[int]],
        bias: bool = False,
        transposed: bool = False,
    ) -> Linear:
        """Fuses projections that share their input. Shards divide each section of their outputs."""
        target_modules, biases = [], []
        for name, sections in outputs.items():
            split, shape = self._split(name, _OUTPUTS, sections), (sum(sections), inputs)
            target_modules.append(
                site := self._site(name, "linear", shape, split, bias, transposed)
            )
            if site.bias is not None:
                biases.append(site.bias[split.indices(self.group.rank)] if split else site.bias)
        weight, parts = self._load(target_modules, "projection")
        return Linear(weight, torch.cat(biases).to(self._format.device) if bias else None, parts)

    def row_parallel(
        self,
        name: str,
        inputs: int,
        outputs: int,
        bias: bool = False,
        transposed: bool = False,
        role: WeightRole = "projection",
    ) -> Linear:
        """Shards divide the inputs and sum their results, so only the first adds the bias."""
        split = self._split(name, _INPUTS, [inputs])
        site = self._site(name, "linear", (outputs, inputs), split, bias, transposed)
        weight, parts = self._load([site], role)
        own = None if site.bias is None or self.group.rank else site.bias.to(self._format.device)
        return Linear(weight, own, parts, self.group)

    def experts(
        self, saved: ExpertsLoader, activation: Activation, top_k: int, renormalize: bool
    ) -> FusedExperts:
        """Shards divide each expert as they do an MLP."""
        weights, hidden_size, size = self._weights, saved.hidden_size, saved.intermediate_size
        split, first = self._split(saved.name, _INPUTS, [size]), len(self._target_modules)
        own = split.runs(self.group.rank)[0] if split else slice(None)

        def gate_up() -> Tensor:
            return torch.cat([*map(dequantize, saved.gate_and_up(weights))], dim=1)

        projections: list[tuple[str, tuple[int, int], int, list[int], Callable[[], Tensor]]] = [
            ("gate_up_proj", (2 * size, hidden_size), _OUTPUTS, [size, size], gate_up),
            ("gate_proj", (size, hidden_size), _OUTPUTS, [size], lambda: gate_up()[:, :size]),
            ("up_proj", (size, hidden_size), _OUTPUTS, [size], lambda: gate_up()[:, size:]),
            (
                "down_proj",
                (hidden_size, size),
                _INPUTS,
                [size],
                lambda: dequantize(saved.down(weights)),
            ),
        ]
        for name, shape, axis, sections, weight in projections:
            site = TargetModule(
                len(self._target_modules),
                f"{saved.name}.{name}",
                "experts",
                shape,
                weight,
                split=self._split(saved.name, axis, sections),
                transposed=saved.transposed,
                num_experts=saved.count,
                interleaved=saved.interleaved and name == "gate_up_proj",
            )
            self._target_modules.append(site)
        experts = FusedExperts(
            top_k=top_k,
            renormalize=renormalize,
            gate_up_proj=self._lay_out(saved.gate_and_up(weights, own)),
            activation=activation,
            down_proj=self._lay_out([saved.down(weights, own)]),
            site=first,
        )
        if not saved.has_bias:
            return experts
        gate_up_bias, down_bias = map(self.constant, saved.biases(weights, own))
        return replace(
            experts, gate_up_bias=gate_up_bias, down_bias=None if self.group.rank else down_bias
        )

    def head(self, name: str, embedding: Embedding, tied: bool) -> Linear | None:
        if not self._generates:
            return None
        tokens = self._target_modules[embedding.site]
        count, size = tokens.shape
        if not tied:
            return self.row_parallel(name, size, count, role="vocabulary")
        self._target_modules.append(
            site := replace(tokens, index=len(self._target_modules), name=name, kind="linear")
        )
        return Linear(embedding.weight, None, [OutputSlice(site.index, 0, count)], self.group)

    def target_modules(
        self, embedding: Embedding, head: Linear | None, unused_modules: tuple[str, ...] = ()
    ) -> TargetModules:
        """Once every layer is made."""
        return TargetModules(
            by_index=self._target_modules,
            embed_tokens=(tokens := self._target_modules[embedding.site]),
            lm_head=self._target_modules[head.parts[0].site] if head else tokens,
            is_tied=head is not None and head.weight is embedding.weight,
            vocab_size=tokens.shape[0],
            unused_modules=unused_modules,
        )

    def _split(self, name: str, axis: int, sections: Sequence[int]) -> TensorParallelSplit | None:
        for section in sections:
            self.group.divide(section, f"features in {name}")
        return (
            TensorParallelSplit(axis, tuple(sections), self.group.size)
            if self.group.size > 1
            else None
        )

    def _site(
        self,
        name: str,
        kind: ModuleKind,
        shape: tuple[int, int],
        split: TensorParallelSplit | None,
        bias: bool = False,
        transposed: bool = False,
    ) -> TargetModule:
        shift, saved = self._bias(name, shape[0], bias), lambda: self._whole(site, None)
        site: TargetModule = TargetModule(
            len(self._target_modules), name, kind, shape, saved, shift, split, transposed
        )
        self._target_modules.append(site)
        return site

    def _load(
        self, target_modules: Sequence[TargetModule], role: WeightRole
    ) -> tuple[Matrix, list[OutputSlice]]:
        slices = [
            each for site in target_modules for each in self._read(site, role, self._parts(site))
        ]
        weight, parts, start = self._lay_out(slices), [], 0
        is_converted = self._weights.quantization.quantizer(role) is not None
        for site in target_modules:
            parts.append(OutputSlice(site.index, start, end := start + site.outputs_per_shard))
            served: Callable[[], Tensor] = partial(self._whole, site, role)
            if self._format.in_panels and not site.split:  # it is at hand, so needs no file
                served = partial(_rows, weight, start, end, self._format.dtype)
            saved = site.weight if is_converted else None
            self._target_modules[site.index] = replace(site, weight=served, unquantized=saved)
            start = end
        return weight, parts

    def _lay_out(self, weights: Sequence[Weight]) -> Matrix:
        matrix = pack_matrix(weights, self._format, self._region)
        self.matrix_bytes += sum(piece.data.nbytes for piece in matrix_pieces(matrix))
        return matrix

    def _parts(self, site: TargetModule) -> list[tuple[slice, ...]]:
        """This shard's. Inputs are only ever split as one section."""
        if not (split := site.split):
            return [()]
        return [
            (run, ALL) if split.axis == _OUTPUTS else (ALL, run)
            for run in split.runs(self.group.rank)
        ]

    def _read(
        self, site: TargetModule, role: WeightRole | None, parts: list[tuple[slice, ...]]
    ) -> list[Weight]:
        outputs, inputs = site.shape
        return self._weights.read(site.name, (outputs, inputs), role, site.transposed, parts)

    def _whole(self, site: TargetModule, role: WeightRole | None) -> Tensor:
        return dequantize(*self._read(site, role, [()])).to(self._format.dtype)

    def _bias(self, name: str, length: int, is_present: bool) -> Tensor | None:
        return self._vector(f"{name}.bias", length) if is_present else None

    def _vector(self, name: str, length: int) -> Tensor:
        return self._tensors.read(name, (length,)).float()


BuildModel = Callable[[ModelBuilder], Decoder]


def _rows(matrix: Matrix, start: int, end: int, dtype: torch.dtype) -> Tensor:
    return matrix.dense(start, end).to(dtype)
