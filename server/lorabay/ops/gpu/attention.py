"""Launches the kernels of paged attention."""

from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from lorabay.ops import AttentionConfig, LayerCache
from lorabay.ops.gpu.batch import BLOCK_SIZE, PROMPT_TILE, SPLITS, Batch
from lorabay.ops.gpu.kernels import attention
from lorabay.ops.gpu.kernels.overlap import launch

_SMALLEST_DOT = 16


class _Tiling(NamedTuple):
    """For heads of 256 bytes. It shrinks as they grow, to fit the shared memory of every GPU."""

    queries: int
    keys: int
    warps: int
    stages: int


_PROMPTS, _DECODES = _Tiling(64, 64, 4, 2), _Tiling(16, 64, 4, 2)


def attend(
    batch: Batch, qkv: Tensor, heads: AttentionConfig, cache: LayerCache, dtype: torch.dtype
) -> Tensor:
    dims, block_heads = padded(heads.head_dim), 8
    shape = batch.rows, heads.num_heads * heads.head_dim
    queries, out = (qkv.new_empty(shape, dtype=dtype) for _ in range(2))
    rotated = 0 if cache.rotary is None else cache.rotary.shape[1]
    all_heads, group = qkv.shape[1] // heads.head_dim, heads.num_heads // heads.num_kv_heads
    launch(
        attention.rotate_and_store,
        (batch.rows, cdiv(all_heads, block_heads)),
        *(qkv, queries, cache.blocks, cache.rotary, batch.positions, batch.rotary_rows),
        *(batch.directories, batch.blocks, cache.group),
        *(heads.num_heads, (all_heads - heads.num_heads) // 2, heads.head_dim, rotated),
        *(BLOCK_SIZE, block_heads, dims),
    )

    def over(tiles: Tensor, tokens: int, tiling: _Tiling, partials: Tensor | None) -> None:
        growth = cdiv(dims * dtype.itemsize, 256)
        block, keys = (max(size // growth, _SMALLEST_DOT) for size in tiling[:2])
        per_tile = cdiv(tokens * group, block)
        launch(
            attention.attend,
            (len(tiles) * per_tile * heads.num_kv_heads,),
            *(queries, cache.blocks, out, partials, tiles, batch.blocks, cache.group),
            *(heads.sinks, heads.scale, heads.num_kv_heads, group, heads.head_dim),
            *(heads.window, heads.cap, heads.is_causal, BLOCK_SIZE, per_tile, block, keys, dims),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )

    if len(batch.prompts):
        over(batch.prompts, PROMPT_TILE, _PROMPTS, None)
    if len(batch.decodes):
        per_tile = heads.num_heads, heads.head_dim + attention.STATISTICS.value
        # The tiles of splits come first, and are fewer than that.
        partials = qkv.new_empty(2 * SPLITS, *per_tile, dtype=torch.float32)
        over(batch.decodes, 1, _DECODES, partials)
        if len(batch.joins):
            grid = len(batch.joins), heads.num_heads
            launch(
                attention.join_splits,
                grid,
                *(partials, out, batch.joins, heads.head_dim, 16, dims),
                num_warps=2,
            )
    return out


def padded(size: int) -> int:
    power: int = next_power_of_2(size)
    return max(power, _SMALLEST_DOT)
