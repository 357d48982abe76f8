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
    """The bytes of memory that a shard may use on its device."""

    total: int  # `--adapter-memory-fraction` is a fraction of this
    free: int  # at the start, when other processes may have taken some of a GPU

    @property
    def usable(self) -> int:
        return min(self.total, self.free)


@dataclass(frozen=True)
class MemoryPlan:
    pool_bytes: int  # for resident adapters
    pool_reserved_bytes: int  # the address space of the pool, which on a CPU has room for holes
    host_bytes: int  # for adapters in host memory
    block_size: int
    cache_groups: list[CacheGroup]
    max_total_tokens: int


@dataclass(frozen=True)
class _CachePlan:
    block_size: int
    groups: list[CacheGroup]
    total_bytes: int  # of the cache and of the tables
    max_request_tokens: int


def with_gpu_limit(settings: ShardSettings, device: torch.device) -> ShardSettings:
    """Turns `--gpu-memory-utilization` into the `--device-memory` that it stands for."""
    utilization = settings.gpu_memory_utilization
    if device == CPU or utilization is None or utilization == 1:
        return settings
    _, device_bytes = torch.cuda.mem_get_info(device)
    limit = max(int(utilization * device_bytes), 1)
    return replace(settings, device_memory=min(limit, settings.device_memory or limit))


