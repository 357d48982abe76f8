"""Tests that the Triton kernels compile for real GPUs, all during warm-up. This needs no GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness.adapters import make_adapter
from harness.models import VOCABULARY_SIZE, tiny_model

KERNELS = {
    "embed",
    "norm",
    "activate",
    "shrink",
    "sum_splits",
    "expand",
    "rotate_and_store",
    "attend",
    "merge_splits",
    "causal_conv1d",
    "recurrent_update",
    "grouped_matmul",
    "quantized_matmul",
    "quantized_gemv",
    "reduce_splits",
    "dequantize",
    "filter_and_sample",
    "topk_softmax",
    "sort_copies",
    "find_segments",
    "combine_copies",
}
OLDEST_TRITON = Path(sys.prefix, "oldest-triton")
# The limit per thread block. Code for 8.0 is like that for 8.6 and 8.9, which have the least.
SHARED_MEMORY = {80: 99 << 10, 90: 227 << 10}
WIDE_HEADS = {"head_dim": 256, "num_attention_heads": 2, "num_key_value_heads": 1}
HYBRID_MOE = {
    "layer_types": ["linear_attention", "full_attention"],
    "attention_bias": True,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}


def run_script(name, *arguments, triton="installed"):
    """Runs a script of this directory with Triton's compiler, and returns its JSON."""
    pytest.importorskip("triton", reason="Triton is not installed")
    env = {"TRITON_INTERPRET": "0", "LORABAY_KERNELS": "triton"}
    paths = sys.path
    if triton == "oldest":
        assert OLDEST_TRITON.is_dir(), "run `make install`"
        paths = [str(OLDEST_TRITON), *paths]
    env["PYTHONPATH"] = os.pathsep.join(paths)
    command = [sys.executable, Path(__file__).with_name(name), *map(str, arguments)]
    return json.loads(subprocess.check_output(command, env=os.environ | env))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("triton", "capability", "dtype", "family", "changes"),
    [
        ("oldest", 80, "float16", "gemma2", WIDE_HEADS | {"intermediate_size": 128}),
        (
            "installed",
            90,
            "bfloat16",
            "qwen3_5_moe_text",
            WIDE_HEADS | HYBRID_MOE | {"head_dim": 128},
        ),
    ],
)
def test_warmup_compiles_every_kernel(tmp_path, triton, capability, dtype, family, changes):
    model = tiny_model(tmp_path / "model", family, hidden_size=64, **changes)
    adapters = [
        make_adapter(model, tmp_path / "dora", r=3, use_dora=True),
        make_adapter(model, tmp_path / "high", r=600, vocabulary=VOCABULARY_SIZE + 40),
    ]
    report = run_script("compile_kernels.py", capability, dtype, model, *adapters, triton=triton)
    resources = report["resources"]
    assert {kind.split()[0] for kind in resources} == KERNELS
    assert max(usage["shared_memory"] for usage in resources.values()) <= SHARED_MEMORY[capability]
    assert not report["missed_by_warmup"]


@pytest.mark.slow
def test_no_kernel_spills_registers_at_the_widths_of_an_8b_model():
    resources = run_script("compile_8b_layer.py")
    assert {kind.split()[0] for kind in resources} >= {"shrink", "sum_splits", "expand"}
    assert {kind: usage for kind, usage in resources.items() if usage["spilled_bytes"]} == {}
    assert max(usage["shared_memory"] for usage in resources.values()) <= SHARED_MEMORY[90]
