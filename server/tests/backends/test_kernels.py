"""Tests each kernel against the reference: in Triton, and in Rust on every instruction set here."""

from contextlib import nullcontext
from importlib.util import find_spec

import pytest
import torch
from hypothesis import strategies as st

from harness.kernels import (
    DECODES,
    MAX_ROWS,
    Bench,
    batches,
    chunks_of,
    generated,
    short_batches,
    sizes,
)
from lorabay.ops import Norm, OutputSlice, SwigluOai, TokenChunk
from lorabay.ops.patch import Patch

ACTIVATIONS = ["silu", "gelu_tanh", "sigmoid", SwigluOai(1.702, 1.5)]


@generated(
    batches,
    sizes,
    st.lists(sizes, min_size=1, max_size=3),
    sizes,
    st.booleans(),
    also=[
        (DECODES, 1100, [33, 5, 140], 17, False),  # the inputs are split between programs
        ([(2, 0), (1, 1)], 40, [20], 530, True),  # more ranks than pass through a GPU's buffer
        ([(3, None)], 9, [7, 7], 1, True),
        ([(200, 0), (70, 1), (1, None)], 600, [40, 7], 20, True),  # wide segments
    ],
)
def test_linear(bench, batch, inputs, widths, rank, has_bias):
    chunks = chunks_of(batch)
    x = torch.randn(MAX_ROWS, inputs).to(bench.dtype)
    weight = bench.matrix(sum(widths), inputs)
    bias = torch.randn(sum(widths)) if has_bias else None
    slices = [OutputSlice(i, sum(widths[:i]), sum(widths[: i + 1])) for i in range(len(widths))]
    patches = {
        (0, module_index): Patch(width, 2.0, bench.random(rank, inputs), bench.random(width, rank))
        for module_index, width in enumerate(widths)
    }
    patches[1, 0] = bench.full_patch(widths[0], bench.random(3, inputs), inputs, widths[0])

    def linear(ops, x, *others):
        return ops.linear(ops.input(x), *others, slices, None)

    bench.compare(linear, (x, weight, bias), chunks, patches)


@generated(
    short_batches,
    sizes,
    st.integers(1, 2),
    st.booleans(),
    st.booleans(),
    also=[
        (DECODES, 150, 2, False, True),
        ([(200, 0), (70, 1)], 70, 1, True, True),
        (DECODES, 21, 1, True, False),
    ],
    on_rust=5,
    on_triton=2,
)
def test_gated_linear(bench, batch, half, count, has_bias, gated):
    """A GPU fuses the activation into the LoRA kernel. Gate and up may be one projection."""
    chunks = chunks_of(batch)
    inputs = 20
    width = 2 * half // count
    x = bench.random(MAX_ROWS, inputs)
    weight = bench.matrix(2 * half, inputs)
    slices = [
        OutputSlice(module_index, module_index * width, (module_index + 1) * width)
        for module_index in range(count)
    ]
    patches = {
        (0, 0): Patch(width, 0.5, bench.random(17, inputs), bench.random(width, 17)),
        (1, count - 1): bench.full_patch(width, bench.random(3, inputs), inputs, width),
    }
    bias = torch.randn(2 * half) / 2 if has_bias else None

    def gated_linear(ops, x, weight, bias):
        return ops.gated_linear(ops.input(x), weight, bias, slices, "silu", gated)

    bench.compare(gated_linear, (2 * x, weight, bias), chunks, patches)


def test_four_fused_projections_are_right_or_refused(bench):
    chunks = chunks_of([(2, 0)])
    slices = [
        OutputSlice(module_index, 5 * module_index, 5 * module_index + 5)
        for module_index in range(4)
    ]
    inputs = bench.random(MAX_ROWS, 9), bench.matrix(20, 9)
    patches = {(0, 3): Patch(5, 2.0, bench.random(2, 9), bench.random(5, 2))}

    def linear(ops, x, weight):
        return ops.linear(ops.input(x), weight, None, slices, None)

    with nullcontext() if bench.format.in_panels else pytest.raises(ValueError, match="at most 3"):
        bench.compare(linear, inputs, chunks, patches)


