"""Makes the layers of transformers' module apply adapters, whose weights stay in the pool.

A layer's `forward` is replaced for the length of one pass, so the base weights are never written.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.func import functional_call
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from lorabay.layers.context import ExecutionContext
from lorabay.layers.target_modules import TargetModule
from lorabay.models.transformers.experts import PatchReader, ReplacedLinear, Rows, is_router
from lorabay.models.transformers.lockstep import Segment
from lorabay.ops.patch import Patch


def weight_matrix(layer: Any) -> Tensor:
    """Returns the layer's weight in the shape of its `TargetModule`."""
    weight: Tensor = layer.weight
    return weight.T if isinstance(layer, Conv1D) else weight


def embedding_scale(layer: Any) -> Any:
    """Returns the factor of an embedding's output, by the name under which PEFT finds it."""
    return getattr(layer, "embed_scale", 1.0)


def layer_of(module: Any, target: TargetModule) -> Any:
    """Returns the submodule for a target. All projections of the experts are in one."""
    name = target.name.rpartition(".")[0] if target.num_experts else target.name
    return module.get_submodule(name)


def patched_forward(layer: Any, target: TargetModule, patch: Patch) -> Callable[..., Any]:
    """Returns a `forward` for the layer that applies the patch to all rows."""
    return partial(_FORWARDS[target.kind], layer, patch)


@contextmanager
def replace_forwards(forwards: dict[Any, Callable[..., Any]]) -> Iterator[None]:
    """Replaces the `forward` of each of these layers, until the context is left."""
    for layer, forward in forwards.items():
        vars(layer)["forward"] = forward
    try:
        yield
    finally:
        for layer in forwards:
            del vars(layer)["forward"]


class _LayerPatch(NamedTuple):
    target: TargetModule
    rows: Rows  # of the layer's input
    table_entry: list[int]


class LayerPatcher:
    """Applies adapters to the layers among `targets`, for which the ops cannot do that.

    Only experts and routers can give each row of their input another adapter.
    """

    def __init__(
        self, module: Any, targets: Sequence[TargetModule], context: ExecutionContext
    ) -> None:
        self._layers = [(target, layer_of(module, target)) for target in targets]
        self._indices = torch.tensor([target.index for target in targets], dtype=torch.int64)
        self._context = context

    def forwards(self, segments: Sequence[Segment]) -> dict[Any, Callable[..., Any]]:
        """Returns a `forward` for each layer that the segments' adapters change."""
        forwards: dict[Any, Callable[..., Any]] = {}
        for layer, layer_patches in self._find_patches(segments).items():
            patches = list(self._read_patches(layer_patches))
            if is_router(layer):
                forwards[layer] = partial(_router_forward, layer, patches)
            else:
                [(_, patch)] = patches
                forwards[layer] = patched_forward(layer, layer_patches[0].target, patch)
        return forwards

    def expert_patches(self, layer: Any, segments: Sequence[Segment]) -> PatchReader:
        """Returns the patches that `run_experts` needs for an input with these segments."""
        return partial(self._read_patches, self._find_patches(segments)[layer])

    def _find_patches(self, segments: Sequence[Segment]) -> dict[Any, list[_LayerPatch]]:
        rows_by_slot: dict[int, list[int]] = defaultdict(list)
        end = 0
        for slot, num_rows in segments:
            end += num_rows
            if slot is not None:
                rows_by_slot[slot] += range(end - num_rows, end)
        table = self._context.adapter_table
        is_mixed = len({segment.slot for segment in segments}) > 1
        # The first field of a table entry is nonzero if the adapter changes that module.
        is_changed = table[list(rows_by_slot), :, 0].cpu()[:, self._indices]
        patches: dict[Any, list[_LayerPatch]] = defaultdict(list)
        for (slot, slot_rows), flags in zip(rows_by_slot.items(), is_changed, strict=True):
            changed = flags.nonzero().flatten().tolist()
            if not changed:
                continue
            entries = table[slot].cpu()
            rows: Rows = torch.tensor(slot_rows, device=table.device) if is_mixed else slice(None)
            for index in changed:
                target, layer = self._layers[index]
                patches[layer].append(_LayerPatch(target, rows, entries[target.index].tolist()))
        return patches

    def _read_patches(
        self, layer_patches: list[_LayerPatch], projection: str = ""
    ) -> Iterator[tuple[Rows, Patch]]:
        """Yields the patches lazily, since reading one from a CPU's pool copies it."""
        memory = self._context.pool_memory
        format = self._context.backend.format
        for target, rows, entry in layer_patches:
            if not projection or target.name.endswith(f".{projection}"):
                inputs = target.patch_inputs
                yield rows, Patch.read(entry, memory, format, inputs, target.num_experts)


def _router_forward(
    layer: Any, patches: list[tuple[Rows, Patch]], *args: Any, **kwargs: Any
) -> Any:
    def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        flat = x.reshape(-1, x.shape[-1])
        y = functional.linear(flat, weight, bias)
        for rows, patch in patches:
            y[rows] = patch.linear(flat[rows], weight, bias)
        return y.view(*x.shape[:-1], -1)

    with ReplacedLinear(linear):
        return type(layer).forward(layer, *args, **kwargs)


def _linear_forward(layer: Any, patch: Patch, x: Tensor) -> Tensor:
    return patch.linear(x, weight_matrix(layer), layer.bias)


def _embedding_forward(layer: Any, patch: Patch, ids: Tensor) -> Tensor:
    # The rows of added tokens, which the clamp gets wrong, are replaced below.
    y: Tensor = layer.weight[ids.clamp(max=len(layer.weight) - 1)].float()
    if patch.row_ids is not None and patch.rows is not None:
        indices = torch.searchsorted(patch.row_ids, ids.int()).clamp(max=len(patch.rows) - 1)
        y = torch.where((patch.row_ids[indices] == ids)[..., None], patch.rows[indices], y)
    if patch.a is not None and patch.b is not None:
        y += patch.scale * patch.a[ids].float() @ patch.b.float().T
    if patch.gain is not None:
        y *= patch.gain
    y = y.to(layer.weight.dtype)
    return y.mul_(embedding_scale(layer))


def _norm_forward(layer: Any, patch: Patch, *args: Any, **kwargs: Any) -> Any:
    """Runs the norm's original `forward` with the adapter's weight and bias."""
    parameters = {}
    for name, value in (("weight", patch.gain), ("bias", patch.bias)):
        if value is not None:
            parameters[name] = value.to(layer.weight.dtype)
    forward = vars(layer).pop("forward")
    try:
        return functional_call(layer, parameters, args, kwargs)
    finally:
        vars(layer)["forward"] = forward


_FORWARDS: dict[str, Callable[..., Any]] = {
    "linear": _linear_forward,
    "embedding": _embedding_forward,
    "norm": _norm_forward,
}
