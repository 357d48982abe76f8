"""The mixture of experts, beside the PyTorch reference."""

import pytest
import torch
from hypothesis import strategies as st

from harness.kernels import DECODES, MAX_ROWS, batches, generated, spans_of
from lorabay.ops import FusedExperts, SwigluOai
from lorabay.ops.matrix import pack_matrix
from lorabay.ops.patch import Patch
from lorabay.utils.memory import CPU, TensorAllocator

SITE = 1


def make_experts(bench, count, top_k, width, inner, has_extras):
    """Biases, scales, gpt-oss's activation and a softmax over all experts are the extras."""

    def stack(*shape):
        matrices = bench.random(count, *shape)
        return pack_matrix([matrices], bench.format._replace(device=CPU), TensorAllocator())

    plain = {"top_k": top_k, "renormalize": True, "activation": "silu", "site": SITE}
    extras = {
        "renormalize": False,
        "activation": SwigluOai(1.702, 1.5),
        "scales": 0.5 + torch.rand(count),
        "gate_up_bias": torch.randn(count, 2 * inner),
        "down_bias": torch.randn(count, width),
    }
    stacks = {"gate_up_proj": stack(2 * inner, width), "down_proj": stack(width, inner)}
    return FusedExperts(**plain | (extras if has_extras else {}), **stacks)


def make_patches(bench, experts, rank):
    """Slot 0 has factors for each expert. In slot 1 the experts share an A, or a B."""
    count, width, inner = (
        len(experts.down_proj),
        experts.down_proj.outputs,
        experts.down_proj.inputs,
    )

    def patch(outputs, inputs, rank, a=count, b=count):
        return Patch(outputs, 0.5, bench.random(a, rank, inputs), bench.random(b, outputs, rank))

    return {
        (0, SITE): patch(2 * inner, width, rank),
        (0, SITE + 3): patch(width, inner, rank),
        (1, SITE + 1): patch(inner, width, 3, a=1),
        (1, SITE + 2): patch(inner, width, 2),
        (1, SITE + 3): patch(width, inner, 3, b=1),
    }


def make_inputs(bench, experts):
    """No two logits of a row are equal, since a tie may go either way."""
    count, width = len(experts.down_proj), experts.down_proj.outputs
    ranking = torch.rand(MAX_ROWS, count).argsort(dim=1) / 4 - 1
    logits = bench.product(MAX_ROWS, count).copy_(ranking)
    return torch.randn(MAX_ROWS, width).to(bench.dtype), logits, experts


def forward(ops, x, logits, experts):
    return ops.experts(ops.input(x), ops.input(logits), experts)


@generated(
    batches,
    st.sampled_from([(1, 1), (2, 2), (3, 1), (7, 3), (33, 4)]),
    st.integers(1, 150),
    st.integers(1, 150),
    st.sampled_from([1, 5, 17]),
    st.booleans(),
    also=[
        (DECODES, (3, 2), 21, 9, 17, True),
        ([(1, 1), (67, 0), (2, None), (1, 1)], (2, 2), 131, 67, 5, False),  # several tiles each
        ([(3, None)], (19, 2), 9, 5, 1, True),
        ([(2, 0)], (2, 1), 9, 5, 515, False),  # more ranks than pass through a GPU's buffer
    ],
    on_rust=10,
    on_triton=0,
)
def test_experts(bench, batch, count_and_top_k, width, inner, rank, has_extras):
    spans = spans_of(batch)
    experts = make_experts(bench, *count_and_top_k, width, inner, has_extras)
    bench.compare(forward, make_inputs(bench, experts), spans, make_patches(bench, experts, rank))


@pytest.mark.parametrize("has_extras", [False, True])
def test_router_logits_that_are_not_numbers_spoil_only_their_row(bench, has_extras):
    spans, experts = spans_of([(5, None)]), make_experts(bench, 4, 2, 9, 5, has_extras)
    _, logits, _ = inputs = make_inputs(bench, experts)
    logits[0], logits[2, 1], logits[3, 3] = torch.nan, torch.nan, torch.inf
    outputs = [bench.program(b, forward, inputs, {}, MAX_ROWS)[0](spans) for b in bench.backends]
    bench.assert_close(spans, *(output[[1, 4]] for output in outputs))
    assert all(output[[0, 2, 3]].isnan().all() for output in outputs)


def test_sizes_that_pytorchs_grouped_product_takes(bench, monkeypatch):
    """Hopper uses it in bfloat16, and here so does Triton's interpreter."""
    if bench.backends[0].name == "triton" and bench.format.device == CPU:
        monkeypatch.setattr("lorabay.ops.gpu.products._fits_grouped_mm", lambda stack: True)
    monkeypatch.setattr("lorabay.ops.gpu.products._EXPERT_ROWS", 0)
    spans = spans_of([(260, None)])
    experts = make_experts(bench, 9, 2, 24, 8, has_extras=False)
    bench.compare(forward, make_inputs(bench, experts), spans)
