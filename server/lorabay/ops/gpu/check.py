"""Compares the kernels with the reference ops, since a compiler or a driver may get them wrong.

Each kind of op that the model has runs once more, with its real weights, on random activations and
adapters. The reference runs on the host, and so gets only a sample of each matrix.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lorabay.ops import (
    AttentionConfig,
    FusedExperts,
    GatedDeltaNetConfig,
    LayerCache,
    Norm,
    Ops,
    OutputSlice,
    TokenChunk,
    filters,
)
from lorabay.ops.filters import SamplingFilters
from lorabay.ops.gpu.batch import BLOCK_SIZE, Tables
from lorabay.ops.gpu.calls import Call
from lorabay.ops.gpu.filters import filter_and_sample
from lorabay.ops.gpu.fusion import Fusing
from lorabay.ops.gpu.step import GpuOps
from lorabay.ops.matrix import Matrix, RowMajorMatrix, WeightFormat
from lorabay.ops.patch import TABLE_FIELDS, ActiveModules, Patch
from lorabay.ops.reference import ReferenceBackend
from lorabay.utils.errors import StartupError
from lorabay.utils.memory import ALIGNMENT, CPU

# Three requests' tokens in each step. Between them, the steps take every tiling.
STEPS = [(290, 3, 2), (1, 70, 1), (1, 1, 1), (1,)]
_SLOTS, _RANKS = (0, None, 1), (16, 37)
_SAMPLE = 32  # the outputs at each end of a projection
# Of the length of a row. Rounding to bfloat16 gives about a tenth of it.
_TOLERANCE = 0.04

Patches = dict[tuple[int, int], Patch]  # by slot and site
Case = Callable[..., Tensor]  # takes ops, and then activations


class KernelCheck:
    def __init__(self, format: WeightFormat) -> None:
        self._format, self._random = format, torch.Generator().manual_seed(0)
        self._calls: dict[Hashable, Call] = {}

    def note(self, call: Call) -> None:
        # A cache may be freed before the check runs.
        arguments = tuple(
            each._replace(blocks=each.blocks[:0].clone()) if isinstance(each, LayerCache) else each
            for each in call.arguments
        )
        self._calls.setdefault((call.name, _kind(arguments)), Call(call.name, arguments))

    def run(self) -> None:
        for name, arguments in self._calls.values():
            self._name = name
            getattr(self, f"_{name}")(*arguments)
        self._name = "sampling"
        self._sampling()

    def _embed(self, weight: Matrix, _: int, __: bool, scale: float, ___: Tensor | None) -> None:
        count, width = min(weight.outputs, _SAMPLE), weight.inputs
        sample = RowMajorMatrix(weight.dense(0, count).cpu())
        patches = {
            (slot, 0): Patch(width, _size(sample), self._normal(count, rank), self._b(width, rank))
            for slot, rank in enumerate(_RANKS)
        }

        def case(matrix: Matrix) -> Case:
            return lambda ops: ops.embed(matrix, 0, False, scale, None)

        self._compare([], (case(weight), patches), (case(sample), patches), vocabulary=count)

    def _add_norm(self, norm: Norm) -> None:
        width = len(norm.weight)
        patches = {(1, 0): Patch(width, gain=self._normal(width).float())}

        def case(own: Norm) -> Case:
            return lambda ops, x, y: ops.add_norm(x.float(), y, own._replace(site=0))

        self._compare([width] * 2, (case(norm), patches), (case(_on_host(norm)), patches))

    def _linear(
        self, weight: Matrix, bias: Tensor | None, parts: Sequence[OutputSlice], width: int | None
    ) -> None:
        count = min(_SAMPLE, *(part.end - part.start for part in parts))
        starts = [start for part in parts for start in (part.start, part.end - count)]
        columns = torch.cat([torch.arange(start, start + count) for start in starts])
        sample = RowMajorMatrix(
            torch.cat([weight.dense(start, start + count).cpu() for start in starts])
        )
        whole, sampled, size = Patches(), Patches(), _size(sample) * weight.inputs**0.5
        for site, (part, own) in enumerate(zip(parts, columns.chunk(len(parts)), strict=True)):
            outputs, own = part.end - part.start, own - part.start
            for slot, rank in enumerate(_RANKS):
                a, b = self._b(rank, weight.inputs), self._b(outputs, rank)
                whole[slot, site] = Patch(outputs, size, a, b)
                sampled[slot, site] = Patch(len(own), size, a, b[own])
        own_parts = [part._replace(site=site) for site, part in enumerate(parts)]
        few_parts = [OutputSlice(n, 2 * n * count, 2 * (n + 1) * count) for n in range(len(parts))]
        few_biases = None if bias is None else bias.cpu()[columns]

        def ours(ops: Ops[Tensor], x: Tensor) -> Tensor:
            return ops.linear(x, weight, bias, own_parts, width)

        def theirs(ops: Ops[Tensor], x: Tensor) -> Tensor:
            return ops.linear(x, sample, few_biases, few_parts, None)

        def gated_ours(ops: Ops[Tensor], x: Tensor) -> Tensor:
            return ops.gated_linear(x, weight, bias, own_parts, "silu")

        def gated_theirs(ops: Ops[Tensor], x: Tensor) -> Tensor:
            return ops.gated_linear(x, sample, few_biases, few_parts, "silu")

        def compare(case: Case, expected: Case, chosen: Tensor) -> None:
            own: Case = lambda ops, x: ops.select(case(ops, x), chosen.to(x.device))  # noqa: E731
            steps = STEPS[1:] if width else STEPS  # logits come for a few rows at a time
            self._compare([weight.inputs], (own, whole), (expected, sampled), steps)
            # These take the kernel that is not lean.
            self._compare(
                [weight.inputs], (own, _negated(whole)), (expected, _negated(sampled)), steps
            )

        compare(ours, theirs, columns)
        if len(parts) == 2 and 2 * parts[1].start == weight.outputs:
            compare(gated_ours, gated_theirs, columns[: 2 * count])

    def _attention(self, heads: AttentionConfig, cache: LayerCache) -> None:
        rotary = cache.rotary
        if rotary is not None:  # it may be shorter than these requests
            rotary = rotary[torch.arange(_blocks() * BLOCK_SIZE) % len(rotary)]
        cache, heads = cache._replace(rotary=rotary), replace(heads, scale=heads.head_dim**-0.5)
        width = (heads.num_heads + 2 * heads.num_kv_heads) * heads.head_dim
        self._compare_with_cache("attention", [width], heads, cache)

    def _gated_delta_rule(self, heads: GatedDeltaNetConfig, cache: LayerCache) -> None:
        widths = [heads.convolution.shape[1], 2 * heads.num_v_heads]
        self._compare_with_cache("gated_delta_rule", widths, heads, cache)

    def _experts(self, experts: FusedExperts) -> None:
        """Every token takes one of the first two."""
        width, inner = experts.down_proj.outputs, experts.down_proj.inputs
        count, ours = min(len(experts.down_proj), 2), replace(experts, top_k=1, site=0)

        def sample(matrix: Matrix) -> RowMajorMatrix:
            return RowMajorMatrix(
                torch.stack([matrix[expert].dense().cpu() for expert in range(count)])
            )

        gate_up_proj, down_proj = sample(experts.gate_up_proj), sample(experts.down_proj)
        theirs = replace(_on_host(ours), gate_up_proj=gate_up_proj, down_proj=down_proj)
        size, patches = _size(theirs.down_proj) * inner**0.5, Patches()
        for slot, rank in enumerate(_RANKS):
            a, b = self._b(rank, inner)[None], self._b(width, rank)[None]
            patches[slot, 3] = Patch(width, size, a, b)

        def case(own: FusedExperts) -> Case:
            def run(ops: Ops[Tensor], x: Tensor) -> Tensor:
                logits = x.new_full((len(x), len(own.down_proj)), -torch.inf)
                logits[:, 0], logits[:, count - 1] = 0, 1 - 2 * (x[:, 0] < 0).to(x.dtype)
                return ops.experts(x, logits, own)

            return run

        self._compare([width], (case(ours), patches), (case(theirs), patches), STEPS[:3:2])

    def _sampling(self) -> None:
        logits = 4 * self._normal(3, 40_000).float()
        settings = [
            SamplingFilters(0.8, -9, 40, draw=0.5),
            SamplingFilters(1, top_p=0.9, draw=0.8),
            SamplingFilters(),
        ]
        inputs = logits, logits.amax(1, True), torch.tensor(settings, dtype=torch.float64)
        ours = filter_and_sample(*(each.to(self._format.device) for each in inputs))
        theirs = filters.filter_and_sample(*inputs)
        self._assert_close(ours[0].exp(), theirs[0].exp())
        self._assert_close(ours[1][:2].cpu() == theirs[1][:2], torch.ones(2, 1))

    def _compare_with_cache(
        self, op: str, widths: list[int], heads: object, cache: LayerCache
    ) -> None:
        blocks = cache.blocks.new_zeros(len(_SLOTS) * _blocks(), cache.blocks.shape[1])
        arguments = heads, LayerCache(blocks, 0, cache.rotary)

        def case(own: Sequence[object]) -> Case:
            return lambda ops, *activations: getattr(ops, op)(*activations, *own)

        self._compare(widths, (case(arguments), {}), (case([*map(_on_host, arguments)]), {}))

    def _compare(
        self,
        widths: Sequence[int],
        ours: tuple[Case, Patches],
        theirs: tuple[Case, Patches],
        steps: Sequence[Sequence[int]] | None = None,
        vocabulary: int = 1,
    ) -> None:
        """Both get the same random activations, of those widths."""
        (dtype, _, device), blocks = self._format, _blocks()
        arena, table = (each.to(device) for each in self._pool(ours[1]))
        tables = Tables(max(map(sum, STEPS)), blocks * BLOCK_SIZE, device)
        oracle = ReferenceBackend(self._format._replace(device=CPU))
        reference, starts = oracle.eager_ops(0, *self._pool(theirs[1])), [0] * len(_SLOTS)
        is_lean = all(patch.gain is None for patch in ours[1].values())
        for counts in steps or STEPS:
            spans = []
            for index, count in enumerate(counts):
                tokens = torch.randint(vocabulary, (count,), generator=self._random).tolist()
                own = [range(index * blocks, (index + 1) * blocks)]
                reach = (
                    ActiveModules(replaced_rows_mask=0, max_rank=max(_RANKS))
                    if is_lean
                    else ActiveModules()
                )
                spans.append(
                    TokenChunk(tokens, starts[index], _SLOTS[index], own, active_modules=reach)
                )
                starts[index] += count
            inputs = [self._normal(sum(counts), width) for width in widths]
            step = GpuOps(tables.fill(spans), arena, table, table[0, 0], dtype)
            copies = [x.to(device, copy=True) for x in inputs]
            actual = Fusing(step).run(ours[0], *copies)
            self._assert_close(actual, theirs[0](reference(spans), *inputs))

    def _assert_close(self, actual: Tensor, expected: Tensor) -> None:
        actual, expected = actual.float().cpu(), expected.float()
        lengths = expected.norm(dim=1)
        error = float(((actual - expected).norm(dim=1) / lengths.maximum(lengths.mean())).max())
        if not error <= _TOLERANCE and not actual.equal(expected):
            raise StartupError(
                f"the GPU's {self._name.replace('_', ' ')} differs from the reference by "
                f"{error:.0%}, so its answers would be wrong; try other versions of Triton, "
                "PyTorch or the driver"
            )

    def _pool(self, patches: Patches) -> tuple[Tensor, Tensor]:
        sizes = [patch.size(self._format) for patch in patches.values()]
        arena, offset = torch.zeros(ALIGNMENT + sum(sizes), dtype=torch.uint8), ALIGNMENT
        table = torch.zeros(len(_RANKS), 4, TABLE_FIELDS, dtype=torch.int64)
        for (place, patch), size in zip(patches.items(), sizes, strict=True):
            table[place] = torch.tensor(patch.write(arena, offset, self._format))
            offset += size
        return arena, table

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._random).to(self._format.dtype)

    def _b(self, outputs: int, inputs: int) -> Tensor:
        """A matrix that keeps the size of what it multiplies."""
        return self._normal(outputs, inputs) / math.sqrt(inputs)


def _blocks() -> int:
    """That a request needs."""
    return sum(map(max, STEPS)) // BLOCK_SIZE + 1


def _negated(patches: Patches) -> Patches:
    return {key: replace(p, gain=-torch.ones(p.outputs)) for key, p in patches.items()}


def _size(matrix: Matrix) -> float:
    return float(matrix.dense().float().square().mean().sqrt())


def _kind(value: Hashable) -> Hashable:
    """What may decide which kernel runs."""
    match value:
        case Tensor():
            return value.shape, value.dtype
        case OutputSlice():
            return value[1:]
        case Norm() | LayerCache():
            return tuple(_kind(each) for each in value if not isinstance(each, int))
        case tuple() | list():
            return tuple(map(_kind, value))
        case _ if is_dataclass(value):
            return tuple(_kind(getattr(value, f.name)) for f in fields(value) if f.name != "site")
    return None if isinstance(value, float) else value


def _on_host(value: Any) -> Any:
    match value:
        case Tensor():
            return value.to(CPU, copy=True)
        case Norm() | LayerCache():
            return type(value)(*map(_on_host, value))
        case AttentionConfig() | GatedDeltaNetConfig() | FusedExperts():
            return replace(value, **{name: _on_host(each) for name, each in vars(value).items()})
    return value
