"""Compiles a layer of an 8B model for Hopper, on today's kernels and on every candidate.

Prints the registers, spills and shared memory of each kernel.
"""

import json
from dataclasses import replace

import torch
from benchmarks.gpu import layers
from benchmarks.gpu.candidates import CANDIDATES, fp8, ops_factory
from benchmarks.gpu.kernels import LLAMA_8B

from harness.compilation import Compiler
from lorabay.ops.gpu import matmul
from lorabay.utils.memory import CPU

# The numbers do not matter here.
torch.randn = torch.zeros
matmul._dense_matmul = lambda x, weight, dtype: x.new_empty(len(x), len(weight))

compiler = Compiler(90, kind=lambda constants: constants)
shapes = replace(LLAMA_8B.shapes, ranks=[16], adapters_per_rank=1)
layer = layers.Layers(shapes, LLAMA_8B.format._replace(device=CPU), count=1, is_fp8=False)
for case in (layers.Case(2, 1, 1, rank=16), layers.Case(1, 257, 1, rank=16)):
    step = layer.prepare(case)
    for name in [name for name in CANDIDATES if name != "vllm"]:
        layer.forward(ops_factory(name, name), step)
fp8.quantize(torch.zeros(1, shapes.intermediate_size, dtype=torch.bfloat16))
print(json.dumps(compiler.resources))
