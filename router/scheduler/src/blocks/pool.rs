//! The block numbers of one cache group.

use super::prefixes::{Prefix, PrefixId, Prefixes};
use std::collections::{BTreeMap, BTreeSet, HashMap};

/// When a block fell idle. No two did so at once.
pub type Moment = u64;

#[derive(Default)]
struct Block {
    users: usize,
    /// The one that it ends, if it is cached.
    prefix: Option<PrefixId>,
    idle_since: Moment,
}

#[derive(Default)]
pub struct BlockPool {
    capacity: usize,
    /// Grows on demand and hands out low numbers first, as memory is committed when first touched.
    blocks: Vec<Block>,
    free: BTreeSet<u32>,
    /// Cached blocks without a user, least recently used first.
    idle: BTreeMap<Moment, u32>,
    cached: HashMap<PrefixId, u32>,
    clock: Moment,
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

    pub fn users(&self, number: u32) -> usize {
        self.blocks[number as usize].users
    }

    pub fn cached(&self, prefix: PrefixId) -> Option<u32> {
        self.cached.get(&prefix).copied()
    }

    /// An empty block.
    pub fn take(&mut self, prefixes: &mut Prefixes) -> Option<u32> {
        if self.free.is_empty() && self.blocks.len() < self.capacity {
            self.free.insert(self.blocks.len() as u32);
            self.blocks.push(Block::default());
        } else if self.free.is_empty() {
            self.evict(*self.idle.keys().next()?, prefixes);
        }
        self.free.pop_first().inspect(|number| self.blocks[*number as usize].users = 1)
    }

    /// Adds a user to a cached block.
    pub fn share(&mut self, number: u32) {
        let block = &mut self.blocks[number as usize];
        self.idle.remove(&block.idle_since);
        block.users += 1;
    }

    /// Of two blocks for one prefix the cache keeps one that is in use, as that will last longer.
    pub fn publish(&mut self, number: u32, prefix: PrefixId, prefixes: &mut Prefixes) {
        if let Some(twin) = self.cached(prefix) {
            self.evict(self.blocks[twin as usize].idle_since, prefixes);
        }
        self.cached.entry(prefix).or_insert_with(|| {
            self.blocks[number as usize].prefix = Some(prefix);
            prefixes.hold(&Prefix::Known(prefix));
            number
        });
    }

    pub fn release(&mut self, number: u32) -> Moment {
        let block = &mut self.blocks[number as usize];
        block.users -= 1;
        self.clock += 1;
        match (block.users, block.prefix) {
            (0, None) => _ = self.free.insert(number),
            (0, Some(_)) => {
                block.idle_since = self.clock;
                self.idle.insert(self.clock, number);
            }
            _ => {}
        }
        self.clock
    }

    /// Frees the block that fell idle at that moment, unless it has been used since.
    pub fn evict(&mut self, idle_since: Moment, prefixes: &mut Prefixes) {
        if let Some(number) = self.idle.remove(&idle_since)
            && let Some(prefix) = self.blocks[number as usize].prefix.take()
        {
            self.cached.remove(&prefix);
            prefixes.release(Prefix::Known(prefix));
            self.free.insert(number);
        }
    }
}
