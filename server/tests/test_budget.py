"""How the memory is divided between cache groups, for models of real sizes."""

from types import SimpleNamespace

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

MEMORY, STEP, CONTEXT = 4 << 30, 256, 32768


def attention(layers, window=None):
    return [AttentionSpec(AttentionConfig(8, 4, 256, 1.0, window))] * layers


FULL = attention(30)
MOSTLY_SLIDING = attention(5) + attention(25, 1024)
SLIDING = attention(30, 4096)
HYBRID = attention(6) + [RecurrentStateSpec(1 << 18)] * 18


def divide(specs, device="cpu", **flags):
    """Also checks that the longest request fits each group, and all of them the memory."""
    settings = ShardSettings(**DEFAULTS | {"adapter_host_memory": 0} | flags)
    model = SimpleNamespace(cache_specs=specs, context_length=CONTEXT, bytes_per_position=1024)
    backend = ReferenceBackend(WeightFormat(torch.bfloat16, device=torch.device(device)))
    shares = memory_plan.plan_memory(
        settings, model, backend, memory_plan.Capacity(MEMORY, MEMORY), 0, STEP
    )
    taken = shares.pool_bytes + shares.max_total_tokens * model.bytes_per_position
    for group, kind in zip(shares.cache_groups, cache_groups(specs), strict=True):
        needed = min(
            shares.max_total_tokens, kind.sliding_window + 64 if kind.sliding_window else CONTEXT
        )
        assert (
            group.num_blocks
            >= group.max_blocks_per_request
            >= (1 if kind.is_recurrent else needed / 64)
        )
        taken += group.num_blocks * sum(block_bytes(specs[i], backend, 64) for i in kind.layers)
    assert taken <= MEMORY
    return shares.max_total_tokens, [group.num_blocks for group in shares.cache_groups]


def test_windows_make_room_for_longer_requests():
    longest, [blocks] = divide(FULL)
    assert longest == 64 * blocks == 8704  # a quarter of the memory
    longest, [full, sliding] = divide(MOSTLY_SLIDING)
    assert longest == 64 * full and full > 3 * blocks and sliding > blocks / 2
    assert divide(SLIDING) == (CONTEXT, [blocks])


def test_states_take_less_than_half_of_the_cache():
    _, [blocks, states] = divide(HYBRID)
    state_bytes = states * (18 << 20)
    assert MEMORY / 16 < state_bytes < blocks * 6 * 64 * 4096 <= MEMORY / 4 - state_bytes


def test_a_stated_size_holds_for_short_requests_if_the_memory_allows():
    assert divide(MOSTLY_SLIDING, max_batch_total_tokens=16384) == (16384, [256, 256])
    assert divide(HYBRID, max_batch_total_tokens=8192) == (8192, [128, 32])
    assert divide(SLIDING, max_batch_total_tokens=4160) == (CONTEXT, [65])
    assert divide(SLIDING, max_batch_total_tokens=4096) == (4096, [64])
    _, [full, sliding] = divide(MOSTLY_SLIDING, max_batch_total_tokens=65536)
    assert full == 1024 > sliding


@pytest.mark.parametrize("specs", [MOSTLY_SLIDING, SLIDING, HYBRID])
@pytest.mark.parametrize("wanted", [2, 100, 5000, CONTEXT])
def test_the_longest_request_is_the_stated_one(specs, wanted):
    assert divide(specs, max_total_tokens=wanted)[0] == wanted


def test_what_does_not_fit_is_refused():
    with pytest.raises(StartupError, match="too little memory"):
        divide(FULL, max_total_tokens=CONTEXT)
    with pytest.raises(StartupError, match="is below --max-total-tokens"):
        divide(MOSTLY_SLIDING, max_total_tokens=9000, max_batch_total_tokens=8192)


def test_a_gpus_cache_that_is_larger_than_the_context_serves_all_of_it():
    assert divide(attention(2), "cuda")[0] == CONTEXT


@pytest.mark.parametrize(
    ("device", "flags", "expected"),
    [
        ("cuda", {"gpu_memory_utilization": 0.25}, MEMORY // 4),
        ("cuda", {"gpu_memory_utilization": 0.25, "device_memory": 1000}, 1000),
        ("cuda", {"gpu_memory_utilization": 1.0}, None),
        ("cpu", {"gpu_memory_utilization": 0.25}, None),
    ],
)
def test_a_share_of_a_gpu_limits_the_memory(monkeypatch, device, flags, expected):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (MEMORY // 2, MEMORY))
    settings = memory_plan.with_gpu_limit(ShardSettings(**DEFAULTS | flags), torch.device(device))
    assert settings.device_memory == expected
