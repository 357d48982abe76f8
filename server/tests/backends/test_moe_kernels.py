"""Tests the MoE kernels against the PyTorch reference."""

import pytest
import torch
from hypothesis import strategies as st

from harness.kernels import (
    DECODES,
    MAX_NUM_TOKENS,
    SLOW_ON_TRITON,
    batches,
    kernel_test,
    make_chunks,
)
from lorabay.ops import FusedExperts, SwigluOai
from lorabay.ops.matrix import pack_matrix
from lorabay.ops.patch import Patch
from lorabay.utils.memory import CPU, TensorAllocator

MODULE_INDEX = 1


def make_experts(tester, num_experts, top_k, hidden_size, intermediate_size, has_extras):
    """Returns an MoE layer. The extras are biases, scales, gpt-oss's activation, a full softmax."""

    def stack(*shape):
        matrices = tester.random(num_experts, *shape)
        return pack_matrix([matrices], tester.format._replace(device=CPU), TensorAllocator())

    plain = {
        "top_k": top_k,
        "renormalize": True,
        "activation": "silu",
        "module_index": MODULE_INDEX,
    }
    extras = {
        "renormalize": False,
        "activation": SwigluOai(1.702, 1.5),
        "scales": 0.5 + torch.rand(num_experts),
        "gate_up_bias": torch.randn(num_experts, 2 * intermediate_size),
        "down_bias": torch.randn(num_experts, hidden_size),
    }
    stacks = {
        "gate_up_proj": stack(2 * intermediate_size, hidden_size),
        "down_proj": stack(hidden_size, intermediate_size),
    }
    return FusedExperts(**plain | (extras if has_extras else {}), **stacks)


def make_patches(tester, experts, rank):
    """Slot 0 has an A and a B for each expert. In slot 1 the experts share an A, or a B."""
    num_experts = len(experts.down_proj)
    hidden_size = experts.down_proj.outputs
    intermediate_size = experts.down_proj.inputs

    def patch(outputs, inputs, rank, a=num_experts, b=num_experts):
        return Patch(outputs, 0.5, tester.random(a, rank, inputs), tester.random(b, outputs, rank))

    return {
        (0, MODULE_INDEX): patch(2 * intermediate_size, hidden_size, rank),
        (0, MODULE_INDEX + 3): patch(hidden_size, intermediate_size, rank),
        (1, MODULE_INDEX + 1): patch(intermediate_size, hidden_size, 3, a=1),
        (1, MODULE_INDEX + 2): patch(intermediate_size, hidden_size, 2),
        (1, MODULE_INDEX + 3): patch(hidden_size, intermediate_size, 3, b=1),
    }


def make_inputs(tester, experts):
    """Returns the op's inputs. A token's router logits differ, as a tie may go either way."""
    num_experts = len(experts.down_proj)
    hidden_size = experts.down_proj.outputs
    ranking = torch.rand(MAX_NUM_TOKENS, num_experts).argsort(dim=1) / 4 - 1
    logits = tester.linear_output(MAX_NUM_TOKENS, num_experts).copy_(ranking)
    return torch.randn(MAX_NUM_TOKENS, hidden_size).to(tester.dtype), logits, experts


def forward(ops, x, logits, experts):
    return ops.experts(ops.input(x), ops.input(logits), experts)


@SLOW_ON_TRITON
@kernel_test(
    batches,
    st.sampled_from([(1, 1), (2, 2), (3, 1), (7, 3), (33, 4)]),
    st.integers(1, 150),
    st.integers(1, 150),
    st.sampled_from([1, 5, 17]),
    st.booleans(),
    examples=[
        (DECODES, (3, 2), 21, 9, 17, True),
        ([(1, 1), (67, 0), (2, None), (1, 1)], (2, 2), 131, 67, 5, False),  # several tiles each
        ([(3, None)], (19, 2), 9, 5, 1, True),
        ([(2, 0)], (2, 1), 9, 5, 515, False),  # more ranks than pass through a GPU's buffer
    ],
    rust_cases=10,
    triton_cases=0,
)
def test_experts(
    tester, batch, num_experts_and_top_k, hidden_size, intermediate_size, rank, has_extras
):
    chunks = make_chunks(batch)
    experts = make_experts(
        tester, *num_experts_and_top_k, hidden_size, intermediate_size, has_extras
    )
    tester.compare(
        forward, make_inputs(tester, experts), chunks, make_patches(tester, experts, rank)
    )


@pytest.mark.parametrize("has_extras", [False, True])
def test_non_finite_router_logits_affect_only_their_token(tester, has_extras):
    chunks = make_chunks([(5, None)])
    experts = make_experts(tester, 4, 2, 9, 5, has_extras)
    inputs = make_inputs(tester, experts)
    _, logits, _ = inputs
    logits[0] = torch.nan
    logits[2, 1] = torch.nan
    logits[3, 3] = torch.inf
    outputs = []
    for backend in tester.backends:
        run, _ = tester.capture(backend, forward, inputs, {}, MAX_NUM_TOKENS)
        outputs.append(run(chunks))
    tester.assert_close(chunks, *(output[[1, 4]] for output in outputs))
    assert all(output[[0, 2, 3]].isnan().all() for output in outputs)


@SLOW_ON_TRITON
def test_experts_through_torch_grouped_mm(tester, monkeypatch):
    """Hopper uses it in bfloat16, and here so does Triton's interpreter.

    The batch is padded for a graph, some experts get no token, and adapters change the others."""
    if tester.backend.name == "triton" and tester.format.device == CPU:
        monkeypatch.setattr("lorabay.ops.gpu.matmul._supports_grouped_mm", lambda stack: True)
    monkeypatch.setattr("lorabay.ops.gpu.matmul._MAX_ROWS_PER_EXPERT", 0)
    chunks = make_chunks([(190, None), (67, 0), (3, 1)])
    experts = make_experts(tester, 9, 2, 24, 8, has_extras=False)
    inputs = make_inputs(tester, experts)
    _, logits, _ = inputs
    logits[:, [0, 4, 8]] = -9
    tester.compare(forward, inputs, chunks, make_patches(tester, experts, rank=5))
