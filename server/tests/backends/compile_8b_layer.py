"""Compiles a layer of an 8B model for Hopper.

Prints the registers, spills and shared memory of each kernel.
"""

import json
from dataclasses import replace

import torch
from benchmarks.gpu import layers
from benchmarks.gpu.kernels import LLAMA_8B

from harness.compilation import Compiler
from lorabay.ops.gpu import matmul
from lorabay.ops.gpu.ops import GpuOps
from lorabay.utils.memory import CPU

# The numbers do not matter here.
torch.randn = torch.zeros
matmul._dense_matmul = lambda x, weight, dtype: x.new_empty(len(x), len(weight))

compiler = Compiler(90, kind=lambda constants: constants)
shapes = replace(LLAMA_8B.shapes, ranks=[16], adapters_per_rank=1)
layer = layers.Layers(shapes, LLAMA_8B.format._replace(device=CPU), count=1, is_fp8=False)
layer.forward(GpuOps, layer.prepare(layers.Case(2, 1, 1, rank=16)))
print(json.dumps(compiler.resources))
