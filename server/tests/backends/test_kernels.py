"""Tests each kernel against the reference: in Triton, and in Rust on every instruction set here."""

from contextlib import nullcontext
from importlib.util import find_spec

import pytest
import torch
from hypothesis import strategies as st

from harness.kernels import (
    DECODES,
    MAX_NUM_TOKENS,
    SLOW_ON_TRITON,
    KernelTester,
    batches,
    kernel_test,
    make_chunks,
    short_batches,
    sizes,
)
from lorabay.ops import Norm, OutputSlice, SwigluOai, TokenChunk
from lorabay.ops.patch import Patch

ACTIVATIONS = ["silu", "gelu_tanh", "sigmoid", SwigluOai(1.702, 1.5)]


@SLOW_ON_TRITON
@kernel_test(
    batches,
    sizes,
    st.lists(sizes, min_size=1, max_size=3),
    sizes,
    st.booleans(),
    examples=[
        (DECODES, 1100, [33, 5, 140], 17, False),  # the inputs are split between programs
        ([(2, 0), (1, 1)], 40, [20], 530, True),  # more ranks than pass through a GPU's buffer
        ([(3, None)], 9, [7, 7], 1, True),
        ([(200, 0), (70, 1), (1, None)], 600, [40, 7], 20, True),  # more segments than programs
    ],
)
def test_linear(tester, batch, inputs, widths, rank, has_bias):
    chunks = make_chunks(batch)
    x = torch.randn(MAX_NUM_TOKENS, inputs).to(tester.dtype)
    weight = tester.matrix(sum(widths), inputs)
    bias = torch.randn(sum(widths)) if has_bias else None
    slices = [OutputSlice(i, sum(widths[:i]), sum(widths[: i + 1])) for i in range(len(widths))]
    patches = {
        (0, module_index): Patch(
            width, 2.0, tester.random(rank, inputs), tester.random(width, rank)
        )
        for module_index, width in enumerate(widths)
    }
    patches[1, 0] = tester.full_patch(widths[0], tester.random(3, inputs), inputs, widths[0])

    def linear(ops, x, *others):
        return ops.linear(ops.input(x), *others, slices, None)

    tester.compare(linear, (x, weight, bias), chunks, patches)


@SLOW_ON_TRITON
@kernel_test(
    short_batches,
    sizes,
    st.integers(1, 2),
    st.booleans(),
    st.booleans(),
    examples=[
        (DECODES, 150, 2, False, True),
        ([(200, 0), (70, 1)], 70, 1, True, True),
        (DECODES, 21, 1, True, False),
    ],
    rust_cases=5,
    triton_cases=2,
)
def test_linear_with_activation(tester, batch, intermediate_size, count, has_bias, gated):
    """A GPU fuses the activation into the LoRA kernel. Gate and up may be one projection."""
    chunks = make_chunks(batch)
    inputs = 20
    width = 2 * intermediate_size // count
    x = tester.random(MAX_NUM_TOKENS, inputs)
    weight = tester.matrix(2 * intermediate_size, inputs)
    slices = [
        OutputSlice(module_index, module_index * width, (module_index + 1) * width)
        for module_index in range(count)
    ]
    patches = {
        (0, 0): Patch(width, 0.5, tester.random(17, inputs), tester.random(width, 17)),
        (1, count - 1): tester.full_patch(width, tester.random(3, inputs), inputs, width),
    }
    bias = torch.randn(2 * intermediate_size) / 2 if has_bias else None

    def linear_with_activation(ops, x, weight, bias):
        return ops.linear_with_activation(ops.input(x), weight, bias, slices, "silu", gated)

    tester.compare(linear_with_activation, (2 * x, weight, bias), chunks, patches)


