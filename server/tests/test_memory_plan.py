"""Tests how memory is divided between KV cache groups, for models of real sizes."""

from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch

from harness.driver import DEFAULTS
from lorabay.layers.kv_cache import AttentionSpec, RecurrentStateSpec, block_bytes, cache_groups
from lorabay.ops import AttentionConfig
from lorabay.ops.matrix import WeightFormat
from lorabay.ops.reference import ReferenceBackend
from lorabay.shard import memory_plan
from lorabay.shard.settings import ShardSettings
from lorabay.utils.errors import StartupError

MEMORY = 4 << 30
MAX_NUM_BATCHED_TOKENS = 256
CONTEXT = 32768
BLOCK_SIZE = 64


def attention(layers, window=None):
    return [AttentionSpec(AttentionConfig(8, 4, 256, 1.0, window))] * layers


FULL = attention(30)
MOSTLY_SLIDING = attention(5) + attention(25, 1024)
SLIDING = attention(30, 4096)
HYBRID = attention(6) + [RecurrentStateSpec(1 << 18)] * 18


class SixteenBitBackend(ReferenceBackend):
    """Stores keys and values in 16 bits, as the real backends do."""

    def kv_block_shape(self, config):
        return BLOCK_SIZE, BLOCK_SIZE * 2 * config.num_kv_heads * config.head_dim


class Plan(NamedTuple):
    max_total_tokens: int
    num_blocks: list[int]  # for each cache group


def plan(specs, device="cpu", **flags):
    """Plans the memory, and checks that the longest request and the whole plan both fit."""
    settings = ShardSettings(**DEFAULTS | {"adapter_host_memory": 0} | flags)
    model = SimpleNamespace(cache_specs=specs, context_length=CONTEXT, bytes_per_position=1024)
    backend = SixteenBitBackend(WeightFormat(torch.bfloat16, device=torch.device(device)))
    capacity = memory_plan.Capacity(MEMORY, MEMORY)
    result = memory_plan.plan_memory(settings, model, backend, capacity, 0, MAX_NUM_BATCHED_TOKENS)

    used_bytes = result.pool_bytes + result.max_total_tokens * model.bytes_per_position
    for group, spec in zip(result.cache_groups, cache_groups(specs), strict=True):
        span = spec.sliding_window + BLOCK_SIZE if spec.sliding_window else CONTEXT
        min_blocks = 1 if spec.is_recurrent else min(result.max_total_tokens, span) / BLOCK_SIZE
        assert group.num_blocks >= group.max_blocks_per_request >= min_blocks
        block_size_bytes = sum(block_bytes(specs[i], backend, BLOCK_SIZE) for i in spec.layers)
        used_bytes += group.num_blocks * block_size_bytes
    assert used_bytes <= MEMORY
    return Plan(result.max_total_tokens, [group.num_blocks for group in result.cache_groups])


def test_sliding_windows_allow_longer_requests():
    max_total_tokens, [blocks] = plan(FULL)
    assert max_total_tokens == 64 * blocks == 8704  # a quarter of the memory
    max_total_tokens, [full, sliding] = plan(MOSTLY_SLIDING)
    assert max_total_tokens == 64 * full and full > 3 * blocks and sliding > blocks / 2
    assert plan(SLIDING) == (CONTEXT, [blocks])


def test_recurrent_states_take_less_than_half_of_the_cache():
    _, [blocks, states] = plan(HYBRID)
    state_bytes = states * (18 << 20)
    assert MEMORY / 16 < state_bytes < blocks * 6 * 64 * 4096 <= MEMORY / 4 - state_bytes


def test_max_batch_total_tokens_sizes_each_group_as_memory_allows():
    assert plan(MOSTLY_SLIDING, max_batch_total_tokens=16384) == (16384, [256, 256])
    assert plan(HYBRID, max_batch_total_tokens=8192) == (8192, [128, 32])
    assert plan(SLIDING, max_batch_total_tokens=4160) == (CONTEXT, [65])
    assert plan(SLIDING, max_batch_total_tokens=4096) == (4096, [64])
    _, [full, sliding] = plan(MOSTLY_SLIDING, max_batch_total_tokens=65536)
    assert full == 1024 > sliding


@pytest.mark.parametrize("specs", [MOSTLY_SLIDING, SLIDING, HYBRID])
@pytest.mark.parametrize("wanted", [2, 100, 5000, CONTEXT])
def test_an_explicit_max_total_tokens_is_kept(specs, wanted):
    assert plan(specs, max_total_tokens=wanted).max_total_tokens == wanted


def test_limits_that_do_not_fit_are_refused():
    with pytest.raises(StartupError, match="too little memory"):
        plan(FULL, max_total_tokens=CONTEXT)
    with pytest.raises(StartupError, match="is below --max-total-tokens"):
        plan(MOSTLY_SLIDING, max_total_tokens=9000, max_batch_total_tokens=8192)


def test_a_large_gpu_cache_serves_the_full_context():
    assert plan(attention(2), "cuda").max_total_tokens == CONTEXT


@pytest.mark.parametrize(
    ("device", "flags", "expected"),
    [
        ("cuda", {"gpu_memory_utilization": 0.25}, MEMORY // 4),
        ("cuda", {"gpu_memory_utilization": 0.25, "device_memory": 1000}, 1000),
        ("cuda", {"gpu_memory_utilization": 1.0}, None),
        ("cpu", {"gpu_memory_utilization": 0.25}, None),
    ],
)
def test_gpu_memory_utilization_limits_the_memory(monkeypatch, device, flags, expected):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (MEMORY // 2, MEMORY))
    settings = memory_plan.with_gpu_limit(ShardSettings(**DEFAULTS | flags), torch.device(device))
    assert settings.device_memory == expected
