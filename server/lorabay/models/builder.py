"""Builds one shard's layers from a checkpoint's tensors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from lorabay.layers.embedding import Embedding
from lorabay.layers.linear import Linear
from lorabay.layers.target_modules import (
    ModuleKind,
    ReplicatedSection,
    TargetModule,
    TargetModules,
    TensorParallelSplit,
)
from lorabay.model_loader.experts import ExpertsLoader
from lorabay.model_loader.progress import LoadProgress
from lorabay.model_loader.quantization.base import WeightRole
from lorabay.model_loader.tensors import TensorSlice
from lorabay.model_loader.weight_cache import WeightCache
from lorabay.model_loader.weights import WeightLoader
from lorabay.ops import Activation, AttentionConfig, FusedExperts, Norm, NormKind, OutputSlice
from lorabay.ops.fixed_point import FixedPointMatrix
from lorabay.ops.matrix import Matrix, WeightFormat, matrix_pieces, pack_matrix
from lorabay.ops.quantized import ALL, Weight, dequantize
from lorabay.utils.distributed import TensorParallelGroup
from lorabay.utils.memory import TensorAllocator

# Maps each module that a linear layer fuses to the sizes of its output sections, each of which the
# shards divide. Llama's `q_proj` has one section, and Phi-3's `qkv_proj` has three.
FusedModules = dict[str, list[int]]

_OUTPUT_AXIS = 0
_INPUT_AXIS = 1


class ModelBuilder:
    """Loads each layer's weights, and registers the layer as a target module for adapters.

    Layers lie in memory in the order in which they are built, which should be the order in which
    they run.
    """

    def __init__(
        self,
        weights: WeightLoader,
        format: WeightFormat,
        group: TensorParallelGroup,
        generates: bool = True,
        cache: WeightCache | None = None,
    ) -> None:
        self.group = group
        self.matrix_bytes = 0
        self._generates = generates
        self._weights = weights
        self._format = format
        self._cache = cache
        self._progress = LoadProgress(weights.tensors)
        self._allocator = TensorAllocator(format.device)
        self._modules: list[TargetModule] = []

    def shard_heads(self, heads: AttentionConfig) -> AttentionConfig:
        """Returns this shard's share of a layer's attention heads."""
        num_heads = self.group.divide(heads.num_heads, "attention heads")
        num_kv_heads = self.group.divide(heads.num_kv_heads, "key and value heads")
        return replace(heads, num_heads=num_heads, num_kv_heads=num_kv_heads)

    def tie_weights(self, embedding_name: str, head_name: str) -> bool:
        """Returns whether an embedding and a head that the config ties do share their weights."""
        return self._weights.tie(embedding_name, head_name)

    def embedding(
        self,
        name: str,
        num_embeddings: int,
        size: int,
        by_position: bool = False,
        scale: float = 1.0,
        aliases: Mapping[int, int] | None = None,
        role: WeightRole = "vocabulary",
    ) -> Embedding:
        """Loads an embedding. Shards divide its columns, so that an adapter can add tokens."""
        split = self._split(name, _INPUT_AXIS, [size])
        module = self._add_matrix_module(name, "embedding", (num_embeddings, size), split)
        weight, _ = self._load_fused([module], role)
        return Embedding(
            weight=weight,
            module_index=module.index,
            by_position=by_position,
            scale=scale,
            group=self.group,
            aliases=self.to_device(torch.tensor(list(aliases.items()))) if aliases else None,
        )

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
        """Loads a norm. With `is_split`, each shard gets the weights of its own output columns."""
        weight = self._read_vector(f"{name}.weight", size)
        full_bias = self._read_vector(f"{name}.bias", size) if bias else None
        split = self._split(name, _OUTPUT_AXIS, [size]) if is_split else None
        index = len(self._modules)
        self._modules.append(
            TargetModule(
                index, name, "norm", (size,), weight.clone, full_bias, split, offset=offset
            )
        )
        shard_slice = self._shard_slice(split)
        shard_weight = self.to_device(weight[shard_slice] + offset)
        shard_bias = None if full_bias is None else self.to_device(full_bias[shard_slice])
        return Norm(kind, shard_weight, shard_bias, epsilon, index)

    def fixed_norm(self, name: str, weight: Tensor, epsilon: float) -> Norm:
        """Builds an RMSNorm that has no weight in transformers, and scales it by `weight`."""
        index = len(self._modules)
        refusal = "has no weight in that norm"
        self._modules.append(
            TargetModule(index, name, "norm", (len(weight),), weight.clone, refusal=refusal)
        )
        return Norm("rms", self.to_device(weight), None, epsilon, index)

    def parameter(self, name: str, shape: tuple[int, ...], sections: Sequence[int] = ()) -> Tensor:
        """Reads a tensor that no adapter changes, on the host.

        If `sections` are given, shards divide each of them along axis 0."""
        tensor = self._weights.tensors.read(name, shape).float()
        split = self._split(name, _OUTPUT_AXIS, sections) if sections else None
        return tensor[split.indices(self.group.rank)] if split else tensor

    def to_device(self, tensor: Tensor) -> Tensor:
        """Makes a tensor contiguous and moves it to the device, as ops need it."""
        return tensor.contiguous().to(self._format.device)

    def replicated(
        self,
        name: str,
        inputs: int,
        outputs: int,
        bias: bool = False,
        role: WeightRole = "projection",
    ) -> Linear:
        """Loads a linear layer of which every shard has a full copy."""
        module = self._add_matrix_module(name, "linear", (outputs, inputs), None, bias)
        weight, output_slices = self._load_fused([module], role)
        shard_bias = None if module.bias is None else self.to_device(module.bias)
        return Linear(weight, shard_bias, output_slices)

    def column_parallel(
        self, inputs: int, modules: FusedModules, bias: bool = False, transposed: bool = False
    ) -> Linear:
        """Fuses linear layers that share their input. Shards divide their outputs."""
        fused = []
        biases = []
        for name, sections in modules.items():
            split = self._split(name, _OUTPUT_AXIS, sections)
            shape = (sum(sections), inputs)
            module = self._add_matrix_module(name, "linear", shape, split, bias, transposed)
            fused.append(module)
            if module.bias is not None:
                biases.append(module.bias[split.indices(self.group.rank)] if split else module.bias)
        weight, output_slices = self._load_fused(fused, "projection")
        shard_bias = self.to_device(torch.cat(biases)) if bias else None
        return Linear(weight, shard_bias, output_slices)

    def row_parallel(
        self,
        name: str,
        inputs: int,
        outputs: int,
        bias: bool = False,
        transposed: bool = False,
        role: WeightRole = "projection",
    ) -> Linear:
        """Loads a linear layer whose inputs the shards divide, and whose results they sum."""
        split = self._split(name, _INPUT_AXIS, [inputs])
        module = self._add_matrix_module(name, "linear", (outputs, inputs), split, bias, transposed)
        weight, output_slices = self._load_fused([module], role)
        shard_bias = None
        if module.bias is not None and self.group.rank == 0:  # so that the sum has it once
            shard_bias = self.to_device(module.bias)
        return Linear(weight, shard_bias, output_slices, self.group)

    def experts(
        self, loader: ExpertsLoader, activation: Activation, top_k: int, renormalize: bool
    ) -> FusedExperts:
        """Loads a layer's experts. Shards divide each expert as they do an MLP."""
        weights = self._weights
        split = self._split(loader.name, _INPUT_AXIS, [loader.intermediate_size])
        shard_slice = self._shard_slice(split)
        first_index = len(self._modules)
        self._add_expert_modules(loader)
        gate_up_proj = self._pack(
            f"{loader.name}.gate_up_proj", lambda: loader.gate_and_up(weights, shard_slice)
        )
        down_proj = self._pack(
            f"{loader.name}.down_proj", lambda: [loader.down(weights, shard_slice)]
        )
        experts = FusedExperts(
            top_k=top_k,
            renormalize=renormalize,
            gate_up_proj=gate_up_proj,
            activation=activation,
            down_proj=down_proj,
            module_index=first_index,
        )
        if not loader.has_bias:
            return experts
        gate_up_bias, down_bias = loader.biases(weights, shard_slice)
        return replace(
            experts,
            gate_up_bias=self.to_device(gate_up_bias),
            down_bias=self.to_device(down_bias) if self.group.rank == 0 else None,
        )

    def lm_head(self, name: str, embedding: Embedding, is_tied: bool) -> Linear | None:
        """Loads the head, or ties it to the embedding. A model that only pools gets none."""
        if not self._generates:
            return None
        embedding_module = self._modules[embedding.module_index]
        vocab_size, hidden_size = embedding_module.shape
        if not is_tied:
            return self.row_parallel(name, hidden_size, vocab_size, role="vocabulary")
        index = len(self._modules)
        self._modules.append(replace(embedding_module, index=index, name=name, kind="linear"))
        return Linear(embedding.weight, None, [OutputSlice(index, 0, vocab_size)], self.group)

    def target_modules(
        self, embedding: Embedding, lm_head: Linear | None, unused_modules: tuple[str, ...] = ()
    ) -> TargetModules:
        """Returns the model's target modules. Call it after every layer is built."""
        embedding_module = self._modules[embedding.module_index]
        head_module = (
            self._modules[lm_head.output_slices[0].module_index] if lm_head else embedding_module
        )
        return TargetModules(
            by_index=self._modules,
            embed_tokens=embedding_module,
            lm_head=head_module,
            is_tied=lm_head is not None and lm_head.weight is embedding.weight,
            vocab_size=embedding_module.shape[0],
            unused_modules=unused_modules,
        )

    def _split(self, name: str, axis: int, sections: Sequence[int]) -> TensorParallelSplit | None:
        """Refuses sections that the shards cannot divide. Returns `None` for a single shard."""
        for section in sections:
            if not isinstance(section, ReplicatedSection):
                self.group.divide(section, f"features in {name}")
        if self.group.size == 1:
            return None
        return TensorParallelSplit(axis, tuple(sections), self.group.size)

    def _shard_slice(self, split: TensorParallelSplit | None) -> slice:
        """Returns this shard's part of an axis that has one section."""
        return split.runs(self.group.rank)[0] if split else ALL

    def _add_matrix_module(
        self,
        name: str,
        kind: ModuleKind,
        shape: tuple[int, int],
        split: TensorParallelSplit | None,
        bias: bool = False,
        transposed: bool = False,
    ) -> TargetModule:
        """Registers a linear layer or an embedding, whose weight reads as the checkpoint's."""

        def read_weight() -> Tensor:
            return self._read_dense(module, role=None)

        full_bias = self._read_vector(f"{name}.bias", shape[0]) if bias else None
        index = len(self._modules)
        module = TargetModule(index, name, kind, shape, read_weight, full_bias, split, transposed)
        self._modules.append(module)
        return module

    def _add_expert_modules(self, loader: ExpertsLoader) -> None:
        """Registers the four projections, in the order in which `FusedExperts` indexes them."""
        hidden_size = loader.hidden_size
        size = loader.intermediate_size

        def read_gate_up() -> Tensor:
            halves = loader.gate_and_up(self._weights)
            return torch.cat([dequantize(half) for half in halves], dim=1)

        def read_down() -> Tensor:
            return dequantize(loader.down(self._weights))

        def add(name: str, axis: int, sections: list[int], read: Callable[[], Tensor]) -> None:
            shape = (sum(sections), hidden_size) if axis == _OUTPUT_AXIS else (hidden_size, size)
            module = TargetModule(
                len(self._modules),
                f"{loader.name}.{name}",
                "experts",
                shape,
                read,
                split=self._split(loader.name, axis, sections),
                transposed=loader.transposed,
                num_experts=loader.num_experts,
                interleaved=loader.interleaved and name == "gate_up_proj",
            )
            self._modules.append(module)

        add("gate_up_proj", _OUTPUT_AXIS, [size, size], read_gate_up)
        add("gate_proj", _OUTPUT_AXIS, [size], lambda: read_gate_up()[:, :size])
        add("up_proj", _OUTPUT_AXIS, [size], lambda: read_gate_up()[:, size:])
        add("down_proj", _INPUT_AXIS, [size], read_down)

    def _load_fused(
        self, modules: Sequence[TargetModule], role: WeightRole
    ) -> tuple[Matrix, list[OutputSlice]]:
        """Packs this shard's slices of some modules into one matrix.

        From then on, each module's `weight` reads the values that are served."""

        def read_slices() -> list[Weight]:
            weights = []
            for module in modules:
                weights += self._read(module, role, self._shard_slices(module))
            return weights

        names = " and ".join(module.name for module in modules)
        matrix = self._pack(f"{names} as {role}", read_slices)

        is_quantized_online = self._weights.quantization.quantizer(role) is not None
        output_slices = []
        start = 0
        for module in modules:
            end = start + module.outputs_per_shard
            output_slices.append(OutputSlice(module.index, start, end))
            read_served: Callable[[], Tensor] = partial(self._read_dense, module, role)
            if self._format.in_panels and not module.split:  # all of it is in host memory
                read_served = partial(_dense_rows, matrix, start, end, self._format.dtype)
            self._modules[module.index] = replace(
                module,
                weight=read_served,
                unquantized=module.weight if is_quantized_online else None,
            )
            start = end
        return matrix, output_slices

    def _pack(self, name: str, read: Callable[[], Sequence[Weight]]) -> Matrix:
        """Reads and packs this shard's slice of a matrix, unless the cache has it under `name`."""

        def pack() -> Matrix:
            return pack_matrix(read(), self._format, self._allocator)

        if self._cache:
            slice_name = f"{name} on shard {self.group.rank} of {self.group.size}"
            matrix = self._cache.matrix(slice_name, pack, self._allocator)
        else:
            matrix = pack()
        self._progress.update()
        self.matrix_bytes += sum(piece.data.nbytes for piece in matrix_pieces(matrix))
        return matrix

    def _shard_slices(self, module: TargetModule) -> list[TensorSlice]:
        """Returns this shard's parts of a matrix. Its inputs only ever have one section."""
        if not module.split:
            return [()]
        slices = module.split.runs(self.group.rank)
        if module.split.axis == _OUTPUT_AXIS:
            return [(rows, ALL) for rows in slices]
        return [(ALL, columns) for columns in slices]

    def _read(
        self, module: TargetModule, role: WeightRole | None, slices: list[TensorSlice]
    ) -> list[Weight]:
        outputs, inputs = module.shape
        return self._weights.read(module.name, (outputs, inputs), role, module.transposed, slices)

    def _read_dense(self, module: TargetModule, role: WeightRole | None) -> Tensor:
        [weight] = self._read(module, role, [()])
        if self._format.is_fixed_point and isinstance(weight, Tensor):
            return weight
        return dequantize(weight).to(self._format.dtype)

    def _read_vector(self, name: str, length: int) -> Tensor:
        return self._weights.tensors.read(name, (length,)).float()


def _dense_rows(matrix: Matrix, start: int, end: int, dtype: torch.dtype) -> Tensor:
    rows = matrix.dense(start, end)
    return rows if isinstance(matrix, FixedPointMatrix) else rows.to(dtype)
