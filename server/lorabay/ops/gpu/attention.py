"""Launches the kernels of paged attention.

Prefills attend in tiles of tokens. Each decode's context is split by its length, as in
flash-decoding, and the splits are merged afterwards.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from lorabay.ops import AttentionConfig, LayerCache
from lorabay.ops.gpu.batch import BLOCK_SIZE, DECODE_SPLITS, PREFILL_TILE, Batch
from lorabay.ops.gpu.kernels import attention
from lorabay.ops.gpu.kernels.dependent_launch import launch

_MIN_DOT_SIZE = 16  # the smallest side that `tl.dot` takes
_BLOCK_HEADS = 8


class _Tiling(NamedTuple):
    """Block sizes for heads of 256 bytes. Larger heads shrink them, to fit any GPU's memory."""

    block_queries: int
    block_keys: int
    num_warps: int
    num_stages: int


_PREFILL_TILING = _Tiling(block_queries=64, block_keys=64, num_warps=4, num_stages=2)
_DECODE_TILING = _Tiling(block_queries=16, block_keys=64, num_warps=4, num_stages=2)


def paged_attention(
    batch: Batch, qkv: Tensor, config: AttentionConfig, cache: LayerCache, dtype: torch.dtype
) -> Tensor:
    """Implements `Ops.attention`."""
    queries = qkv.new_empty(batch.num_tokens, config.num_heads * config.head_dim, dtype=dtype)
    _rotate_and_store(batch, qkv, queries, config, cache)
    return _attend_to_cache(batch, queries, config, cache)


def _attend_to_cache(
    batch: Batch, queries: Tensor, config: AttentionConfig, cache: LayerCache
) -> Tensor:
    """Attends with rotated queries, once the step's keys and values are in the cache."""
    out = queries.new_empty(queries.shape)
    block_dims = padded_head_dim(config.head_dim)
    group_size = config.num_heads // config.num_kv_heads

    def attend(tiles: Tensor, tile_tokens: int, tiling: _Tiling, partials: Tensor | None) -> None:
        shrink_factor = cdiv(block_dims * queries.itemsize, 256)
        block_queries = max(tiling.block_queries // shrink_factor, _MIN_DOT_SIZE)
        programs_per_tile = cdiv(tile_tokens * group_size, block_queries)
        launch(
            attention.attend,
            (len(tiles) * programs_per_tile * config.num_kv_heads,),
            queries=queries,
            cache=cache.blocks,
            out=out,
            partials=partials,
            tiles=tiles,
            block_tables=batch.block_tables,
            cache_group=cache.group,
            sinks=config.sinks,
            alibi_slopes=_on_device(config.alibi_slopes, queries.device),
            scale=config.scale,
            NUM_KV_HEADS=config.num_kv_heads,
            GROUP_SIZE=group_size,
            HEAD_DIM=config.head_dim,
            WINDOW=config.window,
            CAP=config.cap,
            IS_CAUSAL=config.is_causal,
            BLOCK_SIZE=BLOCK_SIZE,
            PROGRAMS_PER_TILE=programs_per_tile,
            BLOCK_QUERIES=block_queries,
            BLOCK_KEYS=max(tiling.block_keys // shrink_factor, _MIN_DOT_SIZE),
            BLOCK_DIMS=block_dims,
            num_warps=tiling.num_warps,
            num_stages=tiling.num_stages,
        )

    if len(batch.prefill_tiles):
        attend(batch.prefill_tiles, PREFILL_TILE, _PREFILL_TILING, None)
    if len(batch.decode_tiles):
        # The tiles of split decodes come first, and there are fewer than 2 * DECODE_SPLITS.
        width = config.head_dim + attention.SPLIT_STATS.value
        partials = out.new_empty(2 * DECODE_SPLITS, config.num_heads, width, dtype=torch.float32)
        attend(batch.decode_tiles, 1, _DECODE_TILING, partials)
        if len(batch.merges):
            launch(
                attention.merge_splits,
                (len(batch.merges), config.num_heads),
                partials=partials,
                out=out,
                merges=batch.merges,
                HEAD_DIM=config.head_dim,
                BLOCK_SPLITS=16,
                BLOCK_DIMS=block_dims,
                num_warps=2,
            )
    return out


def _rotate_and_store(
    batch: Batch, qkv: Tensor, queries: Tensor, config: AttentionConfig, cache: LayerCache
) -> None:
    total_heads = qkv.shape[1] // config.head_dim
    launch(
        attention.rotate_and_store,
        (batch.num_tokens, cdiv(total_heads, _BLOCK_HEADS)),
        qkv=qkv,
        queries=queries,
        cache=cache.blocks,
        rotary=cache.rotary,
        positions=batch.positions,
        rotary_rows=batch.rotary_rows,
        header_offsets=batch.header_offsets,
        block_tables=batch.block_tables,
        cache_group=cache.group,
        NUM_HEADS=config.num_heads,
        NUM_KV_HEADS=(total_heads - config.num_heads) // 2,
        HEAD_DIM=config.head_dim,
        ROTARY_DIM=0 if cache.rotary is None else cache.rotary.shape[1],
        BLOCK_SIZE=BLOCK_SIZE,
        BLOCK_HEADS=_BLOCK_HEADS,
        BLOCK_DIMS=padded_head_dim(config.head_dim),
    )


@functools.cache
def _on_device(values: tuple[float, ...] | None, device: torch.device) -> Tensor | None:
    return None if values is None else torch.tensor(values, device=device)


def padded_head_dim(head_dim: int) -> int:
    power_of_2: int = next_power_of_2(head_dim)
    return max(power_of_2, _MIN_DOT_SIZE)
