"""Divides the device's memory between weights, adapters and the KV cache."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from lorabay.errors import StartError
from lorabay.models.decoder import Decoder
from lorabay.ops.patch import lora_size
from lorabay.shard.engine import HEAD_ROWS
from lorabay.shard.settings import Settings

DEFAULT_MAX_TOTAL_TOKENS = 4096
_TYPICAL_RANK = 16
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class Budget:
    pool_bytes: int
    host_bytes: int
    block_count: int
    max_total_tokens: int

    @property
    def arena_bytes(self) -> int:
        """Holes take no memory, and with an eighth to spare a full pool seldom needs compacting."""
        return min(self.pool_bytes + self.pool_bytes // 8, _machine_memory())


def free_memory(settings: Settings, weight_bytes: int) -> int:
    """What the weights leave of the device's memory."""
    if (free := _device_memory(settings) - weight_bytes) <= 0:
        raise StartError(
            f"too little memory: the model's weights take {_mib(weight_bytes)}, and the device has "
            f"{_mib(_device_memory(settings))} (--device-memory)"
        )
    return free


def divide(
    settings: Settings, model: Decoder, dtype: torch.dtype, free: int, block: tuple[int, int]
) -> Budget:
    """`block` is the tokens and the bytes of a KV block, over all layers."""
    (block_size, block_bytes), device = block, _device_memory(settings)
    free -= _activation_bytes(model, settings.max_batch_prefill_tokens or 256)
    pool = int(settings.adapter_memory_fraction * device)
    if settings.adapter_memory_fraction == 0:
        pool = max(min(settings.max_active_adapters * _typical_adapter(model, dtype), free // 2), 0)

    wanted = settings.max_total_tokens or 0
    if wanted > model.context_length:
        limit = model.context_length
        raise StartError(f"--max-total-tokens is {wanted}, but the model's context is {limit}")
    tokens = settings.max_batch_total_tokens or max(
        min(device // 4, free - pool) // block_bytes * block_size, wanted, 1
    )
    if tokens < wanted:
        raise StartError(f"--max-batch-total-tokens is below --max-total-tokens ({wanted})")
    blocks = -(-tokens // block_size)
    if pool + blocks * block_bytes > free:
        raise StartError(
            f"too little memory: of {_mib(device)} (--device-memory), the model takes "
            f"{_mib(device - free)} and adapters {_mib(pool)} (--adapter-memory-fraction), which "
            f"leaves no room for a KV cache of {blocks * block_size} tokens"
        )

    host = settings.adapter_host_memory
    if host is None:
        # On a CPU, the host tier shares the machine's memory with everything above.
        taken = device - free + pool + blocks * block_bytes
        host = min(device // 10, _machine_memory() - taken)
    longest = wanted or min(model.context_length, DEFAULT_MAX_TOTAL_TOKENS, tokens)
    return Budget(pool, host, blocks, longest)


def _device_memory(settings: Settings) -> int:
    machine = _machine_memory()
    if settings.device_memory is None:
        return machine
    if settings.device_memory > machine:
        raise StartError(f"--device-memory is more than the {_mib(machine)} of this machine")
    return settings.device_memory


def _machine_memory() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):  # absent, or "max"
            limits.append(int(Path(path).read_text()))
    return min(limits)


def _activation_bytes(model: Decoder, rows: int) -> int:
    block = model.blocks[0]
    widths = 2 * (block.qkv.weight.outputs + block.up.weight.outputs) + 4 * model.width
    return (rows * widths + HEAD_ROWS * model.vocabulary_size) * torch.float32.itemsize


def _typical_adapter(model: Decoder, dtype: torch.dtype) -> int:
    sites = (site for site in model.sites if site.kind == "linear" and site is not model.head_site)
    return sum(lora_size(site.outputs, site.shape[1], _TYPICAL_RANK, dtype) for site in sites)


def _mib(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"
