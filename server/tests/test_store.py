"""The arena and the tiers keep every adapter's bytes."""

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

SITES, WIDTH, FORMAT = 4, 256, WeightFormat(torch.float32)
UNIT = SITES * 2 * WIDTH * 4  # the bytes of an adapter of rank 1


def make(rank):
    factors = [(torch.randn(rank, WIDTH), torch.randn(WIDTH, rank)) for _ in range(SITES)]
    patches = {site: Patch(WIDTH, 1.0, a, b) for site, (a, b) in enumerate(factors)}
    return patches, *pack_adapter(ConvertedAdapter(patches, 1, {}), None, FORMAT, 1 << 30)


def assert_intact(arena, slot, patches):
    for site, patch in patches.items():
        found = Patch.read(arena.table[slot, site].tolist(), arena.memory, FORMAT, WIDTH)
        assert found.a.equal(patch.a) and found.b.equal(patch.b)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(1, 12), st.integers(0, 99)), min_size=8, max_size=30))
def test_whatever_fits_the_free_bytes_loads_and_no_step_sees_a_half_moved_adapter(loads):
    resident = {}

    class Watched(AdapterPool):
        @contextmanager
        def locked(self):
            with super().locked():
                yield
            for slot, patches in resident.items():
                assert_intact(self, slot, patches)

    arena = Watched(20 * UNIT, 20, SITES, FORMAT)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(adapter_pool, "COMPACTION_BYTES", 1)
        for rank, choice in loads:
            while rank + sum(patches[0].rank for patches in resident.values()) > 20:
                slot = list(resident)[choice % len(resident)]
                del resident[slot]
                arena.remove(slot)
                assert not arena.table[slot].any()
            patches, layout, memory = make(rank)
            assert layout.size == rank * UNIT
            resident[arena.add(layout, memory)] = patches
            with arena.locked():
                pass


@pytest.fixture
def stored(tmp_path):
    arena, (patches, layout, memory) = AdapterPool(UNIT, 1, SITES, FORMAT), make(1)
    store = AdapterStore(arena, ScratchDir(tmp_path, 0))
    store.add(7, PackedAdapter(layout, memory))
    return store, arena, patches


def test_an_adapter_survives_every_move_and_leaves_nothing(stored, tmp_path):
    store, arena, patches = stored
    for tier in (MoveRequest.DEVICE, MoveRequest.HOST, MoveRequest.DISK, MoveRequest.DEVICE):
        store.move(7, tier)
        assert len(list(tmp_path.glob("*/*"))) == (tier == MoveRequest.DISK)
    assert_intact(arena, store.resident(7)[0], patches)
    store.move(7, MoveRequest.NOWHERE)
    assert not arena.table.any()


def test_a_damaged_cache_file_is_never_served(stored, tmp_path):
    store, arena, _ = stored
    store.move(7, MoveRequest.DISK)
    next(tmp_path.glob("*/*")).write_bytes(b"short")
    with pytest.raises(OSError, match="cut short"):
        store.move(7, MoveRequest.DEVICE)
    assert not arena.table.any() and not list(tmp_path.glob("*/*"))
