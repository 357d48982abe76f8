//! The blocks of one cache group: free, in use, or cached and idle.

use super::prefix_cache::{Prefix, PrefixId, PrefixIndex};
use std::collections::{BTreeMap, BTreeSet, HashMap};

/// The logical time at which a block became idle. No two blocks have the same.
pub type Timestamp = u64;

#[derive(Default)]
struct Block {
    ref_count: usize,
    /// The prefix that ends with this block, if the block is cached.
    prefix: Option<PrefixId>,
    idle_since: Timestamp,
}

#[derive(Default)]
pub struct BlockPool {
    capacity: usize,
    /// Grows on demand and hands out low numbers first, as memory is committed when first touched.
    blocks: Vec<Block>,
    free: BTreeSet<u32>,
    /// Cached blocks without a user, least recently used first.
    idle: BTreeMap<Timestamp, u32>,
    cached: HashMap<PrefixId, u32>,
    clock: Timestamp,
}

impl BlockPool {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, ..Self::default() }
    }

    pub fn available(&self) -> usize {
        self.capacity - self.used()
    }

    pub fn used(&self) -> usize {
        self.blocks.len() - self.free.len() - self.idle.len()
    }

    pub fn ref_count(&self, block_id: u32) -> usize {
        self.blocks[block_id as usize].ref_count
    }

    pub fn cached(&self, prefix: PrefixId) -> Option<u32> {
        self.cached.get(&prefix).copied()
    }

    /// Returns an empty block. If none is free, it evicts the least recently used cached one.
    pub fn take(&mut self, prefixes: &mut PrefixIndex) -> Option<u32> {
        if self.free.is_empty() && self.blocks.len() < self.capacity {
            self.free.insert(self.blocks.len() as u32);
            self.blocks.push(Block::default());
        } else if self.free.is_empty() {
            self.evict(*self.idle.keys().next()?, prefixes);
        }
        self.free.pop_first().inspect(|block_id| self.blocks[*block_id as usize].ref_count = 1)
    }

    /// Adds a user to a cached block.
    pub fn share(&mut self, block_id: u32) {
        let block = &mut self.blocks[block_id as usize];
        self.idle.remove(&block.idle_since);
        block.ref_count += 1;
    }

    /// Caches a block. Of two blocks for one prefix, the cache keeps one that is in use, as that
    /// will last longer.
    pub fn publish(&mut self, block_id: u32, prefix: PrefixId, prefixes: &mut PrefixIndex) {
        if let Some(duplicate) = self.cached(prefix) {
            self.evict(self.blocks[duplicate as usize].idle_since, prefixes);
        }
        self.cached.entry(prefix).or_insert_with(|| {
            self.blocks[block_id as usize].prefix = Some(prefix);
            prefixes.hold(&Prefix::Known(prefix));
            block_id
        });
    }

    /// Removes a user from a block, and returns the time by which [`Self::evict`] finds it.
    pub fn release(&mut self, block_id: u32) -> Timestamp {
        let block = &mut self.blocks[block_id as usize];
        block.ref_count -= 1;
        self.clock += 1;
        match (block.ref_count, block.prefix) {
            (0, None) => _ = self.free.insert(block_id),
            (0, Some(_)) => {
                block.idle_since = self.clock;
                self.idle.insert(self.clock, block_id);
            }
            _ => {}
        }
        self.clock
    }

    /// Frees the block that became idle at that time, unless it has been used since.
    pub fn evict(&mut self, idle_since: Timestamp, prefixes: &mut PrefixIndex) {
        if let Some(block_id) = self.idle.remove(&idle_since)
            && let Some(prefix) = self.blocks[block_id as usize].prefix.take()
        {
            self.cached.remove(&prefix);
            prefixes.release(Prefix::Known(prefix));
            self.free.insert(block_id);
        }
    }
}