def test_four_fused_projections_work_on_the_cpu_and_raise_on_a_gpu(tester):
    chunks = make_chunks([(2, 0)])
    slices = [
        OutputSlice(module_index, 5 * module_index, 5 * module_index + 5)
        for module_index in range(4)
    ]
    inputs = tester.random(MAX_NUM_TOKENS, 9), tester.matrix(20, 9)
    patches = {(0, 3): Patch(5, 2.0, tester.random(2, 9), tester.random(5, 2))}

    def linear(ops, x, weight):
        return ops.linear(ops.input(x), weight, None, slices, None)

    with nullcontext() if tester.format.in_panels else pytest.raises(ValueError, match="at most 3"):
        tester.compare(linear, inputs, chunks, patches)


@kernel_test(short_batches, sizes, sizes, st.integers(0, 20))
def test_an_lm_head_with_added_tokens(tester, batch, inputs, tokens, added):
    chunks = make_chunks(batch)
    width = -(-(tokens + added) // 16) * 16
    x = torch.randn(MAX_NUM_TOKENS, inputs).to(tester.dtype)
    weight = tester.matrix(tokens, inputs)
    patch = tester.full_patch(tokens + added, tester.random(3, inputs), inputs, tokens + added)

    def logits(ops, x, weight):
        return ops.linear(ops.input(x), weight, None, [OutputSlice(1, 0, tokens)], width)

    tester.compare(logits, (x, weight), chunks, {(1, 1): patch})


@kernel_test(
    short_batches,
    sizes,
    sizes,
    st.booleans(),
    examples=[
        (DECODES, 5, 300, False),
    ],
)
def test_embed(tester, batch, vocab_size, width, by_position):
    count = 3 if by_position else vocab_size
    chunks = make_chunks(batch, vocab_size)
    weight = tester.matrix(count, width)
    patches = {
        (0, 0): tester.full_patch(width, tester.random(count, 3), width, count),
        (1, 0): Patch(width, 0.5, tester.random(count, 19), tester.random(width, 19)),
    }
    tester.compare(
        lambda ops, w: ops.embed(w, 0, by_position, 1.5, None), [weight], chunks, patches
    )


def test_embed_replaces_aliased_token_ids_once_with_and_without_lora(tester):
    chunks = [TokenChunk([40, 2, 7], 0, None, []), TokenChunk([5, 40, 3], 0, 0, [])]
    inputs = tester.matrix(9, 21), torch.tensor([[40, 2], [2, 5], [5, 0]])
    patches = {(0, 0): tester.full_patch(21, tester.random(9, 3), 21, 9)}
    tester.compare(
        lambda ops, w, pairs: ops.embed(w, 0, False, 1.0, pairs), inputs, chunks, patches
    )


@kernel_test(
    short_batches,
    st.integers(4, 150),
    st.sampled_from([("rms", False), ("layer", False), ("layer", True)]),
    st.booleans(),
    examples=[(DECODES, 9, ("layer", False), True)],
)
def test_add_and_norm(tester, batch, width, kind_and_bias, adds):
    chunks = make_chunks(batch)
    weight, bias, gain, shift = torch.randn(4, width)
    kind, has_bias = kind_and_bias
    if not has_bias:
        bias = None
        shift = None
    patches = {(0, 0): Patch(width, gain=gain), (1, 0): Patch(width, bias=shift)}
    added = tester.linear_output(MAX_NUM_TOKENS, width) if adds else None
    inputs = 3 + torch.randn(MAX_NUM_TOKENS, width), added, Norm(kind, weight, bias, 1e-5, 0)

    def forward(ops, x, added, norm, result):
        residual = ops.input(x.clone())
        added = ops.input(added) if adds else None
        out = ops.add(residual, added) if result == "sum" else ops.add_norm(residual, added, norm)
        return residual if result == "residual" else out

    for result in ("sum", "normalised", "residual"):
        tester.compare(forward, (*inputs, result), chunks, patches)


def test_an_eager_function_runs_in_order_on_every_replay(tester):
    def forward(ops, x):
        x = ops.input(x)
        out = ops.empty(5)
        ops.eager(lambda x, out: out.copy_(x.flip(1)), x, out)
        ops.scale(out, 3.0)
        ops.eager(lambda out: out.add_(1), out)
        return out

    program, [x] = tester.capture(tester.backend, forward, [torch.zeros(9, 5)], {}, 9)
    for count in (7, 2):
        x.normal_()
        torch.testing.assert_close(program(make_chunks([(count, None)])), 3 * x[:count].flip(1) + 1)


def test_positions_are_updated_on_every_replay(tester):
    program, _ = tester.capture(tester.backend, lambda ops: ops.positions(), [], {}, 9)
    for start in (0, 70):
        chunks = [TokenChunk([0] * 3, start, None, [[0, 1]]), TokenChunk([0], 5, None, [[2]])]
        assert program(chunks).flatten().tolist() == [start, start + 1, start + 2, 5]


@pytest.mark.skipif(not find_spec("lorabay._native"), reason="the extension module is not built")
@pytest.mark.parametrize("arithmetic", [lambda x: x * 0.22, torch.tanh, lambda x: x[:, :2]])
def test_capture_refuses_torch_ops_that_it_cannot_replay(arithmetic):
    from lorabay.ops.cpu import CpuBackend

    tester = KernelTester(CpuBackend(torch.float32, threads=1))
    with pytest.raises(TypeError, match="Handle"):
        tester.capture(tester.backend, lambda ops: arithmetic(ops.empty(4)), [], {}, 1)


@kernel_test(short_batches, st.integers(2, 70), st.integers(0, 9), st.integers(1, 3))
def test_norm_groups(tester, batch, width, start, groups):
    chunks = make_chunks(batch)
    (weight, gain) = torch.randn(2, width)
    end = start + groups * width
    inputs = tester.linear_output(MAX_NUM_TOKENS, end + 5), Norm("rms", weight, None, 1e-5, 2)

    def normalised(ops, x, norm):
        x = ops.input(x.clone())
        ops.norm_groups(x, start, end, norm)
        return x

    tester.compare(normalised, inputs, chunks, {(0, 2): Patch(width, gain=gain)})


@kernel_test(
    short_batches,
    sizes,
    st.sampled_from(ACTIVATIONS),
    st.booleans(),
    examples=[
        (DECODES, 1100, "silu", True),
        *(([(2, None)], 37, activation, True) for activation in ACTIVATIONS[1:]),
    ],
)
def test_activate(tester, batch, width, activation, gated):
    chunks = make_chunks(batch)
    x = tester.linear_output(MAX_NUM_TOKENS, 2 * width) * torch.tensor([1, 40]).repeat(width)
    tester.compare(lambda ops, x: ops.activate(ops.input(x), activation, gated), [x], chunks)


@kernel_test(
    short_batches,
    sizes,
    st.sampled_from(ACTIVATIONS),
    st.booleans(),
    examples=[(DECODES, 1100, "sigmoid", True), ([(3, None)], 37, "gelu_tanh", False)],
    triton_cases=2,
)
def test_gate(tester, batch, width, activation, has_model_dtype):
    chunks = make_chunks(batch)
    gates = 3 * tester.linear_output(MAX_NUM_TOKENS, width)
    x = torch.randn(MAX_NUM_TOKENS, width).to(tester.dtype if has_model_dtype else torch.float32)

    def gated(ops, x, gates):
        x = ops.input(x.clone())
        ops.gate(x, ops.input(gates), activation)
        return x

    tester.compare(gated, (x, gates), chunks)


@kernel_test(short_batches, sizes, sizes)
def test_select(tester, batch, width, count):
    chunks = make_chunks(batch)
    inputs = (tester.linear_output(MAX_NUM_TOKENS, width), torch.randint(width, [count]))
    tester.compare(lambda ops, x, columns: ops.select(ops.input(x), columns), inputs, chunks)


@kernel_test(short_batches, sizes)
def test_scale_and_cap(tester, batch, width):
    def capped(ops, x):
        x = ops.input(x.clone())
        ops.scale(x, 0.7)
        ops.cap(x, 30.0)
        return x

    chunks = make_chunks(batch)
    tester.compare(capped, [40 * torch.randn(MAX_NUM_TOKENS, width)], chunks)
