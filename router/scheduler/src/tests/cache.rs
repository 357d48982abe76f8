//! The simulated shard's KV cache for one group, and cache configs to test with.

use super::model;
use crate::kv_cache::{KvCacheConfig, KvCacheGroup, KvCacheKind};
use fastrand::Rng;
use lorabay_types::proto::BlockCopy;

#[derive(Clone, Copy, Default)]
struct Slot {
    value: u64,
    /// The last phases in which the slot was read and written.
    read: usize,
    written: usize,
}

pub struct Cache {
    kind: KvCacheKind,
    block_size: usize,
    slots: Vec<Slot>,
    /// A step has three phases: restores, the forward pass and snapshots. Accesses within a phase
    /// have no order.
    phase: usize,
}

impl Cache {
    pub fn new(group: &KvCacheGroup, block_size: usize) -> Self {
        let block_size = if group.kind == KvCacheKind::State { 1 } else { block_size };
        let slots = vec![Slot::default(); group.num_blocks * block_size];
        Self { kind: group.kind, block_size, slots, phase: 0 }
    }

    pub fn begin_phase(&mut self) {
        self.phase += 1;
    }

    pub fn copy(&mut self, copy: &BlockCopy) {
        assert_eq!(self.kind, KvCacheKind::State);
        let state = self.read(copy.source as usize);
        self.write(copy.target as usize, state);
    }

    /// Writes the entries from `start` on, and returns a hash of what each of those tokens attends
    /// to. A recurrent state gives only the last token's.
    pub fn compute(&mut self, table: &[u32], entries: &[u64], start: usize) -> Vec<u64> {
        if self.kind == KvCacheKind::State {
            let slot = *table.last().unwrap() as usize;
            let before = if start == 0 { 0 } else { self.slots[slot].value };
            let state = model::update(before, &entries[start..]);
            self.write(slot, state);
            return vec![state];
        }
        let size = self.block_size;
        let slot = |position: usize| table[position / size] as usize * size + position % size;
        let first = model::first_seen(self.kind, start);
        let mut seen: Vec<_> = (first..start).map(|position| self.read(slot(position))).collect();
        assert!(seen == entries[first..start], "a token sees what is not its request's");
        for (position, entry) in entries.iter().enumerate().skip(start) {
            self.write(slot(position), *entry);
            seen.push(*entry);
        }
        let part = |at| &seen[model::first_seen(self.kind, at) - first..=at - first];
        (start..entries.len()).map(|at| model::update(0, part(at))).collect()
    }

    fn read(&mut self, slot: usize) -> u64 {
        let slot = &mut self.slots[slot];
        assert_ne!(slot.written, self.phase, "a request reads what another writes");
        slot.read = self.phase;
        slot.value
    }

    fn write(&mut self, slot: usize, value: u64) {
        let slot = &mut self.slots[slot];
        assert!(slot.read.max(slot.written) < self.phase, "a request writes what is in use");
        slot.value = value;
        slot.written = self.phase;
    }
}

pub fn cache_config(block_size: usize, groups: Vec<KvCacheGroup>) -> KvCacheConfig {
    KvCacheConfig {
        block_size,
        groups,
        enable_prefix_caching: true,
        max_logprob_bytes: usize::MAX,
        longrope_threshold: None,
    }
}

pub fn full(block_size: usize, num_blocks: usize) -> KvCacheConfig {
    let group =
        KvCacheGroup { kind: KvCacheKind::Full, num_blocks, max_blocks_per_request: num_blocks };
    cache_config(block_size, vec![group])
}

/// Returns the blocks that a request needs to have `ahead` tokens in flight.
pub fn request_blocks(kind: KvCacheKind, block_size: usize, ahead: usize) -> usize {
    match kind {
        KvCacheKind::Full => usize::MAX,
        KvCacheKind::Sliding { window } => (window + ahead - 1).div_ceil(block_size) + 1,
        KvCacheKind::State => 1,
    }
}

pub fn random_kinds(rng: &mut Rng, max_window: usize) -> Vec<KvCacheKind> {
    let kind = |rng: &mut Rng| match rng.u8(..3) {
        0 => KvCacheKind::Full,
        1 => KvCacheKind::Sliding { window: rng.usize(1..=max_window) },
        _ => KvCacheKind::State,
    };
    (0..rng.usize(1..=3)).map(|_| kind(rng)).collect()
}
