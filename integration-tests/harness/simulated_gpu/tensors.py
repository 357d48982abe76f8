"""Makes tensors that claim to be on a CUDA device, and compute on the host."""

import threading
import warnings
from contextlib import contextmanager
from functools import partial
from weakref import WeakValueDictionary

import torch
from torch import Tensor

aten = torch.ops.aten
CUDA = torch.device("cuda", 0)
CPU = torch.device("cpu")
# Every other factory is built from these.
_FACTORIES = (
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.arange.default,
    aten.arange.start,
    aten.arange.start_step,
)
_UNINITIALISED = {aten.empty, aten.empty_strided, aten.new_empty, aten.empty_like}
_INDEXING = {aten.index, aten.index_put, aten.index_put_}
_HOST_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def lift_on_host(is_on):
    """Makes `torch.tensor` on this thread copy to the device as any other op does."""
    torch._C._set_only_lift_cpu_tensors(is_on)


class CudaTensor(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host, allocation, gpu):
        with torch.inference_mode(False):  # or no view of an older tensor could be made
            tensor = Tensor._make_wrapper_subclass(
                cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=CUDA
            )
        vars(tensor).update(host=host, allocation=allocation, gpu=gpu)
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, arguments=(), options=None):
        options = options or {}
        gpu = next(x.gpu for x in _tensors([*arguments, *options.values()]) if isinstance(x, cls))
        return gpu.dispatch(op, *arguments, **options)

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"CudaTensor({self.host})"


class Device:
    """Runs the ops and the kernels of `CudaTensor`s, or records them during a capture."""

    def __init__(self, allocator):
        self.allocator = allocator
        # The interpreter is far too slow for a warm-up. Without kernels, new tensors hold zeros.
        self.runs_kernels = False
        self.num_captures = 0
        self._allocations = WeakValueDictionary()  # by the host storage's address
        self._thread = threading.local()

    @property
    def graph(self):
        """The graph that this thread is capturing, if any."""
        return getattr(self._thread, "graph", None)

    @contextmanager
    def capturing(self, graph):
        self.num_captures += 1
        self._thread.graph = graph
        try:
            yield
        finally:
            self._thread.graph = None

    @contextmanager
    def owning_cuda_tensors(self):
        """Makes every tensor that is created on the CUDA device a `CudaTensor`."""
        torch._C._ensureCUDADeviceGuardSet()
        lift_on_host(True)
        with torch.library._scoped_library("aten", "IMPL") as library:
            with warnings.catch_warnings(action="ignore"):  # of overriding PyTorch's kernels
                for op in _FACTORIES:
                    library.impl(op, partial(self.dispatch, op), "CUDA")
            try:
                yield
            finally:
                lift_on_host(False)

    def launch(self, kernel, arguments, options):
        if any(type(x) is Tensor for x in _tensors([*arguments, *options.values()])):
            raise ValueError("a kernel got a pointer to a host tensor")
        arguments, options = _on_host(arguments, options)
        self._run_or_record(lambda: self.runs_kernels and kernel(*arguments, **options))

    def dispatch(self, op, /, *arguments, **options):
        if op.overloadpacket is aten.to:  # inference mode leaves it whole
            return op.decompose(*arguments, **options)
        tensors = _tensors([*arguments, *options.values()])
        is_for_host = options.get("device") == CPU
        self._check(op, arguments, tensors, is_for_host)
        if "device" in options:
            options = options | {"device": CPU, "pin_memory": None}
        host_arguments, host_options = _on_host(arguments, options)
        compute = partial(_ON_HOST.get(op, op), *host_arguments, **host_options)
        if op._schema.is_mutable:
            self._run_or_record(compute)
            return options.get("out", arguments[0])

        result = compute()
        if is_for_host:
            return result
        if op.overloadpacket in _UNINITIALISED:
            self._run_or_record(partial(self._poison, result.zero_()))
        elif self.graph and not op.is_view:
            self.graph.nodes.append(partial(_recompute, compute, result))
        return _map_tensors(self._wrap, result)

    def _check(self, op, arguments, tensors, is_for_host):
        host_tensors = [x for x in tensors if not isinstance(x, CudaTensor) and x.dim()]
        is_indexing = op.overloadpacket in _INDEXING
        if self.graph:
            reads_values = bool(_HOST_READS.intersection(op.tags))
            if is_indexing:
                reads_values = any(x.dtype == torch.bool for x in arguments[1] if x is not None)
            if host_tensors or is_for_host or reads_values:
                raise RuntimeError(f"{op} involves the host, which a capture does not allow")
        if is_indexing:  # whose indices may be on the host
            host_tensors = [x for x in host_tensors if all(x is not y for y in arguments[1])]
        if host_tensors and op is not aten.copy_.default:
            raise RuntimeError(f"{op} got tensors on two devices, cuda:0 and cpu")

    def _run_or_record(self, node):
        if self.graph:
            self.graph.nodes.append(node)
        else:
            node()

    def _poison(self, host):
        if self.runs_kernels and host.dtype != torch.bool:
            host.fill_(torch.nan if host.is_floating_point() else torch.iinfo(host.dtype).max)

    def _wrap(self, host):
        storage = host.untyped_storage()
        allocation = self._allocations.get(storage.data_ptr())
        if allocation is None:
            allocation = self.allocator.allocate(storage.nbytes())
            self._allocations[storage.data_ptr()] = allocation
        return CudaTensor(host, allocation, self)


# PyTorch's pytree functions would take most of the simulation's time.
def _tensors(value):
    if type(value) in (list, tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []


def _map_tensors(function, value):
    if type(value) in (list, tuple):
        return type(value)(_map_tensors(function, item) for item in value)
    return function(value) if isinstance(value, Tensor) else value


def _on_host(arguments, options):
    to_host = partial(_map_tensors, lambda x: x.host if isinstance(x, CudaTensor) else x)
    return to_host(arguments), {name: to_host(value) for name, value in options.items()}


def _recompute(compute, outputs):
    for output, value in zip(_tensors(outputs), _tensors(compute()), strict=True):
        output.copy_(value)


# The ops that PyTorch has only for CUDA.
_ON_HOST = {
    aten.mm.dtype: lambda left, right, dtype: left.to(dtype) @ right.to(dtype),
    aten.histc.default: lambda x, *bins: torch.histc(x.float(), *bins).to(x.dtype),
}
