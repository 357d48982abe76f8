"""Checks the kernels against the reference at startup, as a compiler or a driver may break them.

Each kind of op that the model has runs once more, with its real weights, on random activations and
adapters. The reference runs on the host, so it gets only a sample of each matrix.
"""

from collections.abc import Hashable, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lorabay.ops import (
    AttentionConfig,
    FusedExperts,
    LayerCache,
    LinearAttentionConfig,
    Norm,
    Ops,
    OutputSlice,
)
from lorabay.ops.gpu import comparison
from lorabay.ops.gpu.batch import BLOCK_SIZE
from lorabay.ops.gpu.comparison import (
    REQUEST_SLOTS,
    SLOT_RANKS,
    Case,
    Comparison,
    Patches,
    blocks_per_request,
)
from lorabay.ops.gpu.tracing import OpCall
from lorabay.ops.matrix import Matrix, RowMajorMatrix, WeightFormat
from lorabay.ops.patch import Patch
from lorabay.utils.memory import CPU

_SAMPLED_OUTPUTS = 32  # the reference computes this many at each end of a projection


class KernelCheck:
    """Collects one call of each kind while the model is traced, and then checks them all.

    `_check_<op>` takes the arguments that `tracing.py` keeps for that op."""

    def __init__(self, format: WeightFormat) -> None:
        self._device = format.device
        self._comparison = Comparison(format)
        self._calls: dict[Hashable, OpCall] = {}

    def add(self, call: OpCall) -> None:
        arguments = dict(call.arguments)
        if cache := arguments.get("cache"):  # its memory may be freed before the check runs
            arguments["cache"] = cache._replace(blocks=cache.blocks[:0].clone())
        key = (call.name, _dispatch_key(tuple(arguments.values())))
        self._calls.setdefault(key, OpCall(call.name, arguments))

    def run(self) -> None:
        """Raises `StartupError` if a kernel's result differs from the reference."""
        for name, arguments in self._calls.values():
            getattr(self, f"_check_{name}")(**arguments)

    def _check_embed(self, weight: Matrix, scale: float, **_: object) -> None:
        vocab_size = min(weight.outputs, _SAMPLED_OUTPUTS)
        width = weight.inputs
        sample = RowMajorMatrix(weight.dense(0, vocab_size).cpu())
        patches = Patches()
        for slot, rank in enumerate(SLOT_RANKS):
            a = self._comparison.randn(vocab_size, rank)
            b = self._comparison.random_matrix(width, rank)
            patches[slot, 0] = Patch(width, _rms(sample), a, b)

        def case(matrix: Matrix) -> Case:
            return Case(lambda ops: ops.embed(matrix, 0, False, scale, None), patches)

        self._comparison.run("embed", [], case(weight), case(sample), vocab_size=vocab_size)

    def _check_add_norm(self, norm: Norm) -> None:
        width = len(norm.weight)
        patches = {(1, 0): Patch(width, gain=self._comparison.randn(width).float())}

        def case(norm: Norm) -> Case:
            norm = norm._replace(module_index=0)
            return Case(lambda ops, x, added: ops.add_norm(x.float(), added, norm), patches)

        self._comparison.run("add norm", [width, width], case(norm), case(_copy_to_host(norm)))

    def _check_linear_with_activation(
        self, weight: Matrix, bias: Tensor | None, slices: Sequence[OutputSlice]
    ) -> None:
        self._check_linear(weight, bias, slices, None)

    def _check_linear(
        self, weight: Matrix, bias: Tensor | None, slices: Sequence[OutputSlice], width: int | None
    ) -> None:
        """Compares the first and the last few outputs of each projection."""
        count = min(_SAMPLED_OUTPUTS, *(end - start for _, start, end in slices))
        starts = [first for _, start, end in slices for first in (start, end - count)]
        columns = torch.cat([torch.arange(start, start + count) for start in starts])
        sample = RowMajorMatrix(
            torch.cat([weight.dense(start, start + count).cpu() for start in starts])
        )
        sample_bias = None if bias is None else bias.cpu()[columns]
        lora_scale = _rms(sample) * weight.inputs**0.5

        gpu_slices = []
        sample_slices = []
        gpu_patches = Patches()
        sample_patches = Patches()
        for index, (_, start, end) in enumerate(slices):
            sampled = OutputSlice(index, 2 * index * count, 2 * (index + 1) * count)
            gpu_slices.append(OutputSlice(index, start, end))
            sample_slices.append(sampled)
            b_rows = columns[sampled.start : sampled.end] - start
            for slot, rank in enumerate(SLOT_RANKS):
                a = self._comparison.random_matrix(rank, weight.inputs)
                b = self._comparison.random_matrix(end - start, rank)
                gpu_patches[slot, index] = Patch(end - start, lora_scale, a, b)
                sample_patches[slot, index] = Patch(len(b_rows), lora_scale, a, b[b_rows])

        def compare(is_gated: bool) -> None:
            def on_gpu(ops: Ops[Tensor], x: Tensor) -> Tensor:
                if is_gated:
                    out = ops.linear_with_activation(x, weight, bias, gpu_slices, "silu")
                    return ops.select(out, columns[: 2 * count].to(x.device))
                out = ops.linear(x, weight, bias, gpu_slices, width)
                return ops.select(out, columns.to(x.device))

            def on_reference(ops: Ops[Tensor], x: Tensor) -> Tensor:
                if is_gated:
                    return ops.linear_with_activation(x, sample, sample_bias, sample_slices, "silu")
                return ops.linear(x, sample, sample_bias, sample_slices, None)

            # The LM head takes only a few tokens at a time, so it skips the largest step.
            steps = comparison.STEPS[1:] if width else comparison.STEPS
            cases = [Case(on_gpu, gpu_patches), Case(on_reference, sample_patches)]
            for gpu_case, reference_case in (cases, map(_with_gains, cases)):
                self._comparison.run("linear", [weight.inputs], gpu_case, reference_case, steps)

        compare(is_gated=False)
        if len(slices) == 2 and 2 * slices[1].start == weight.outputs:
            compare(is_gated=True)

    def _check_attention(self, config: AttentionConfig, cache: LayerCache) -> None:
        if cache.rotary is not None:  # the table may be shorter than these requests
            positions = torch.arange(blocks_per_request() * BLOCK_SIZE)
            cache = cache._replace(rotary=cache.rotary[positions % len(cache.rotary)])
        config = replace(config, scale=config.head_dim**-0.5)
        width = (config.num_heads + 2 * config.num_kv_heads) * config.head_dim
        self._compare_with_cache("attention", [width], config, cache)

    def _check_linear_attention(self, config: LinearAttentionConfig, cache: LayerCache) -> None:
        widths = [config.convolution.shape[1], config.num_gates]
        self._compare_with_cache("linear_attention", widths, config, cache)

    def _compare_with_cache(
        self, op: str, input_widths: list[int], config: object, cache: LayerCache
    ) -> None:
        num_blocks = len(REQUEST_SLOTS) * blocks_per_request()
        blocks = cache.blocks.new_zeros(num_blocks, cache.blocks.shape[1])
        cache = LayerCache(blocks, 0, cache.rotary)

        def case(config: object, cache: LayerCache) -> Case:
            return Case(lambda ops, *inputs: getattr(ops, op)(*inputs, config, cache), {})

        on_reference = case(_copy_to_host(config), _copy_to_host(cache))
        self._comparison.run(op.replace("_", " "), input_widths, case(config, cache), on_reference)

    def _check_experts(self, experts: FusedExperts) -> None:
        """Routes every token to one of the first two experts, which are the reference's sample."""
        hidden_size = experts.down_proj.outputs
        intermediate_size = experts.down_proj.inputs
        num_sampled = min(len(experts.down_proj), 2)

        def sample(matrix: Matrix) -> RowMajorMatrix:
            weights = [matrix[expert].dense().cpu() for expert in range(num_sampled)]
            return RowMajorMatrix(torch.stack(weights))

        gpu_experts = replace(experts, top_k=1, module_index=0)
        sample_experts = replace(
            _copy_to_host(gpu_experts),
            gate_up_proj=sample(experts.gate_up_proj),
            down_proj=sample(experts.down_proj),
        )
        lora_scale = _rms(sample_experts.down_proj) * intermediate_size**0.5
        *_, down = gpu_experts.slices
        patches = Patches()
        for slot, rank in enumerate(SLOT_RANKS):
            a = self._comparison.random_matrix(rank, intermediate_size)[None]
            b = self._comparison.random_matrix(hidden_size, rank)[None]
            patches[slot, down.module_index] = Patch(hidden_size, lora_scale, a, b)

        def case(experts: FusedExperts) -> Case:
            def run(ops: Ops[Tensor], x: Tensor) -> Tensor:
                logits = x.new_full((len(x), len(experts.down_proj)), -torch.inf)
                logits[:, 0] = 0
                logits[:, num_sampled - 1] = 1 - 2 * (x[:, 0] < 0).to(x.dtype)
                return ops.experts(x, logits, experts)

            return Case(run, patches)

        steps = comparison.STEPS[:3:2]  # a large batch and a small one
        self._comparison.run(
            "experts", [hidden_size], case(gpu_experts), case(sample_experts), steps
        )


