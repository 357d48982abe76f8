"""Builds Llama's decoder layers on random weights, for checking and timing kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu

from lorabay.model_loader.quantization.online import quantize_fp8
from lorabay.ops import AttentionConfig, LayerCache, Norm, Ops, OutputSlice, TokenChunk
from lorabay.ops.gpu.batch import BLOCK_SIZE, Batch, BatchBuffer, BatchShape
from lorabay.ops.gpu.graphs import capture_shapes
from lorabay.ops.gpu.lora import BUFFERED_RANKS
from lorabay.ops.matrix import RowMajorMatrix, WeightFormat
from lorabay.ops.patch import OFFSET_FIELDS, ActiveModules, Patch, write_pool
from lorabay.ops.quantized_matrix import QuantizedMatrix, pack_quantized
from lorabay.utils.memory import TensorAllocator

_CONTEXT = 8  # the cached tokens of each request. So few leave the time to the other kernels
_EPSILON = 1e-5
_LORA_SCALE = 0.5  # an update is half as large as the base's output, so no tolerance can hide it
_NORM_INDEX = 7  # the module index that follows the projections'
_MODULES_PER_LAYER = 8


@dataclass(frozen=True, kw_only=True)
class Shapes:
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    ranks: Sequence[int]
    adapters_per_rank: int


class Case(NamedTuple):
    """A batch of equal requests, in which the adapters have equal shares."""

    num_requests: int
    tokens_per_request: int
    num_adapters: int = 0
    rank: int = 0

    @property
    def num_tokens(self) -> int:
        return self.num_requests * self.tokens_per_request

    def __str__(self) -> str:
        adapters = f"{self.num_adapters} of rank {self.rank}" if self.num_adapters else "base"
        return f"{self.num_tokens} tokens, {adapters}"


class _Linear(NamedTuple):
    weights: list[RowMajorMatrix | QuantizedMatrix]  # one for each layer
    slices: list[OutputSlice]  # of the first layer


class Layers:
    """Each layer has the same numbers at addresses of its own, so that no cache helps a timing."""

    def __init__(self, shapes: Shapes, format: WeightFormat, count: int, is_fp8: bool) -> None:
        torch.manual_seed(0)
        self._shapes = shapes
        self._format = format
        self.count = count
        self._is_fp8 = is_fp8
        self._patches: dict[tuple[int, int], Patch] = {}

        hidden = shapes.hidden_size
        q_size = shapes.num_heads * shapes.head_dim
        kv_size = shapes.num_kv_heads * shapes.head_dim
        self._qkv = self._linear(0, hidden, [q_size, kv_size, kv_size])
        self._o = self._linear(3, q_size, [hidden])
        self._gate_up = self._linear(4, hidden, [shapes.intermediate_size] * 2)
        self._down = self._linear(6, shapes.intermediate_size, [hidden])
        self._norm = Norm("rms", 1 + self._randn(hidden).float() / 4, None, _EPSILON, _NORM_INDEX)
        self._attention = AttentionConfig(
            shapes.num_heads, shapes.num_kv_heads, shapes.head_dim, shapes.head_dim**-0.5
        )
        self._pool_memory, self._adapter_table = self._repeat_pool()

    def prepare(self, case: Case) -> "Step":
        """Makes a case's inputs. Its batch is padded as the server would pad it for a graph."""
        shapes = self._shapes
        length = _CONTEXT + case.tokens_per_request
        num_blocks = -(-length // BLOCK_SIZE)
        active_modules = ActiveModules(replaced_rows_mask=0, max_rank=BUFFERED_RANKS)
        chunks = []
        for request in range(case.num_requests):
            slot = None
            if case.num_adapters:
                slot = shapes.ranks.index(case.rank) * shapes.adapters_per_rank
                slot += request * case.num_adapters // case.num_requests
            blocks = [range(request * num_blocks, (request + 1) * num_blocks)]
            tokens = [0] * case.tokens_per_request
            chunks.append(TokenChunk(tokens, _CONTEXT, slot, blocks, active_modules=active_modules))
        needed = BatchShape.of(chunks)
        shape = next((x for x in capture_shapes(2 * case.num_tokens) if x.holds(needed)), None)
        batch = BatchBuffer(2 * case.num_tokens, length, self._format.device).fill(chunks, shape)

        block_elements = 2 * shapes.num_kv_heads * BLOCK_SIZE * shapes.head_dim
        angles = 3 * self._randn(length, shapes.head_dim // 2).float()
        rotary = torch.cat([angles.cos(), angles.sin()], dim=1)
        cache = LayerCache(self._randn(case.num_requests * num_blocks, block_elements), 0, rotary)
        return Step(chunks, batch, self._randn(batch.num_tokens, shapes.hidden_size).float(), cache)

    def forward(self, make_ops: Callable[..., Any], step: "Step") -> Tensor:
        """Runs the layers. `make_ops` takes the arguments of `GpuOps`."""
        unread_samples = self._adapter_table[0, 0]
        ops: Ops[Tensor] = make_ops(
            step.batch, self._pool_memory, self._adapter_table, unread_samples, self._format.dtype
        )
        residual = step.inputs.clone()
        hidden_states = None
        for layer in range(self.count):
            x = ops.add_norm(residual, hidden_states, self._norm)
            x = ops.linear(x, *_of_layer(self._qkv, layer), None)
            x = ops.attention(x, self._attention, step.cache)
            x = ops.linear(x, *_of_layer(self._o, layer), None)
            x = ops.add_norm(residual, x, self._norm)
            x = ops.linear_with_activation(x, *_of_layer(self._gate_up, layer), "silu")
            hidden_states = ops.linear(x, *_of_layer(self._down, layer), None)
        return ops.add_norm(residual, hidden_states, self._norm)

    @torch.inference_mode()
    def reference(self, step: "Step") -> Tensor:
        """Runs the first layer in float64, with none of the server's code."""
        shapes = self._shapes
        device = self._format.device
        num_requests = len(step.chunks)
        length = len(step.chunks[0].tokens)

        def linear(x: Tensor, layer: _Linear) -> Tensor:
            y = x @ layer.weights[0].dense().to(device, torch.float64).T
            for request, chunk in enumerate(step.chunks):
                for module_index, start, end in layer.slices if chunk.slot is not None else ():
                    patch = self._patches[chunk.slot or 0, module_index]
                    assert patch.a is not None and patch.b is not None
                    update = x[request] @ patch.a.double().T @ patch.b.double().T
                    y[request, :, start:end] += patch.scale * update
            return y

        def norm(x: Tensor) -> Tensor:
            return rms_norm(x, [shapes.hidden_size], self._norm.weight.double(), _EPSILON)

        def rotate(x: Tensor) -> Tensor:
            assert step.cache.rotary is not None
            cos, sin = step.cache.rotary[_CONTEXT:].double().chunk(2, dim=1)
            first, second = x.chunk(2, dim=-1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)

        residual = step.inputs[: num_requests * length].double().view(num_requests, length, -1)
        heads = (
            linear(norm(residual), self._qkv).unflatten(2, (-1, shapes.head_dim)).transpose(1, 2)
        )
        q, k, v = heads.split([shapes.num_heads, shapes.num_kv_heads, shapes.num_kv_heads], dim=1)
        block_shape = (2, shapes.num_kv_heads, BLOCK_SIZE, shapes.head_dim)
        cached = step.cache.blocks.view(num_requests, -1, *block_shape)[:, 0, :, :, :_CONTEXT]
        keys = torch.cat([cached[:, 0], rotate(k)], dim=2)
        values = torch.cat([cached[:, 1], v], dim=2)
        mask = torch.ones(length, _CONTEXT + length, dtype=torch.bool, device=device).tril(_CONTEXT)
        attended = scaled_dot_product_attention(rotate(q), keys, values, mask, enable_gqa=True)
        residual = residual + linear(attended.transpose(1, 2).flatten(2), self._o)
        gate, up = linear(norm(residual), self._gate_up).chunk(2, dim=2)
        return norm(residual + linear(silu(gate) * up, self._down)).flatten(0, 1)

    def _linear(self, first_module_index: int, inputs: int, sizes: list[int]) -> _Linear:
        """Makes a fused linear layer, and every adapter's patches for it."""
        slices = []
        for offset, (size, end) in enumerate(zip(sizes, accumulate(sizes), strict=True)):
            module_index = first_module_index + offset
            slices.append(OutputSlice(module_index, end - size, end))
            for slot, rank in enumerate(self._slot_ranks):
                a = self._randn(rank, inputs) / inputs**0.5
                b = self._randn(size, rank) / rank**0.5
                self._patches[slot, module_index] = Patch(size, _LORA_SCALE, a, b)

        weight = self._randn(sum(sizes), inputs) / inputs**0.5
        matrix: RowMajorMatrix | QuantizedMatrix = RowMajorMatrix(weight)
        if self._is_fp8:
            matrix = pack_quantized(quantize_fp8(weight.cpu()), TensorAllocator(weight.device))
        return _Linear(
            [replace(matrix, data=matrix.data.clone()) for _ in range(self.count)], slices
        )

    def _repeat_pool(self) -> tuple[Tensor, Tensor]:
        num_slots = len(self._slot_ranks)
        memory, table = write_pool(self._patches, num_slots, _MODULES_PER_LAYER, self._format)
        tables = []
        for layer in range(self.count):
            tables.append(table.clone())
            offsets = tables[-1][..., OFFSET_FIELDS]
            offsets += (offsets != 0) * layer * len(memory)
        device = self._format.device
        return memory.to(device).repeat(self.count), torch.cat(tables, dim=1).to(device)

    @property
    def _slot_ranks(self) -> list[int]:
        return [rank for rank in self._shapes.ranks for _ in range(self._shapes.adapters_per_rank)]

    def _randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self._format.dtype, device=self._format.device)


class Step(NamedTuple):
    """The inputs of one case."""

    chunks: list[TokenChunk]
    batch: Batch
    inputs: Tensor  # the residual stream
    cache: LayerCache


def _of_layer(linear: _Linear, layer: int) -> tuple[Any, None, list[OutputSlice]]:
    """Returns the weight, the bias and the slices that a linear op takes."""
    shift = layer * _MODULES_PER_LAYER
    slices = [OutputSlice(index + shift, start, end) for index, start, end in linear.slices]
    return linear.weights[layer], None, slices
