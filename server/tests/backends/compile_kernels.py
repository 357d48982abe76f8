"""Runs a model on a fake GPU: Triton compiles the kernels for it, and launches none.

    python compile_kernels.py CAPABILITY DTYPE MODEL ADAPTER...

Prints the resources of each kernel compiled, and the kernels that the warm-up missed.
"""

import json
import sys
import tempfile

import torch
from gguf import GGMLQuantizationType

from harness.compilation import Compiler
from harness.driver import Driver, Request
from harness.kernels import KernelTester
from lorabay.model_loader.quantization.base import E2M1
from lorabay.model_loader.quantization.gguf import unpack_rows
from lorabay.models.loader import open_checkpoint
from lorabay.ops import (
    AttentionConfig,
    FusedExperts,
    LayerCache,
    LinearAttentionConfig,
    SwigluOai,
    TokenChunk,
)
from lorabay.ops.gpu import GpuBackend
from lorabay.ops.gpu.graphs import GraphRunner
from lorabay.ops.gpu.matmul import matmul
from lorabay.ops.matrix import RowMajorMatrix, WeightFormat, pack_matrix
from lorabay.ops.quantized import Encoding, QuantizedWeight, stack_experts
from lorabay.shard.warmup import WarmUp
from lorabay.utils.memory import CPU, TensorAllocator

STEP_TOKENS = 300
MAX_MODEL_LEN = 200
capability, dtype, model, *adapters = sys.argv[1:]
DTYPE = getattr(torch, dtype)


def tiling(constants):
    """Keeps the constants that change a kernel's shared memory."""
    kept = {
        name: value
        for name, value in constants.items()
        if "BLOCK" in name or name == "SKIP_SLOW_PATHS" or isinstance(value, str | None)
    }
    if layout := constants.get("LAYOUT"):
        kept["encoding"] = layout[:3]
    return kept


def family_specific_ops(ops):
    """Runs the ops that only some families have, with heads as large as theirs."""

    def zero_tensor(*shape):
        return torch.zeros(shape, dtype=DTYPE)

    ops.embed(
        RowMajorMatrix(zero_tensor(2, 64)), 0, False, 1.0, torch.zeros(3, 2, dtype=torch.int64)
    )
    ops.attention(
        zero_tensor(2, 1024),
        AttentionConfig(2, 1, 512, 1.0, sinks=torch.zeros(2)),
        LayerCache(zero_tensor(1, 1)),
    )
    ops.attention(
        zero_tensor(2, 384),
        AttentionConfig(2, 2, 64, 1.0, window=65, is_causal=False),
        LayerCache(zero_tensor(1, 1)),
    )
    ops.attention(
        zero_tensor(2, 384),
        AttentionConfig(2, 2, 64, 1.0, alibi_slopes=(0.5, 0.25)),
        LayerCache(zero_tensor(1, 1)),
    )
    sizes = {"num_k_heads": 1, "num_v_heads": 2, "head_k_dim": 128, "head_v_dim": 128}
    vectors = {"decay_rates": torch.zeros(2), "dt_bias": torch.zeros(2)}
    mamba = {"convolution_bias": torch.zeros(512), "skip": torch.zeros(2)}
    for recurrence, extras in (("gated_delta", {}), ("mamba2", mamba)):
        config = LinearAttentionConfig(
            recurrence=recurrence, **sizes, **vectors, **extras, convolution=torch.zeros(4, 512)
        )
        cache = LayerCache(torch.zeros(1, config.state_elements))
        ops.linear_attention(zero_tensor(2, 512), zero_tensor(2, config.num_gates), config, cache)
    up, down = (RowMajorMatrix(zero_tensor(2, outputs, 256)) for outputs in (512, 256))
    options = {
        "top_k": 1,
        "renormalize": True,
        "activation": SwigluOai(1.702, 7.0),
        "module_index": 0,
    }
    ops.experts(
        zero_tensor(2, 256),
        zero_tensor(2, 2),
        FusedExperts(**options, gate_up_proj=up, down_proj=down),
    )

    def quantized(encoding, outputs=256, experts=0, step=1):
        codes = torch.zeros(outputs, 256, dtype=torch.uint8)
        scales = torch.ones(outputs, 4)
        g_idx = torch.arange(256) * step % 256 // 64
        zeros = codes[:, :4] if step > 1 else None
        weight = QuantizedWeight(
            encoding=encoding, codes=codes, scales=scales, g_idx=g_idx, zeros=zeros
        )
        return pack_matrix(
            [stack_experts([weight] * experts) if experts else weight],
            WeightFormat(DTYPE),
            TensorAllocator(),
        )

    ops.embed(quantized(Encoding(8)), 0, False, 1.0, None)
    act_order = quantized(Encoding(4, rounding=torch.float16), step=3)
    for weight in (act_order, quantized(Encoding(8, is_float=True))):
        for rows in (1, 2, 20, 300):
            matmul(zero_tensor(rows, 256), weight, DTYPE)
    q5_k = unpack_rows(torch.zeros(256, 2 * 176, dtype=torch.uint8), GGMLQuantizationType.Q5_K)
    packed_q5_k = pack_matrix([q5_k], WeightFormat(DTYPE), TensorAllocator())
    for rows in (1, 20):
        matmul(zero_tensor(rows, 512), packed_q5_k, DTYPE)
    matmul(zero_tensor(20, 256), quantized(Encoding(4, E2M1)), DTYPE)
    up, down = (quantized(Encoding(4, E2M1), outputs, experts=2) for outputs in (512, 256))
    experts = FusedExperts(**options, gate_up_proj=up, down_proj=down)
    return ops.experts(zero_tensor(2, 256), zero_tensor(2, 2), experts)


compiler = Compiler(int(capability), kind=tiling)
with tempfile.TemporaryDirectory() as scratch:
    sizes = {"max_batch_prefill_tokens": STEP_TOKENS, "max_total_tokens": MAX_MODEL_LEN}
    driver = Driver(open_checkpoint(model), scratch, dtype=dtype, device_memory=1 << 30, **sizes)
    # Here a graph runs nothing at its capture, where a real one runs once to compile its kernels.
    GraphRunner._capture = lambda _, run: run() or run
    WarmUp(
        runner=driver.shard.model_runner,
        backend=driver.shard.backend,
        generates=True,
        vocab_size=driver.info.tokenizer_files.vocab_size,
        max_num_batched_tokens=STEP_TOKENS,
        max_num_tokens=STEP_TOKENS,
        max_model_len=MAX_MODEL_LEN,
    ).run()
    warmed_up = set(compiler.variants)
    handles = [None, *map(driver.download, adapters)]
    for count, length in [(1, 1), (1, 2), (3, 17), (5, 70), (33, 3), (270, 1), (9, 190)]:
        for adapter_handles in (handles[:1], handles):
            driver.run(
                [
                    Request([5] * length, 2 + i % 3, adapter_handles[i % len(adapter_handles)])
                    for i in range(count)
                ]
            )
missed_by_warmup = sorted({name for key, name in compiler.variants.items() if key not in warmed_up})
tester = KernelTester(GpuBackend(DTYPE, CPU, 2))
run, _ = tester.capture(tester.backend, family_specific_ops, [], {}, 2)
run([TokenChunk([0, 0], 0, None, [[0]])])
print(json.dumps({"resources": compiler.resources, "missed_by_warmup": missed_by_warmup}))
