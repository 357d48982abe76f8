//! The simulated shard's memory for one cache group, and layouts to try.

use super::model;
use crate::blocks::{KvCacheConfig, KvCacheGroup, KvCacheKind};
use fastrand::Rng;
use lorabay_types::proto::BlockCopy;

#[derive(Clone, Copy, Default)]
struct Place {
    value: u64,
    /// The last phases in which that happened.
    read: usize,
    written: usize,
}

pub struct Cache {
    kind: KvCacheKind,
    block_size: usize,
    places: Vec<Place>,
    /// A step's restores, its work and its snapshots are a phase each, within which is no order.
    phase: usize,
}

impl Cache {
    pub fn new(group: &KvCacheGroup, block_size: usize) -> Self {
        let block_size = if group.kind == KvCacheKind::State { 1 } else { block_size };
        let places = vec![Place::default(); group.num_blocks * block_size];
        Self { kind: group.kind, block_size, places, phase: 0 }
    }

    pub fn begin_phase(&mut self) {
        self.phase += 1;
    }

    pub fn copy(&mut self, copy: &BlockCopy) {
        assert_eq!(self.kind, KvCacheKind::State);
        let state = self.read(copy.source as usize);
        self.write(copy.target as usize, state);
    }

    /// Takes in the entries from `start` on, and returns what each token makes of all it sees.
    /// Of a state only the last is known.
    pub fn compute(&mut self, table: &[u32], entries: &[u64], start: usize) -> Vec<u64> {
        if self.kind == KvCacheKind::State {
            let place = *table.last().unwrap() as usize;
            let before = if start == 0 { 0 } else { self.places[place].value };
            let state = model::update(before, &entries[start..]);
            self.write(place, state);
            return vec![state];
        }
        let size = self.block_size;
        let place = |position: usize| table[position / size] as usize * size + position % size;
        let first = model::first_seen(self.kind, start);
        let mut seen: Vec<_> = (first..start).map(|position| self.read(place(position))).collect();
        assert!(seen == entries[first..start], "a token sees what is not its request's");
        for (position, entry) in entries.iter().enumerate().skip(start) {
            self.write(place(position), *entry);
            seen.push(*entry);
        }
        let part = |at| &seen[model::first_seen(self.kind, at) - first..=at - first];
        (start..entries.len()).map(|at| model::update(0, part(at))).collect()
    }

    fn read(&mut self, place: usize) -> u64 {
        let place = &mut self.places[place];
        assert_ne!(place.written, self.phase, "a row reads what another writes");
        place.read = self.phase;
        place.value
    }

    fn write(&mut self, place: usize, value: u64) {
        let place = &mut self.places[place];
        assert!(place.read.max(place.written) < self.phase, "a row writes what is in use");
        (place.value, place.written) = (value, self.phase);
    }
}

pub fn layout(block_size: usize, groups: Vec<KvCacheGroup>) -> KvCacheConfig {
    KvCacheConfig { block_size, groups, enable_prefix_caching: true, longrope_threshold: None }
}

pub fn full(block_size: usize, block_count: usize) -> KvCacheConfig {
    let group = KvCacheGroup {
        kind: KvCacheKind::Full,
        num_blocks: block_count,
        max_blocks_per_request: block_count,
    };
    layout(block_size, vec![group])
}

/// What a request needs to have `ahead` tokens in flight.
pub fn request_blocks(kind: KvCacheKind, block_size: usize, ahead: usize) -> usize {
    match kind {
        KvCacheKind::Full => usize::MAX,
        KvCacheKind::Sliding { window } => (window + ahead - 1).div_ceil(block_size) + 1,
        KvCacheKind::State => 1,
    }
}

pub fn random_kinds(rng: &mut Rng, widest: usize) -> Vec<KvCacheKind> {
    let kind = |rng: &mut Rng| match rng.u8(..3) {
        0 => KvCacheKind::Full,
        1 => KvCacheKind::Sliding { window: rng.usize(1..=widest) },
        _ => KvCacheKind::State,
    };
    (0..rng.usize(1..=3)).map(|_| kind(rng)).collect()
}
