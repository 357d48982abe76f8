"""Divides an adapter between shards as its base layers are, and puts it together again.

Where a layer's outputs are divided, so are `b` and the vectors, and each shard has all of `a`.
Where its inputs are, so is `a`: the shards' terms then add up with those of the base.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lorabay.adapters.convert.patches import ConvertedAdapter
from lorabay.layers.target_modules import TargetModule, TargetModules
from lorabay.ops.patch import Patch


def take_slice(
    whole: ConvertedAdapter, target_modules: TargetModules, rank: int
) -> ConvertedAdapter:
    patches = whole.patches.items()
    return replace(
        whole, patches={i: _slice(patch, target_modules[i], rank) for i, patch in patches}
    )


def join_slices(
    slices: Sequence[ConvertedAdapter], target_modules: TargetModules
) -> ConvertedAdapter:
    patches = {
        i: _join([fitted.patches[i] for fitted in slices], target_modules[i])
        for i in slices[0].patches
    }
    return replace(slices[0], patches=patches)


def _slice(whole: Patch, site: TargetModule, rank: int) -> Patch:
    if not site.split:
        return whole
    own, patch = site.split.indices(rank), replace(whole)
    for name, axis in _divided(site).items():
        if (tensor := getattr(whole, name)) is not None:
            setattr(patch, name, tensor.index_select(axis, own))
    if "b" in _divided(site):
        patch.outputs = len(own)
    elif rank > 0:
        patch.bias = None
    if site.split.axis == 0 and whole.row_ids is not None and whole.rows is not None:
        is_own = torch.isin(whole.row_ids, own)
        patch.row_ids = torch.searchsorted(own, whole.row_ids[is_own])
        patch.rows = whole.rows[is_own]
    return patch


def _join(slices: Sequence[Patch], site: TargetModule) -> Patch:
    if not site.split:
        return slices[0]
    indices = [site.split.indices(rank) for rank in range(len(slices))]
    order, whole = torch.cat(indices).argsort(), replace(slices[0])
    for name, axis in _divided(site).items():
        if getattr(whole, name) is not None:
            joined = torch.cat([getattr(patch, name) for patch in slices], axis)
            setattr(whole, name, joined.index_select(axis, order))
    if "b" in _divided(site):
        whole.outputs = len(order)
    if site.split.axis == 0 and whole.row_ids is not None:
        ids: list[Tensor] = [own[patch.row_ids] for own, patch in zip(indices, slices, strict=True)]
        whole.row_ids, order = torch.cat(ids).sort()
        whole.rows = torch.cat([patch.rows for patch in slices if patch.rows is not None])[order]
    return whole


def _divided(site: TargetModule) -> dict[str, int]:
    """The tensors of a patch that are divided as the site is, and along which of their axes."""
    if site.kind == "embedding":
        return {"b": 0, "gain": 0, "rows": 1}
    if site.split and site.split.axis == 0:
        return {"b": -2, "gain": 0, "bias": 0}
    return {"a": -1, "rows": 1}