def capacity(settings: ShardSettings, device: torch.device, weight_bytes: int) -> Capacity:
    """Measures the device before the weights are loaded, and refuses weights that do not fit."""
    if device == CPU:
        device_bytes = _host_memory(settings)
        free = device_bytes
    else:
        free, device_bytes = torch.cuda.mem_get_info(device)
    total = settings.device_memory or device_bytes
    if total > device_bytes:
        raise StartupError(
            f"--device-memory is more than the {_mib(device_bytes)} that a shard can have"
        )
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
    """Divides what `model_bytes`, the weights and the activations, leave of the capacity."""
    is_cpu = backend.format.device == CPU
    if (settings.max_total_tokens or 0) > model.context_length:
        raise StartupError(
            f"--max-total-tokens is {settings.max_total_tokens}, but the model's context is "
            f"{model.context_length}"
        )
    pool_bytes = _pool_bytes(settings, model, backend.format, capacity, model_bytes)
    cache = _plan_kv_cache(
        settings, model, backend, capacity, model_bytes, pool_bytes, tokens_in_flight
    )

    host_memory = _host_memory(settings)
    if is_cpu:
        # Holes take no memory, and with an eighth to spare a full pool seldom needs compacting.
        pool_reserved_bytes = min(pool_bytes + pool_bytes // 8, host_memory)
        used_bytes = model_bytes + pool_bytes + cache.total_bytes
        host_bytes = min(capacity.total // 10, host_memory - used_bytes)
    else:
        pool_reserved_bytes = pool_bytes
        host_bytes = host_memory // 4
    if settings.adapter_host_memory is not None:
        host_bytes = settings.adapter_host_memory

    max_total_tokens = settings.max_total_tokens
    if not max_total_tokens:
        is_measured = not is_cpu and not settings.max_batch_total_tokens
        max_total_tokens = _longest_request(
            model.context_length, cache.max_request_tokens, is_measured
        )
        if settings.rank == 0:
            _log_longest_request(max_total_tokens, model.context_length)
    return MemoryPlan(
        pool_bytes=pool_bytes,
        pool_reserved_bytes=pool_reserved_bytes,
        host_bytes=host_bytes,
        block_size=cache.block_size,
        cache_groups=cache.groups,
        max_total_tokens=max_total_tokens,
    )


def _pool_bytes(
    settings: ShardSettings,
    model: Model,
    format: WeightFormat,
    capacity: Capacity,
    model_bytes: int,
) -> int:
    """Returns the size of the adapter pool.

    With a fraction of 0, it holds `--max-active-adapters` typical adapters, but takes at most half
    of what the model leaves."""
    if settings.adapter_memory_fraction != 0:
        return int(settings.adapter_memory_fraction * capacity.total)
    wanted = settings.max_active_adapters * _typical_adapter_bytes(model.target_modules, format)
    return max(min(wanted, (capacity.usable - model_bytes) // 2), 0)


def _plan_kv_cache(
    settings: ShardSettings,
    model: Model,
    backend: Backend,
    capacity: Capacity,
    model_bytes: int,
    pool_bytes: int,
    tokens_in_flight: int,
) -> _CachePlan:
    """Sizes the KV cache, together with the tables that have a row for each position."""
    flag_request_tokens = settings.max_total_tokens or 0
    flag_cache_tokens = settings.max_batch_total_tokens
    sizes = CacheSizes(
        model, backend, flag_request_tokens or model.context_length, tokens_in_flight
    )
    block_size = sizes.block_size

    def default_budget(free_bytes: int) -> int:
        return min(capacity.total // 4, free_bytes) if backend.format.device == CPU else free_bytes

    def cache_tokens(free_bytes: int) -> int:
        if flag_cache_tokens:
            return flag_cache_tokens
        min_tokens = min(flag_request_tokens, sizes.max_blocks_per_request * block_size)
        return max(sizes.max_blocks(default_budget(free_bytes)) * block_size, min_tokens, 1)

    # The tables come first. They have room for the longest request, which the cache must also hold
    # unless all layers have a sliding window.
    free_bytes = capacity.usable - model_bytes - pool_bytes
    bytes_per_position = backend.bytes_per_position + model.bytes_per_position
    num_tokens = cache_tokens(free_bytes)
    blocks_with_tables = sizes.max_blocks(free_bytes, block_size * bytes_per_position)
    request_tokens = min(num_tokens, max(blocks_with_tables * block_size, 2))
    if sizes.holds_any_length(sizes.blocks_for(num_tokens)):
        request_tokens = max(request_tokens, free_bytes // 8 // (bytes_per_position + _TOKEN_BYTES))
    request_tokens = flag_request_tokens or request_tokens
    table_bytes = min(request_tokens, model.context_length) * bytes_per_position
    free_bytes -= table_bytes

    num_tokens = cache_tokens(free_bytes)
    num_blocks = sizes.blocks_for(num_tokens)
    if not sizes.holds_any_length(num_blocks):
        request_tokens = min(request_tokens, num_tokens)
    if request_tokens < flag_request_tokens:
        raise StartupError(
            f"--max-batch-total-tokens is below --max-total-tokens ({flag_request_tokens})"
        )
    budget = default_budget(free_bytes)
    if flag_cache_tokens or num_blocks > sizes.max_blocks(budget):
        # A flag has set the attention's size, and recurrent states may take as much again.
        budget = max(budget, min(2 * num_blocks * sizes.attention_block_bytes, free_bytes))
    groups, cache_bytes = sizes.divide(num_blocks, budget)
    if cache_bytes > free_bytes:
        raise StartupError(
            f"too little memory: of {_mib(capacity.usable)} (--device-memory), the model takes "
            f"{_mib(model_bytes + table_bytes)} and adapters {_mib(pool_bytes)} "
            "(--adapter-memory-fraction), which leaves no room for a KV cache of "
            f"{num_blocks * block_size} tokens"
        )
    return _CachePlan(block_size, groups, cache_bytes + table_bytes, request_tokens)


def _longest_request(context: int, cached_tokens: int, is_measured: bool) -> int:
    """Returns the default of `--max-total-tokens`.

    A GPU's free memory varies a little from start to start, and a restart must keep the limit. So a
    request leaves a sixteenth of a cache whose size was measured.
    """
    margin = cached_tokens // 16 if is_measured else 0
    return min(context, cached_tokens - margin)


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
    """Returns one shard's share of the machine's memory, within the cgroup's limit."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):  # absent, or "max"
            limits.append(int(Path(path).read_text()))
    return min(limits) // settings.num_shard


def _typical_adapter_bytes(target_modules: TargetModules, format: WeightFormat) -> int:
    """Returns the size of a LoRA on all linear layers but the LM head and the vision tower's."""
    total = 0
    for module in target_modules:
        is_linear = module.kind == "linear" and module is not target_modules.lm_head
        if is_linear and not target_modules.is_in_vision_tower(module.name):
            outputs = module.outputs_per_shard
            total += lora_bytes(outputs, module.inputs_per_shard, _TYPICAL_RANK, format)
    return total


def _mib(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"
