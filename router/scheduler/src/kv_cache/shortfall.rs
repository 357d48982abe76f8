//! Computes how many blocks a new request lacks, and how many of them a preemption would free.

use super::{BlockTable, KvCacheManager};
use std::collections::{HashMap, HashSet};

pub struct Shortfall<'a> {
    kv_cache: &'a KvCacheManager,
    groups: Vec<GroupShortfall>,
}

struct GroupShortfall {
    count: usize,
    /// The blocks in use that the request would share. Preempting their users gains it nothing.
    shared: HashSet<u32>,
    /// For each block, how many of its users would be preempted.
    leaving: HashMap<u32, usize>,
}

impl KvCacheManager {
    /// Returns what a prefix hit lacks to hold `length` tokens.
    pub fn shortfall(&self, prefix_hit: &BlockTable, length: usize) -> Shortfall<'_> {
        let of_group = |(group, missing): (usize, usize)| {
            let pool = &self.pools[group];
            // A shared block is not freed when it leaves the window. So a request that must slide
            // needs room for all its blocks, or it could be preempted at one position for ever.
            let must_slide =
                prefix_hit.groups[group].must_slide(length.div_ceil(prefix_hit.block_size));
            let is_shared = |block_id: &u32| !must_slide && pool.ref_count(*block_id) > 0;
            let shared: HashSet<_> = prefix_hit.held(group).filter(is_shared).collect();
            let needed = missing + prefix_hit.held(group).count() - shared.len();
            let count = needed.saturating_sub(pool.available());
            GroupShortfall { count, shared, leaving: HashMap::new() }
        };
        Shortfall {
            kv_cache: self,
            groups: prefix_hit.missing(length).enumerate().map(of_group).collect(),
        }
    }
}

impl Shortfall<'_> {
    pub fn remains(&self) -> bool {
        self.groups.iter().any(|group| group.count > 0)
    }

    /// Reduces the shortfall by the blocks that releasing a table would free.
    pub fn subtract_freed(&mut self, table: &BlockTable) {
        for (index, group) in self.groups.iter_mut().enumerate() {
            for block_id in table.held(index).filter(|block_id| !group.shared.contains(block_id)) {
                let num_leaving =
                    group.leaving.entry(block_id).and_modify(|count| *count += 1).or_insert(1);
                let is_freed = *num_leaving == self.kv_cache.pools[index].ref_count(block_id);
                group.count = group.count.saturating_sub(is_freed.into());
            }
        }
    }
}
