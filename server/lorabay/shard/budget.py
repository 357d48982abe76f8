"""Divides the device's memory between weights, adapters and the KV cache."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from loguru import logger

from lorabay.errors import StartError
from lorabay.memory import CPU
from lorabay.models.cache import block_shape
from lorabay.models.protocol import Model
from lorabay.models.sites import Sites
from lorabay.ops import Backend
from lorabay.ops.matrix import Format
from lorabay.ops.patch import lora_size
from lorabay.shard.settings import Settings

_TYPICAL_RANK = 16
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class Capacity:
    total: int  # of which the pool is a fraction
    free: int  # at the start, when others may have taken some of a GPU

    @property
    def usable(self) -> int:
        return min(self.total, self.free)


@dataclass(frozen=True)
class Budget:
    pool_bytes: int
    arena_bytes: int
    host_bytes: int
    block_count: int
    max_total_tokens: int


def capacity(settings: Settings, device: torch.device, weight_bytes: int) -> Capacity:
    """Before the weights load."""
    free, whole = [_host_memory(settings)] * 2 if device == CPU else torch.cuda.mem_get_info(device)
    total = settings.device_memory or whole
    if total > whole:
        raise StartError(f"--device-memory is more than the {_mib(whole)} that a shard can have")
    if weight_bytes >= min(total, free):
        raise StartError(
            f"too little memory: the model's weights take {_mib(weight_bytes)}, and the device has "
            f"{_mib(min(total, free))} (--device-memory)"
        )
    return Capacity(total, free)


def divide(
    settings: Settings, model: Model, backend: Backend, capacity: Capacity, model_bytes: int
) -> Budget:
    """`model_bytes` are the weights and the activations."""
    block_size, block_bytes = block_shape(model.cache_specs, backend, model.context_length)
    is_cpu, free = backend.format.device == CPU, capacity.usable - model_bytes
    pool = int(settings.adapter_memory_fraction * capacity.total)
    if settings.adapter_memory_fraction == 0:
        typical = settings.max_active_adapters * _typical_adapter(model.sites, backend.format)
        pool = max(min(typical, free // 2), 0)

    wanted = settings.max_total_tokens or 0
    if wanted > model.context_length:
        limit = model.context_length
        raise StartError(f"--max-total-tokens is {wanted}, but the model's context is {limit}")

    def cached_tokens(room: int) -> int:
        room = min(capacity.total // 4, room) if is_cpu else room
        return settings.max_batch_total_tokens or max(room // block_bytes * block_size, wanted, 1)

    # Tables have room for the longest request, which cannot exceed the cache.
    position_bytes = backend.position_bytes + model.position_bytes
    affordable = (free - pool - block_bytes) // (position_bytes + -(-block_bytes // block_size))
    at_most = wanted or min(model.context_length, cached_tokens(free - pool), max(affordable, 2))
    table_bytes = at_most * position_bytes
    model_bytes, free = model_bytes + table_bytes, free - table_bytes
    tokens = cached_tokens(free - pool)
    if tokens < wanted:
        raise StartError(f"--max-batch-total-tokens is below --max-total-tokens ({wanted})")
    blocks = -(-tokens // block_size)
    if pool + blocks * block_bytes > free:
        raise StartError(
            f"too little memory: of {_mib(capacity.usable)} (--device-memory), the model takes "
            f"{_mib(model_bytes)} and adapters {_mib(pool)} (--adapter-memory-fraction), which "
            f"leaves no room for a KV cache of {blocks * block_size} tokens"
        )

    arena, usual_host = pool, _host_memory(settings) // 4
    if is_cpu:
        # Holes take no memory, and with an eighth to spare a full pool seldom needs compacting.
        arena = min(pool + pool // 8, _host_memory(settings))
        taken = model_bytes + pool + blocks * block_bytes
        usual_host = min(capacity.total // 10, _host_memory(settings) - taken)
    host = usual_host if settings.adapter_host_memory is None else settings.adapter_host_memory
    is_measured = not is_cpu and not settings.max_batch_total_tokens
    longest = wanted or _longest_request(model.context_length, min(tokens, at_most), is_measured)
    if not wanted and not settings.rank:
        _log_longest_request(longest, model.context_length)
    return Budget(pool, arena, host, blocks, longest)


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


def _host_memory(settings: Settings) -> int:
    """One shard's share of the machine's."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):  # absent, or "max"
            limits.append(int(Path(path).read_text()))
    return min(limits) // settings.num_shard


def _typical_adapter(sites: Sites, format: Format) -> int:
    linears = [site for site in sites if site.kind == "linear" and site is not sites.head]
    shapes = [(site.own_outputs, site.own_inputs) for site in linears]
    return sum(lora_size(*shape, _TYPICAL_RANK, format) for shape in shapes)


def _mib(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"
