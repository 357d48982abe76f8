"""Makes Triton compile kernels for a GPU that is not there, and launch none.

It changes the whole process, which must not have set TRITON_INTERPRET.
"""

import re
import subprocess
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget


class Compiler:
    """Records every variant of a kernel that is launched, and compiles one of each `kind`."""

    def __init__(self, capability, kind):
        """`kind` takes a kernel's constants, and returns those that make it worth compiling."""
        self.variants = {}  # the kernel's name, by Triton's key
        self.resources = {}  # by the kernel's name and kind
        self._kind = kind
        self._compiling = None
        triton.runtime.driver.set_active(
            SimpleNamespace(
                get_current_target=lambda: GPUTarget("cuda", capability, 32),
                get_current_device=lambda: 0,
                get_current_stream=lambda device: 0,
            )
        )
        triton.knobs.runtime.jit_cache_hook = self._on_new_variant
        run = triton.JITFunction.run

        def compile_only(kernel, *arguments, grid, warmup, **options):
            self._compiling = None
            compiled = run(kernel, *arguments, grid=grid, warmup=True, **options)
            if compiled and self._compiling:
                self.resources[self._compiling] = _resources(compiled)

        triton.JITFunction.run = compile_only
        torch.Tensor.new_empty = torch.Tensor.new_zeros  # no kernel fills them

    def _on_new_variant(self, *, key, fn, compile, **_):
        """Returns True, which skips the compilation, if this kind has been compiled."""
        self.variants[fn.name, key] = fn.name
        names = fn.jit_function.arg_names
        constants = {names[index]: value for (index,), value in compile["constants"].items()}
        self._compiling = f"{fn.name} {self._kind(constants)}"
        return self._compiling in self.resources


def _resources(kernel):
    """Returns what a program takes. Triton has no arrays, so only spills take a stack."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {"registers": registers, "spilled_bytes": stack, "shared_memory": kernel.metadata.shared}