@generated(short_batches, sizes, sizes, st.integers(0, 20))
def test_an_lm_head_with_added_tokens(bench, batch, inputs, tokens, added):
    chunks = chunks_of(batch)
    width = -(-(tokens + added) // 16) * 16
    x = torch.randn(MAX_ROWS, inputs).to(bench.dtype)
    weight = bench.matrix(tokens, inputs)
    patch = bench.full_patch(tokens + added, bench.random(3, inputs), inputs, tokens + added)

    def logits(ops, x, weight):
        return ops.linear(ops.input(x), weight, None, [OutputSlice(1, 0, tokens)], width)

    bench.compare(logits, (x, weight), chunks, {(1, 1): patch})


@generated(
    short_batches,
    sizes,
    sizes,
    st.booleans(),
    also=[
        (DECODES, 5, 300, False),
    ],
)
def test_embed(bench, batch, vocab_size, width, by_position):
    count = 3 if by_position else vocab_size
    chunks = chunks_of(batch, vocab_size)
    weight = bench.matrix(count, width)
    patches = {
        (0, 0): bench.full_patch(width, bench.random(count, 3), width, count),
        (1, 0): Patch(width, 0.5, bench.random(count, 19), bench.random(width, 19)),
    }
    bench.compare(lambda ops, w: ops.embed(w, 0, by_position, 1.5, None), [weight], chunks, patches)


def test_an_alias_is_looked_up_once_and_also_in_an_adapter(bench):
    chunks = [TokenChunk([40, 2, 7], 0, None, []), TokenChunk([5, 40, 3], 0, 0, [])]
    inputs = bench.matrix(9, 21), torch.tensor([[40, 2], [2, 5], [5, 0]])
    patches = {(0, 0): bench.full_patch(21, bench.random(9, 3), 21, 9)}
    bench.compare(lambda ops, w, pairs: ops.embed(w, 0, False, 1.0, pairs), inputs, chunks, patches)


@generated(
    short_batches,
    st.integers(4, 150),
    st.sampled_from([("rms", False), ("layer", False), ("layer", True)]),
    st.booleans(),
    also=[(DECODES, 9, ("layer", False), True)],
)
def test_add_and_norm(bench, batch, width, kind_and_bias, adds):
    chunks = chunks_of(batch)
    (weight, bias, gain, shift) = torch.randn(4, width)
    kind, has_bias = kind_and_bias
    bias, shift = (bias, shift) if has_bias else (None, None)
    patches = {(0, 0): Patch(width, gain=gain), (1, 0): Patch(width, bias=shift)}
    added = bench.linear_output(MAX_ROWS, width) if adds else None
    inputs = 3 + torch.randn(MAX_ROWS, width), added, Norm(kind, weight, bias, 1e-5, 0)

    def forward(ops, x, added, norm, result):
        residual = ops.input(x.clone())
        added = ops.input(added) if adds else None
        out = ops.add(residual, added) if result == "sum" else ops.add_norm(residual, added, norm)
        return residual if result == "residual" else out

    for result in ("sum", "normalised", "residual"):
        bench.compare(forward, (*inputs, result), chunks, patches)


def test_an_eager_function_runs_in_every_step_between_its_neighbours(bench):
    def forward(ops, x):
        ops.eager(lambda x, out: out.copy_(x.flip(1)), ops.input(x), out := ops.empty(5))
        ops.scale(out, 3.0)
        ops.eager(lambda out: out.add_(1), out)
        return out

    program, [x] = bench.capture(bench.backends[0], forward, [torch.zeros(9, 5)], {}, 9)
    for count in (7, 2):
        x.normal_()
        torch.testing.assert_close(program(chunks_of([(count, None)])), 3 * x[:count].flip(1) + 1)


def test_positions_are_those_of_each_step(bench):
    program, _ = bench.capture(bench.backends[0], lambda ops: ops.positions(), [], {}, 9)
    for start in (0, 70):
        chunks = [TokenChunk([0] * 3, start, None, [[0, 1]]), TokenChunk([0], 5, None, [[2]])]
        assert program(chunks).flatten().tolist() == [start, start + 1, start + 2, 5]


@pytest.mark.skipif(not find_spec("lorabay._native"), reason="the extension module is not built")
@pytest.mark.parametrize("arithmetic", [lambda x: x * 0.22, torch.tanh, lambda x: x[:, :2]])
def test_the_recorder_refuses_arithmetic_that_it_would_not_replay(arithmetic):
    from lorabay.ops.cpu import CpuBackend

    bench = Bench(CpuBackend(torch.float32, threads=1))
    with pytest.raises(TypeError, match="Handle"):
        bench.capture(bench.backends[0], lambda ops: arithmetic(ops.empty(4)), [], {}, 1)


@generated(short_batches, st.integers(2, 70), st.integers(0, 9), st.integers(1, 3))
def test_norm_groups(bench, batch, width, start, groups):
    chunks = chunks_of(batch)
    (weight, gain) = torch.randn(2, width)
    end = start + groups * width
    inputs = bench.linear_output(MAX_ROWS, end + 5), Norm("rms", weight, None, 1e-5, 2)

    def normalised(ops, x, norm):
        ops.norm_groups(x := ops.input(x.clone()), start, end, norm)
        return x

    bench.compare(normalised, inputs, chunks, {(0, 2): Patch(width, gain=gain)})


@generated(
    short_batches,
    sizes,
    st.sampled_from(ACTIVATIONS),
    st.booleans(),
    also=[
        (DECODES, 1100, "silu", True),
        *(([(2, None)], 37, activation, True) for activation in ACTIVATIONS[1:]),
    ],
)
def test_activate(bench, batch, width, activation, gated):
    chunks = chunks_of(batch)
    x = bench.linear_output(MAX_ROWS, 2 * width) * torch.tensor([1, 40]).repeat(width)
    bench.compare(lambda ops, x: ops.activate(ops.input(x), activation, gated), [x], chunks)


@generated(
    short_batches,
    sizes,
    st.sampled_from(ACTIVATIONS),
    st.booleans(),
    also=[(DECODES, 1100, "sigmoid", True), ([(3, None)], 37, "gelu_tanh", False)],
    on_triton=2,
)
def test_gate(bench, batch, width, activation, has_model_dtype):
    chunks = chunks_of(batch)
    gates = 3 * bench.linear_output(MAX_ROWS, width)
    x = torch.randn(MAX_ROWS, width).to(bench.dtype if has_model_dtype else torch.float32)

    def gated(ops, x, gates):
        ops.gate(x := ops.input(x.clone()), ops.input(gates), activation)
        return x

    bench.compare(gated, (x, gates), chunks)


@generated(short_batches, sizes, sizes)
def test_select(bench, batch, width, count):
    chunks = chunks_of(batch)
    inputs = (bench.linear_output(MAX_ROWS, width), torch.randint(width, [count]))
    bench.compare(lambda ops, x, columns: ops.select(ops.input(x), columns), inputs, chunks)


@generated(short_batches, sizes)
def test_scale_and_cap(bench, batch, width):
    def capped(ops, x):
        ops.scale(x := ops.input(x.clone()), 0.7)
        ops.cap(x, 30.0)
        return x

    chunks = chunks_of(batch)
    bench.compare(capped, [40 * torch.randn(MAX_ROWS, width)], chunks)
