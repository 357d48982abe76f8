"""Simulates a GPU in this process, so that the code which only runs on CUDA can be tested.

| Module | Stands in for | And finds |
|---|---|---|
| `tensors` | CUDA tensors | Ops and kernels that mix devices |
| `graphs` | CUDA graphs | Host reads in a capture, stale Python values, unwritten memory |
| `allocator` | The caching allocator | Memory that no budget counts |

Kernels run in Triton's interpreter. Nothing here shows speed, bfloat16's rounding or races.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.runtime.interpreter import InterpretedFunction

from harness.simulated_gpu.allocator import CachingAllocator
from harness.simulated_gpu.graphs import Graph
from harness.simulated_gpu.tensors import Device, lift_on_host


class _Event:
    """All work is done when it is launched, and seems to have taken a millisecond."""

    def __init__(self, enable_timing=False):
        pass

    def record(self):
        pass

    def synchronize(self):
        pass

    def elapsed_time(self, end):
        return 1.0


@contextmanager
def simulated_gpu(total_bytes):
    """Makes PyTorch see one Hopper GPU, and yields its `Device`."""
    allocator = CachingAllocator(total_bytes)
    device = Device(allocator)

    @contextmanager
    def capture(graph, pool=None, stream=None, capture_error_mode=None):
        allocator.empty_cache()
        with allocator.allocating_from(pool or allocator.new_graph_pool()), device.capturing(graph):
            yield

    cuda = {
        "init": lambda: None,
        "_lazy_init": lambda: None,
        "device_count": lambda: 1,
        "set_device": lambda _: lift_on_host(True),
        "get_device_capability": lambda _=None: (9, 0),
        "get_device_properties": lambda _: SimpleNamespace(
            multi_processor_count=2, memory_clock_rate=1, memory_bus_width=8
        ),
        "Stream": allocator.new_stream,
        "set_stream": allocator.set_stream,
        "stream": nullcontext,
        "current_stream": allocator.new_stream,
        "Event": _Event,
        "synchronize": lambda: None,
        "CUDAGraph": Graph,
        "graph": capture,
        "graph_pool_handle": allocator.new_graph_pool,
        "is_current_stream_capturing": lambda: device.graph is not None,
        "empty_cache": allocator.empty_cache,
        "mem_get_info": lambda _=None: (total_bytes - allocator.reserved, total_bytes),
        "memory_reserved": lambda _: allocator.reserved,
        "max_memory_reserved": lambda _: allocator.max_reserved,
        "reset_peak_memory_stats": lambda _: allocator.reset_peak(),
        "set_per_process_memory_fraction": lambda fraction, _: allocator.set_fraction(fraction),
    }
    driver = SimpleNamespace(get_current_device=lambda: 0, get_current_target=lambda: None)
    run_kernel = InterpretedFunction.run
    empty = torch.empty

    def launch(kernel, *arguments, **options):
        device.launch(partial(run_kernel, kernel), arguments, options)

    def unpinned_empty(*shape, pin_memory=False, **options):
        return empty(*shape, **options)

    with ExitStack() as patches:
        patches.enter_context(patch.multiple(torch.cuda, **cuda))
        patches.enter_context(patch.object(triton.runtime.driver, "_active", driver))
        patches.enter_context(patch.object(InterpretedFunction, "run", launch))
        patches.enter_context(patch.object(torch.Tensor, "pin_memory", lambda x: x.clone()))
        patches.enter_context(patch.object(torch, "empty", unpinned_empty))
        # `Module.to` would otherwise put a CUDA tensor's metadata into a plain parameter.
        swaps = patch.object(torch.__future__, "_swap_module_params_on_conversion", True)
        patches.enter_context(swaps)
        patches.enter_context(device.owning_cuda_tensors())
        yield device
