"""Tests that the adapter pool, and moves between device, host and disk, keep adapters intact."""

from contextlib import contextmanager

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lorabay.adapters.convert.patches import ConvertedAdapter
from lorabay.adapters.pool import adapter_pool
from lorabay.adapters.pool.adapter_pool import AdapterPool
from lorabay.adapters.pool.packed import pack_adapter
from lorabay.adapters.pool.store import AdapterStore, PackedAdapter
from lorabay.ops.matrix import WeightFormat
from lorabay.ops.patch import Patch
from lorabay.proto.shard_pb2 import MoveRequest
from lorabay.utils.scratch import ScratchDir

NUM_MODULES = 4
WIDTH = 256
FORMAT = WeightFormat(torch.float32)
BYTES_PER_RANK = NUM_MODULES * 2 * WIDTH * 4


def random_adapter(rank):
    """Returns a random adapter's patches, its packed layout and its packed memory."""
    factors = [(torch.randn(rank, WIDTH), torch.randn(WIDTH, rank)) for _ in range(NUM_MODULES)]
    patches = {module_index: Patch(WIDTH, 1.0, a, b) for module_index, (a, b) in enumerate(factors)}
    return patches, *pack_adapter(ConvertedAdapter(patches, 1, {}), None, FORMAT, 1 << 30)


def assert_intact(pool, slot, patches):
    for module_index, patch in patches.items():
        found = Patch.read(pool.table[slot, module_index].tolist(), pool.memory, FORMAT, WIDTH)
        assert found.a.equal(patch.a) and found.b.equal(patch.b)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(1, 12), st.integers(0, 99)), min_size=8, max_size=30))
def test_compaction_fits_any_adapter_and_never_exposes_a_half_moved_one(loads):
    resident = {}

    class CheckedPool(AdapterPool):
        @contextmanager
        def locked(self):
            with super().locked():
                yield
            for slot, patches in resident.items():
                assert_intact(self, slot, patches)

    pool = CheckedPool(20 * BYTES_PER_RANK, 20, NUM_MODULES, FORMAT)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(adapter_pool, "COMPACTION_BYTES", 1)
        for rank, choice in loads:
            while rank + sum(patches[0].rank for patches in resident.values()) > 20:
                slot = list(resident)[choice % len(resident)]
                del resident[slot]
                pool.remove(slot)
                assert not pool.table[slot].any()
            patches, layout, memory = random_adapter(rank)
            assert layout.size == rank * BYTES_PER_RANK
            resident[pool.add(layout, memory)] = patches
            with pool.locked():
                pass


@pytest.fixture
def stored(tmp_path):
    pool = AdapterPool(BYTES_PER_RANK, 1, NUM_MODULES, FORMAT)
    patches, layout, memory = random_adapter(1)
    store = AdapterStore(pool, ScratchDir(tmp_path, 0))
    store.add(7, PackedAdapter(layout, memory))
    return store, pool, patches


def test_an_adapter_survives_every_tier_and_is_cleaned_up(stored, tmp_path):
    store, pool, patches = stored
    for tier in (MoveRequest.DEVICE, MoveRequest.HOST, MoveRequest.DISK, MoveRequest.DEVICE):
        store.move(7, tier)
        assert len(list(tmp_path.glob("*/*"))) == (tier == MoveRequest.DISK)
    assert_intact(pool, store.resident(7)[0], patches)
    store.move(7, MoveRequest.NOWHERE)
    assert not pool.table.any()


def test_a_damaged_cache_file_is_never_served(stored, tmp_path):
    store, pool, _ = stored
    store.move(7, MoveRequest.DISK)
    next(tmp_path.glob("*/*")).write_bytes(b"short")
    with pytest.raises(OSError, match="cut short"):
        store.move(7, MoveRequest.DEVICE)
    assert not pool.table.any() and not list(tmp_path.glob("*/*"))
