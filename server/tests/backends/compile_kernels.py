"""Steps a model on a GPU that is not there: Triton compiles for it, and nothing is launched.

    python compile_kernels.py CAPABILITY DTYPE MODEL ADAPTER...

Prints the shared memory of each kernel compiled, and the kernels that a request would compile.
"""

import json
import sys
import tempfile
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

from harness.driver import Driver, Request
from lorabay.models.checkpoint import Checkpoint
from lorabay.ops.gpu.step import Step
from lorabay.shard.warmup import warm_up

STEP_TOKENS, LONGEST = 300, 200
capability, dtype, model, *adapters = sys.argv[1:]
variants, shared_memory = {}, {}


def note_variant(*, key, fn, compile, **_):
    """Compiles one kernel of each tiling. The others differ from it in counts alone."""
    variants[fn.name, key] = fn.name
    constants = {fn.jit_function.arg_names[i]: v for (i,), v in compile["constants"].items()}
    tiling = {name: value for name, value in constants.items() if "BLOCK" in name or value is None}
    note_variant.last = kind = f"{fn.name} {tiling}"
    return kind in shared_memory


def compile_only(kernel, *arguments, grid, warmup, run=triton.JITFunction.run, **options):
    note_variant.last = None
    if (
        compiled := run(kernel, *arguments, grid=grid, warmup=True, **options)
    ) and note_variant.last:
        assert compiled.asm["cubin"]
        shared_memory[note_variant.last] = compiled.metadata.shared


triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", int(capability), 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
)
triton.knobs.runtime.jit_cache_hook = note_variant
triton.JITFunction.run = compile_only
Step._new = lambda *arguments, new=Step._new: new(*arguments).zero_()  # as no kernel fills them

with tempfile.TemporaryDirectory() as scratch:
    sizes = {"max_batch_prefill_tokens": STEP_TOKENS, "max_total_tokens": LONGEST}
    driver = Driver(Checkpoint(model), scratch, dtype=dtype, device_memory=1 << 30, **sizes)
    warm_up(driver.shard.engine, driver.info.vocabulary.size, STEP_TOKENS, LONGEST)
    warm = set(variants)
    handles = [None, *map(driver.download, adapters)]
    for count, length in [(1, 1), (1, 2), (3, 17), (5, 70), (33, 3), (270, 1), (9, 190)]:
        for some in (handles[:1], handles):
            driver.run(
                [Request([5] * length, 2 + i % 3, some[i % len(some)]) for i in range(count)]
            )
late = sorted({name for key, name in variants.items() if key not in warm})
print(json.dumps({"shared_memory": shared_memory, "late": late}))