def _with_gains(case: Case) -> Case:
    """Gives every patch a gain of -1, so that the comparison also covers the slow paths' kernel."""
    patches = {
        key: replace(patch, gain=-torch.ones(patch.outputs)) for key, patch in case.patches.items()
    }
    return Case(case.run, patches)


def _rms(matrix: Matrix) -> float:
    return float(matrix.dense().float().square().mean().sqrt())


def _dispatch_key(value: Hashable) -> Hashable:
    """Reduces an op's arguments to what may select a kernel: shapes, dtypes and options."""
    match value:
        case Tensor():
            return value.shape, value.dtype
        case OutputSlice():
            return value.start, value.end
        case Norm() | LayerCache():
            return tuple(_dispatch_key(field) for field in value if not isinstance(field, int))
        case tuple() | list():
            return tuple(map(_dispatch_key, value))
        case _ if is_dataclass(value):
            names = [field.name for field in fields(value) if field.name != "module_index"]
            return tuple(_dispatch_key(getattr(value, name)) for name in names)
    return None if isinstance(value, float) else value


def _copy_to_host(value: Any) -> Any:
    """Copies an op's argument to the CPU, except for any matrices in it."""
    match value:
        case Tensor():
            return value.to(CPU, copy=True)
        case Norm() | LayerCache():
            return type(value)(*map(_copy_to_host, value))
        case AttentionConfig() | LinearAttentionConfig() | FusedExperts():
            copies = {name: _copy_to_host(field) for name, field in vars(value).items()}
            return replace(value, **copies)
    return value
