"""Tests the kernels for quantised weights against the PyTorch reference."""

from copy import copy
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.kernels import (
    DECODES,
    MAX_NUM_TOKENS,
    SLOW_ON_TRITON,
    TOLERANCES,
    kernel_test,
    make_chunks,
    short_batches,
    sizes,
)
from lorabay.model_loader.quantization.base import E2M1
from lorabay.ops import FusedExperts, OutputSlice
from lorabay.ops.matrix import WeightFormat, pack_matrix
from lorabay.ops.patch import Patch
from lorabay.ops.quantized import Encoding, QuantizedWeight, stack_experts, uniform_g_idx
from lorabay.utils.memory import CPU, TensorAllocator

# The integer matmuls hold these whole numbers exactly, as they do FP4's values.
WIDE_TABLE = (-63, -41, -29, -22, -17, -11, -5, 0, 4, 10, 15, 21, 28, 35, 46, 63)
ENCODINGS = {
    "int4": (Encoding(4), False),
    "int4 with zeros": (Encoding(4, rounding=torch.float16), True),
    "int8": (Encoding(8), False),
    "int8 with zeros": (Encoding(8), True),
    "fp4": (Encoding(4, E2M1, rounding=torch.bfloat16), False),
    "wide table": (Encoding(4, WIDE_TABLE), False),
    "fp8": (Encoding(8, is_float=True), False),
    "byte table": (Encoding(4, tuple(2 * value - 1 for value in WIDE_TABLE)), False),
    "int5": (Encoding(5), False),
    "int4 with mins": (Encoding(4), False),
    "int5 with mins in super-blocks": (Encoding(5), False),
    "int6 in super-blocks": (Encoding(6), False),
}
GGUF_PROJECTIONS = [
    ("int5 with mins in super-blocks", 33),
    ("int6 in super-blocks", 7),
    ("int4 with mins", 5),
    ("byte table", 8),
]
encodings = st.sampled_from(list(ENCODINGS))
groups = st.tuples(st.sampled_from([4, 16, 32, 48, 128]), st.booleans())


