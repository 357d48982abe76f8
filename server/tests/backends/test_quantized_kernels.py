"""Tests the kernels for quantised weights against the PyTorch reference."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.kernels import DECODES, MAX_ROWS, chunks_of, generated, short_batches, sizes
from lorabay.model_loader.quantization.base import E2M1
from lorabay.ops import FusedExperts, OutputSlice
from lorabay.ops.matrix import WeightFormat, pack_matrix
from lorabay.ops.patch import Patch
from lorabay.ops.quantized import Encoding, QuantizedWeight, stack_experts, uniform_g_idx
from lorabay.utils.memory import CPU, TensorAllocator

# The integer matmuls hold these whole numbers exactly, as they do FP4's values.
WIDE_TABLE = (-63, -41, -29, -22, -17, -11, -5, 0, 4, 10, 15, 21, 28, 35, 46, 63)
KINDS = {
    "int4": (Encoding(4), False),
    "int4 with zeros": (Encoding(4, rounding=torch.float16), True),
    "int8": (Encoding(8), False),
    "int8 with zeros": (Encoding(8), True),
    "fp4": (Encoding(4, E2M1, rounding=torch.bfloat16), False),
    "wide table": (Encoding(4, WIDE_TABLE), False),
    "fp8": (Encoding(8, is_float=True), False),
}
kinds = st.sampled_from(list(KINDS))
groups = st.tuples(st.sampled_from([4, 16, 32, 48, 128]), st.booleans())


def random_weight(kind, outputs, inputs, group):
    encoding, has_zeros = KINDS[kind]
    size, is_shuffled = group
    g_idx = uniform_g_idx(inputs, size)
    shape = (outputs, -(-inputs // size))
    codes = torch.randint(1 << encoding.bits, (outputs, inputs), dtype=torch.uint8)
    largest = 448 if encoding.is_float else max(encoding.table or [1 << encoding.bits])
    scales = (1 + torch.rand(shape)) * torch.randn(shape).sign() / largest / inputs**0.5
    return QuantizedWeight(
        encoding=encoding,
        codes=codes & 0xFE if encoding.is_float else codes,  # which leaves out NaN
        scales=scales.bfloat16().float() if outputs % 2 else scales,
        g_idx=g_idx[torch.randperm(inputs)] if is_shuffled else g_idx,
        zeros=torch.randint_like(codes[:, : shape[1]], 1 << encoding.bits) if has_zeros else None,
        divisors=1 + torch.rand(outputs, 1) if kind == "fp4" else None,
    )


def matrix(bench, *weights):
    return pack_matrix(weights, bench.format._replace(device=CPU), TensorAllocator())


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(kinds, sizes, st.integers(1, 300), groups, st.integers(0, 40))
def test_packing_keeps_every_weight(kind, outputs, inputs, group, start):
    weight = random_weight(kind, outputs, inputs, group)
    start = min(start, outputs - 1)
    packed = pack_matrix([weight], WeightFormat(torch.float32), TensorAllocator())
    assert packed.dense(start).equal(weight.dense()[start:])


@generated(
    short_batches,
    st.lists(st.tuples(st.none() | kinds, sizes), min_size=1, max_size=3),
    st.integers(1, 300),
    groups,
    also=[
        ([(130, 0), (1, None)], [("int4", 40), ("int8 with zeros", 3)], 70, (32, False)),
        (DECODES, [("fp4", 33), (None, 5), ("fp8", 70)], 100, (16, True)),
        (DECODES, [("wide table", 9), ("int4 with zeros", 10), ("int8", 7)], 200, (64, True)),
        ([(1, 0)], [("int4", 33), ("fp8", 5), ("int8 with zeros", 7)], 200, (48, False)),
        ([(1, None)], [("fp4", 9), ("int4 with zeros", 40)], 100, (16, True)),
        ([(3, None)], [("int4 with zeros", 70)], 1100, (128, False)),  # split-K
        ([(260, None)], [("int4 with zeros", 40), ("fp8", 3)], 70, (32, True)),
    ],
    on_triton=0,
)
def test_linear(bench, batch, projections, inputs, group):
    chunks = chunks_of(batch)
    slices = []
    weights = []
    for module_index, (kind, outputs) in enumerate(projections):
        start = slices[-1].end if slices else 0
        slices.append(OutputSlice(module_index, start, start + outputs))
        weights.append(
            random_weight(kind, outputs, inputs, group) if kind else bench.random(outputs, inputs)
        )
    width = projections[-1][1]
    patches = {
        (0, len(slices) - 1): Patch(width, 2.0, bench.random(5, inputs), bench.random(width, 5))
    }
    arguments = (torch.randn(MAX_ROWS, inputs) / 2).to(bench.dtype), matrix(bench, *weights)
    bench.compare(
        lambda ops, x, w: ops.linear(ops.input(x), w, None, slices, None),
        arguments,
        chunks,
        patches,
    )


@generated(
    kinds, sizes, sizes, groups, also=[("int8", 40, 36, (28, False))], on_rust=10, on_triton=0
)
def test_embed(bench, kind, vocab_size, width, group):
    chunks = chunks_of(DECODES, vocab_size)
    weight = matrix(bench, random_weight(kind, vocab_size, width, group))
    patches = {(0, 0): bench.full_patch(width, bench.random(vocab_size, 3), width, vocab_size)}
    bench.compare(lambda ops, w: ops.embed(w, 0, False, 1.5, None), [weight], chunks, patches)


@pytest.mark.parametrize(("kind", "is_shuffled"), [("fp4", False), ("int4 with zeros", True)])
def test_experts(bench, kind, is_shuffled):
    def stack(outputs, inputs):
        return stack_experts(
            [random_weight(kind, outputs, inputs, (32, is_shuffled)) for _ in range(3)]
        )

    chunks = chunks_of(DECODES)
    options = {"top_k": 2, "renormalize": True, "site": 0}
    weights = {
        "gate_up_proj": matrix(bench, stack(40, 70), stack(40, 70)),
        "down_proj": matrix(bench, stack(70, 40)),
    }
    logits = bench.linear_output(MAX_ROWS, 3).copy_(torch.rand(MAX_ROWS, 3).argsort(dim=1))
    x = torch.randn(MAX_ROWS, 70).to(bench.dtype)
    experts = FusedExperts(activation="silu", **options, **weights)
    bench.compare(
        lambda ops, x, logits, e: ops.experts(ops.input(x), ops.input(logits), e),
        (x, logits, experts),
        chunks,
    )


def test_a_non_finite_activation_affects_only_its_token(bench):
    chunks = chunks_of([(3, None)])
    x = torch.randn(MAX_ROWS, 64).to(bench.dtype)
    x[0, 5] = torch.nan
    x[2, 40] = torch.inf
    weight = matrix(bench, random_weight("int8", 8, 64, (32, False)))
    slices = [OutputSlice(0, 0, 8)]

    def linear(ops, x, weight):
        return ops.linear(ops.input(x), weight, None, slices, None)

    out = bench.capture(bench.backends[0], linear, (x, weight), {}, MAX_ROWS)[0](chunks)
    assert out[:3].isfinite().any(dim=1).tolist() == [False, True, False]
