"""Divides the device's memory between weights, adapters and the KV cache."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from loguru import logger

from lorabay.layers.target_modules import TargetModules
from lorabay.models.base import Model
from lorabay.ops import Backend
from lorabay.ops.matrix import WeightFormat
from lorabay.ops.patch import lora_bytes
from lorabay.proto.shard_pb2 import CacheGroup
from lorabay.shard.cache_sizes import CacheSizes
from lorabay.shard.settings import ShardSettings
from lorabay.utils.errors import StartupError
from lorabay.utils.memory import CPU

_TYPICAL_RANK = 16
_TOKEN_BYTES = 64  # what the router and the shard keep of a token outside the cache, roughly
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class Capacity:
    total: int  # of which the pool is a fraction
    free: int  # at the start, when others may have taken some of a GPU

    @property
    def usable(self) -> int:
        return min(self.total, self.free)


@dataclass(frozen=True)
class MemoryPlan:
    pool_bytes: int
    pool_reserved_bytes: int  # the address space of the pool, which on a CPU has room for holes
    host_bytes: int
    block_size: int
    cache_groups: list[CacheGroup]
    max_total_tokens: int


def with_gpu_limit(settings: ShardSettings, device: torch.device) -> ShardSettings:
    """Turns `--gpu-memory-utilization` into the `--device-memory` that it stands for."""
    share = settings.gpu_memory_utilization
    if device == CPU or share is None or share == 1:
        return settings
    _, whole = torch.cuda.mem_get_info(device)
    limit = max(int(share * whole), 1)
    return replace(settings, device_memory=min(limit, settings.device_memory or limit))


def capacity(settings: ShardSettings, device: torch.device, weight_bytes: int) -> Capacity:
    """Before the weights load."""
    free, whole = [_host_memory(settings)] * 2 if device == CPU else torch.cuda.mem_get_info(device)
    total = settings.device_memory or whole
    if total > whole:
        raise StartupError(f"--device-memory is more than the {_mib(whole)} that a shard can have")
    if weight_bytes >= min(total, free):
        raise StartupError(
            f"too little memory: the model's weights take {_mib(weight_bytes)}, and the device has "
            f"{_mib(min(total, free))} (--device-memory)"
        )
    return Capacity(total, free)


def plan_memory(
    settings: ShardSettings,
    model: Model,
    backend: Backend,
    capacity: Capacity,
    model_bytes: int,
    tokens_in_flight: int,
) -> MemoryPlan:
    """`model_bytes` are the weights and the activations."""
    is_cpu, free = backend.format.device == CPU, capacity.usable - model_bytes
    pool = int(settings.adapter_memory_fraction * capacity.total)
    if settings.adapter_memory_fraction == 0:
        typical = settings.max_active_adapters * _typical_adapter(
            model.target_modules, backend.format
        )
        pool = max(min(typical, free // 2), 0)

    wanted = settings.max_total_tokens or 0
    if wanted > model.context_length:
        limit = model.context_length
        raise StartupError(f"--max-total-tokens is {wanted}, but the model's context is {limit}")

    sizes = CacheSizes(model, backend, wanted or model.context_length, tokens_in_flight)
    block_size, stated = sizes.block_size, settings.max_batch_total_tokens

    def usual(room: int) -> int:
        return min(capacity.total // 4, room) if is_cpu else room

    def cached_tokens(room: int) -> int:
        fewest = min(wanted, sizes.max_blocks_per_request * block_size)
        return stated or max(sizes.most_blocks(usual(room)) * block_size, fewest, 1)

    # Tables have room for the longest request. Unless all layers slide, the cache must hold it.
    bytes_per_position, room = backend.bytes_per_position + model.bytes_per_position, free - pool
    tokens = cached_tokens(room)
    at_most = min(
        tokens, max(sizes.most_blocks(room, block_size * bytes_per_position) * block_size, 2)
    )
    if sizes.holds_any_length(sizes.blocks(tokens)):
        at_most = max(at_most, room // 8 // (bytes_per_position + _TOKEN_BYTES))
    at_most = wanted or at_most
    table_bytes = min(at_most, model.context_length) * bytes_per_position
    model_bytes, room = model_bytes + table_bytes, room - table_bytes
    blocks = sizes.blocks(tokens := cached_tokens(room))
    held = at_most if sizes.holds_any_length(blocks) else min(tokens, at_most)
    if held < wanted:
        raise StartupError(f"--max-batch-total-tokens is below --max-total-tokens ({wanted})")
    allowed = usual(room)
    if stated or blocks > sizes.most_blocks(
        allowed
    ):  # a flag sets it, and states get as much again
        allowed = max(allowed, min(2 * blocks * sizes.attention_bytes, room))
    groups, cache_bytes = sizes.divide(blocks, allowed)
    if cache_bytes > room:
        raise StartupError(
            f"too little memory: of {_mib(capacity.usable)} (--device-memory), the model takes "
            f"{_mib(model_bytes)} and adapters {_mib(pool)} (--adapter-memory-fraction), which "
            f"leaves no room for a KV cache of {blocks * block_size} tokens"
        )

    arena, usual_host = pool, _host_memory(settings) // 4
    if is_cpu:
        # Holes take no memory, and with an eighth to spare a full pool seldom needs compacting.
        arena = min(pool + pool // 8, _host_memory(settings))
        taken = model_bytes + pool + cache_bytes
        usual_host = min(capacity.total // 10, _host_memory(settings) - taken)
    host = usual_host if settings.adapter_host_memory is None else settings.adapter_host_memory
    is_measured = not is_cpu and not stated
    longest = wanted or _longest_request(model.context_length, held, is_measured)
    if not wanted and not settings.rank:
        _log_longest_request(longest, model.context_length)
    return MemoryPlan(pool, arena, host, block_size, groups, longest)


def _longest_request(context: int, cached_tokens: int, is_measured: bool) -> int:
    """A GPU's free memory varies a little from start to start, and a restart must keep the limit.

    So of a cache that was sized by it, a request leaves a sixteenth."""
    return min(context, cached_tokens - (cached_tokens // 16 if is_measured else 0))


def _log_longest_request(longest: int, context: int) -> None:
    if longest == context:
        logger.info("A request may have {} tokens, the model's whole context", longest)
    else:
        logger.info(
            "A request may have {} tokens, which is what the KV cache holds; the model's context "
            "is {} (--device-memory, --max-batch-total-tokens)",
            longest,
            context,
        )


def _host_memory(settings: ShardSettings) -> int:
    """One shard's share of the machine's."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):  # absent, or "max"
            limits.append(int(Path(path).read_text()))
    return min(limits) // settings.num_shard


def _typical_adapter(target_modules: TargetModules, format: WeightFormat) -> int:
    linears = [
        site
        for site in target_modules
        if site.kind == "linear" and site is not target_modules.lm_head
    ]
    linears = [site for site in linears if not target_modules.is_in_vision_tower(site.name)]
    shapes = [(site.outputs_per_shard, site.inputs_per_shard) for site in linears]
    return sum(lora_bytes(*shape, _TYPICAL_RANK, format) for shape in shapes)


def _mib(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"
