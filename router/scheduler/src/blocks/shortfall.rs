//! How many more blocks a new request needs than are available, and what others' leaving would free.

use super::{BlockTable, Blocks};
use std::collections::{HashMap, HashSet};

pub struct Shortfall<'a> {
    blocks: &'a Blocks,
    groups: Vec<GroupShortfall>,
}

struct GroupShortfall {
    count: usize,
    /// Blocks in use that the request would share. Their users' leaving gains it nothing.
    shared: HashSet<u32>,
    /// For each block, how many of its users would leave.
    leaving: HashMap<u32, usize>,
}

impl Blocks {
    /// For a found table that is to take `length` tokens.
    pub fn shortfall(&self, found: &BlockTable, length: usize) -> Shortfall<'_> {
        let of_group = |(group, missing): (usize, usize)| {
            let pool = &self.pools[group];
            // Leaving a shared block frees none. A request that counted on one could be preempted
            // and admitted at the same place for ever.
            let must_slide = found.groups[group].must_slide(length.div_ceil(found.block_size));
            let is_shared = |number: &u32| !must_slide && pool.users(*number) > 0;
            let shared: HashSet<_> = found.held(group).filter(is_shared).collect();
            let needed = missing + found.held(group).count() - shared.len();
            let count = needed.saturating_sub(pool.available());
            GroupShortfall { count, shared, leaving: HashMap::new() }
        };
        Shortfall {
            blocks: self,
            groups: found.missing(length).enumerate().map(of_group).collect(),
        }
    }
}

impl Shortfall<'_> {
    pub fn remains(&self) -> bool {
        self.groups.iter().any(|group| group.count > 0)
    }

    /// As if that table were released.
    pub fn leave(&mut self, table: &BlockTable) {
        for (index, group) in self.groups.iter_mut().enumerate() {
            for number in table.held(index).filter(|number| !group.shared.contains(number)) {
                let left = group.leaving.entry(number).and_modify(|count| *count += 1).or_insert(1);
                let is_freed = *left == self.blocks.pools[index].users(number);
                group.count = group.count.saturating_sub(is_freed.into());
            }
        }
    }
}
