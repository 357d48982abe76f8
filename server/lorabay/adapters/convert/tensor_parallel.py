"""Splits an adapter among shards as its base layers are split, and joins the slices again.

Layer                        Each shard has                 Of the adapter
q, k, v, gate and up         some outputs                   all of A, and its part of B
attention output, down and   some inputs; the results are   its part of A, and all of B, so the base
the LM head                  summed                         layer's all-reduce serves both
embedding                    some of the hidden size, so    its part of B
                             that an adapter may add tokens

Gains and biases are split with the outputs. Where results are summed, only rank 0 adds the bias.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from lorabay.adapters.convert.patches import ConvertedAdapter
from lorabay.layers.target_modules import TargetModule, TargetModules
from lorabay.ops.patch import Patch


def take_slice(
    whole: ConvertedAdapter, target_modules: TargetModules, rank: int
) -> ConvertedAdapter:
    """Returns the part of an adapter that the shard with this rank applies."""
    patches = {
        index: _slice(patch, target_modules[index], rank) for index, patch in whole.patches.items()
    }
    return replace(whole, patches=patches)


def join_slices(
    slices: Sequence[ConvertedAdapter], target_modules: TargetModules
) -> ConvertedAdapter:
    """Joins the slices of all shards, in the order of their ranks."""
    patches = {}
    for index in slices[0].patches:
        parts = [adapter.patches[index] for adapter in slices]
        patches[index] = _join(parts, target_modules[index])
    return replace(slices[0], patches=patches)


def _slice(whole: Patch, target: TargetModule, rank: int) -> Patch:
    if not target.split:
        return whole
    local_indices = target.split.indices(rank)
    patch = replace(whole)
    for name, axis in _split_axes(target).items():
        if (tensor := getattr(whole, name)) is not None:
            setattr(patch, name, tensor.index_select(axis, local_indices))
    if "b" in _split_axes(target):
        patch.outputs = len(local_indices)
    elif rank > 0:
        patch.bias = None
    if target.split.axis == 0 and whole.row_ids is not None and whole.rows is not None:
        is_local = torch.isin(whole.row_ids, local_indices)
        patch.row_ids = torch.searchsorted(local_indices, whole.row_ids[is_local])
        patch.rows = whole.rows[is_local]
    return patch


def _join(slices: Sequence[Patch], target: TargetModule) -> Patch:
    if not target.split:
        return slices[0]
    indices = [target.split.indices(rank) for rank in range(len(slices))]
    _, order = _sorted_unique(torch.cat(indices))
    whole = replace(slices[0])
    for name, axis in _split_axes(target).items():
        if getattr(whole, name) is not None:
            joined = torch.cat([getattr(patch, name) for patch in slices], axis)
            setattr(whole, name, joined.index_select(axis, order))
    if "b" in _split_axes(target):
        whole.outputs = len(order)
    if target.split.axis == 0 and whole.row_ids is not None:
        row_ids: list[Tensor] = [
            local_indices[patch.row_ids]
            for local_indices, patch in zip(indices, slices, strict=True)
        ]
        whole.row_ids, order = _sorted_unique(torch.cat(row_ids))
        whole.rows = torch.cat([patch.rows for patch in slices if patch.rows is not None])[order]
    return whole


def _sorted_unique(indices: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the sorted indices, and where each first occurs. Replicated sections repeat some."""
    values, first = np.unique(indices.numpy(), return_index=True)
    return torch.from_numpy(values), torch.from_numpy(first)


def _split_axes(target: TargetModule) -> dict[str, int]:
    """Returns the fields of a patch that are split as the target is, each with its axis."""
    if target.kind == "embedding":
        return {"b": 0, "gain": 0, "rows": 1}
    if target.split and target.split.axis == 0:
        return {"b": -2, "gain": 0, "bias": 0}
    return {"a": -1, "rows": 1}