def random_weight(kind, outputs, inputs, group):
    encoding, has_zeros = ENCODINGS[kind]
    size, is_shuffled = group
    g_idx = uniform_g_idx(inputs, size)
    shape = (outputs, -(-inputs // size))
    codes = torch.randint(1 << encoding.bits, (outputs, inputs), dtype=torch.uint8)
    largest = 448 if encoding.is_float else max(encoding.table or [1 << encoding.bits])
    scales = (1 + torch.rand(shape)) * torch.randn(shape).sign() / largest / inputs**0.5
    weight = QuantizedWeight(
        encoding=encoding,
        codes=codes & 0xFE if encoding.is_float else codes,  # which leaves out NaN
        scales=scales,
        g_idx=g_idx[torch.randperm(inputs)] if is_shuffled else g_idx,
        zeros=torch.randint_like(codes[:, : shape[1]], 1 << encoding.bits) if has_zeros else None,
        divisors=1 + torch.rand(outputs, 1) if kind == "fp4" else None,
        mins=scales * largest * torch.rand(shape) if "mins" in kind else None,
    )
    if "super-blocks" in kind:
        return in_superblocks(weight)
    dtype = (torch.float32, torch.bfloat16, torch.float16)[outputs % 3]
    return weight.map(
        lambda tensor: tensor.to(dtype).float() if tensor.is_floating_point() else tensor
    )


def in_superblocks(weight):
    """Rounds the scales and mins to multiples of a factor that four groups share."""

    def factorize(values):
        outputs, num_groups = values.shape
        factors = values.abs().max() * (1 + torch.rand(outputs, num_groups)) / 127
        factors = factors[:, uniform_g_idx(num_groups, 4)]
        return (values / factors).round(), factors

    scales, super_scales = factorize(weight.scales)
    mins, super_mins = (None, None) if weight.mins is None else factorize(weight.mins)
    return replace(
        weight, scales=scales, super_scales=super_scales, mins=mins, super_mins=super_mins
    )


def matrix(tester, *weights):
    return pack_matrix(weights, tester.format._replace(device=CPU), TensorAllocator())


@pytest.fixture(scope="module")
def tester(tester):
    """In 16 bits, a CPU rounds the input of a quantised matmul to 8 bits."""
    tester = copy(tester)
    tester.tolerance = TOLERANCES[tester.format.dtype]
    return tester


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(encodings, sizes, st.integers(1, 300), groups, st.integers(0, 40))
def test_packing_keeps_every_weight(kind, outputs, inputs, group, start):
    weight = random_weight(kind, outputs, inputs, group)
    start = min(start, outputs - 1)
    packed = pack_matrix([weight], WeightFormat(torch.float32), TensorAllocator())
    assert packed.dense(start).equal(weight.dense()[start:])


@SLOW_ON_TRITON
@kernel_test(
    short_batches,
    st.lists(st.tuples(st.none() | encodings, sizes), min_size=1, max_size=3),
    st.integers(1, 300),
    groups,
    examples=[
        ([(130, 0), (1, None)], [("int4", 40), ("int8 with zeros", 3)], 70, (32, False)),
        (DECODES, [("fp4", 33), (None, 5), ("fp8", 70)], 100, (16, True)),
        (DECODES, [("wide table", 9), ("int4 with zeros", 10), ("int8", 7)], 200, (64, True)),
        ([(1, 0)], [("int4", 33), ("fp8", 5), ("int8 with zeros", 7)], 200, (48, False)),
        ([(1, None)], [("fp4", 9), ("int4 with zeros", 40)], 100, (16, True)),
        ([(3, None)], [("int4 with zeros", 70)], 1100, (128, False)),  # split-K
        ([(1, 0)], GGUF_PROJECTIONS[:3], 256, (32, False)),
        (DECODES, GGUF_PROJECTIONS[1:], 128, (16, False)),
        ([(260, None)], [("int4 with zeros", 40), ("fp8", 3)], 70, (32, True)),
    ],
    triton_cases=0,
)
def test_linear(tester, batch, projections, inputs, group):
    chunks = make_chunks(batch)
    slices = []
    weights = []
    for module_index, (kind, outputs) in enumerate(projections):
        start = slices[-1].end if slices else 0
        slices.append(OutputSlice(module_index, start, start + outputs))
        weights.append(
            random_weight(kind, outputs, inputs, group) if kind else tester.random(outputs, inputs)
        )
    width = projections[-1][1]
    patches = {
        (0, len(slices) - 1): Patch(width, 2.0, tester.random(5, inputs), tester.random(width, 5))
    }
    arguments = (torch.randn(MAX_NUM_TOKENS, inputs) / 2).to(tester.dtype), matrix(tester, *weights)
    tester.compare(
        lambda ops, x, w: ops.linear(ops.input(x), w, None, slices, None),
        arguments,
        chunks,
        patches,
    )


@kernel_test(
    encodings,
    sizes,
    sizes,
    groups,
    examples=[
        ("int8", 40, 36, (28, False)),
        ("int5 with mins in super-blocks", 40, 128, (32, False)),
    ],
    rust_cases=10,
    triton_cases=0,
)
def test_embed(tester, kind, vocab_size, width, group):
    chunks = make_chunks(DECODES, vocab_size)
    weight = matrix(tester, random_weight(kind, vocab_size, width, group))
    patches = {(0, 0): tester.full_patch(width, tester.random(vocab_size, 3), width, vocab_size)}
    tester.compare(lambda ops, w: ops.embed(w, 0, False, 1.5, None), [weight], chunks, patches)


@pytest.mark.parametrize(("kind", "is_shuffled"), [("fp4", False), ("int4 with zeros", True)])
def test_experts(tester, kind, is_shuffled):
    def stack(outputs, inputs):
        return stack_experts(
            [random_weight(kind, outputs, inputs, (32, is_shuffled)) for _ in range(3)]
        )

    chunks = make_chunks(DECODES)
    options = {"top_k": 2, "renormalize": True, "module_index": 0}
    weights = {
        "gate_up_proj": matrix(tester, stack(40, 70), stack(40, 70)),
        "down_proj": matrix(tester, stack(70, 40)),
    }
    logits = tester.linear_output(MAX_NUM_TOKENS, 3).copy_(
        torch.rand(MAX_NUM_TOKENS, 3).argsort(dim=1)
    )
    x = torch.randn(MAX_NUM_TOKENS, 70).to(tester.dtype)
    experts = FusedExperts(activation="silu", **options, **weights)
    tester.compare(
        lambda ops, x, logits, experts: ops.experts(ops.input(x), ops.input(logits), experts),
        (x, logits, experts),
        chunks,
    )


def test_a_non_finite_activation_affects_only_its_token(tester):
    chunks = make_chunks([(3, None)])
    x = torch.randn(MAX_NUM_TOKENS, 64).to(tester.dtype)
    x[0, 5] = torch.nan
    x[2, 40] = torch.inf
    weight = matrix(tester, random_weight("int8", 8, 64, (32, False)))
    slices = [OutputSlice(0, 0, 8)]

    def linear(ops, x, weight):
        return ops.linear(ops.input(x), weight, None, slices, None)

    run, _ = tester.capture(tester.backend, linear, (x, weight), {}, MAX_NUM_TOKENS)
    out = run(chunks)
    assert out[:3].isfinite().any(dim=1).tolist() == [False, True, False]
