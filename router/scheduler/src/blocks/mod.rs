//! KV block numbers, and the prefix cache in them. Each cache group has its own.

mod layout;
mod pool;
mod prefixes;
mod shortfall;
mod snapshots;
mod table;

pub use layout::{KvCacheConfig, KvCacheGroup, KvCacheKind};
pub(super) use table::BlockTable;

use crate::request::{Job, SchedulerRequest};
use pool::BlockPool;
use prefixes::{Content, Prefix, PrefixId, Prefixes, Root};
use snapshots::Marks;
use std::sync::Arc;
use table::Entries;

pub(super) struct Blocks {
    layout: KvCacheConfig,
    pools: Vec<BlockPool>,
    prefixes: Prefixes,
}

impl Blocks {
    pub fn new(layout: KvCacheConfig) -> Self {
        let pools = layout.groups.iter().map(|group| BlockPool::new(group.num_blocks)).collect();
        Self { layout, pools, prefixes: Prefixes::default() }
    }

    /// For each group.
    pub fn available(&self) -> impl Iterator<Item = usize> {
        self.pools.iter().map(BlockPool::available)
    }

    /// Of the fullest group, from 0 to 1.
    pub fn usage(&self) -> f64 {
        self.share(self.pools.iter().map(BlockPool::used))
    }

    /// Whether as many blocks are left as each of `requests` uses on average.
    pub fn has_room_for_another(&self, requests: usize) -> bool {
        self.pools.iter().all(|pool| pool.available() >= pool.used().div_ceil(requests.max(1)))
    }

    /// The largest part of any group that so many blocks of each are.
    pub fn share(&self, counts: impl Iterator<Item = usize>) -> f64 {
        let groups = counts.zip(&self.layout.groups);
        groups.map(|(count, group)| count as f64 / group.num_blocks as f64).fold(0.0, f64::max)
    }

    /// A table for a request, with what is cached of it. Its blocks are not the caller's until
    /// `allocate`. `digest` is its adapter's.
    pub fn find(&self, job: &Job, digest: Option<Arc<str>>) -> BlockTable {
        let KvCacheConfig {
            block_size, ref groups, enable_prefix_caching: reuses_prefixes, ..
        } = self.layout;
        let (request, root) = (&job.request, self.root(&job.request));
        let images = request.images.iter().map(|each| (each.start as usize, (*each.digest).into()));
        let digests = Vec::from_iter(
            digest.map(|own| (request.adapter_start, own)).into_iter().chain(images),
        );
        let reusable = &request.token_ids[..request.reusable()];
        let path = self.prefixes.path(&root, Content::of_blocks(reusable, &digests, block_size, 0));
        let hit = &path[..self.longest_hit(&path)];
        let entries = |(group, pool): (&KvCacheGroup, &BlockPool)| {
            let passed = group.kind.first_needed(hit.len() * block_size) / block_size;
            let cached = hit[passed..].iter().filter_map(|prefix| pool.cached(*prefix));
            Entries::new(*group, passed, cached.collect())
        };
        let has_state = groups.iter().any(|group| group.kind == KvCacheKind::State);
        let marks = || Marks::new(block_size, path.len() * block_size, job);
        BlockTable {
            block_size,
            groups: groups.iter().zip(&self.pools).map(entries).collect(),
            published: hit.len(),
            prefix: hit.last().map_or(Prefix::Empty(root), |id| Prefix::Known(*id)),
            digests,
            marks: (has_state && reuses_prefixes).then(marks),
        }
    }

    /// Whether the next block that a request will publish is the base model's, and would also be
    /// found for another.
    pub fn will_share(
        &self,
        table: &BlockTable,
        own: &SchedulerRequest,
        other: &SchedulerRequest,
    ) -> bool {
        let end = table.published() + table.block_size;
        let is_base = |request: &SchedulerRequest| {
            end <= request.reusable() && (request.adapter.is_none() || end <= request.adapter_start)
        };
        let images = |request: &SchedulerRequest| {
            let before = request.images.iter().filter(|image| (image.start as usize) < end);
            Vec::from_iter(before.map(|image| image.digest.clone()))
        };
        self.layout.enable_prefix_caching
            && is_base(own)
            && is_base(other)
            && self.root(own) == self.root(other)
            && own.token_ids[..end] == other.token_ids[..end]
            && images(own) == images(other)
    }

    fn root(&self, request: &SchedulerRequest) -> Root {
        let is_long = self.layout.is_long(request.token_ids.len());
        Root { tenant: request.share.tenant, salt: request.cache_salt.clone(), is_long }
    }

    /// The most blocks after which every group has all that it takes to go on.
    fn longest_hit(&self, path: &[PrefixId]) -> usize {
        let size = self.layout.block_size;
        let (mut longest, mut cached_from) = (0, vec![0; self.pools.len()]);
        for (count, prefix) in (1..).zip(path) {
            let mut is_hit = true;
            let groups = self.layout.groups.iter().zip(&self.pools);
            for ((group, pool), from) in groups.zip(&mut cached_from) {
                *from = pool.cached(*prefix).map_or(count, |_| *from);
                is_hit &= *from <= group.kind.first_needed(count * size) / size;
            }
            longest = if is_hit { count } else { longest };
        }
        longest
    }

    /// Makes a found table the caller's, with its blocks for `length` tokens, or changes nothing.
    pub fn allocate(&mut self, mut table: BlockTable, length: usize) -> Option<BlockTable> {
        if self.shortfall(&table, length).remains() {
            return None;
        }
        self.prefixes.hold(&table.prefix);
        for (group, pool) in self.pools.iter_mut().enumerate() {
            table.held(group).for_each(|number| pool.share(number));
        }
        self.extend(&mut table, length).map(|()| table)
    }

    /// Adds the missing blocks, until a group has none left.
    pub fn extend(&mut self, table: &mut BlockTable, length: usize) -> Option<()> {
        for (entries, pool) in table.groups.iter_mut().zip(&mut self.pools) {
            for _ in 0..entries.missing(length.div_ceil(table.block_size)) {
                let number = pool.take(&mut self.prefixes)?;
                entries.blocks.push_back(number);
                entries.unsent.push(number);
            }
        }
        Some(())
    }

    /// The shard has computed these tokens. Their full blocks enter the prefix cache, and those
    /// behind a window are given up.
    pub fn advance(&mut self, table: &mut BlockTable, computed: &[u32]) {
        if self.layout.enable_prefix_caching {
            self.publish(table, computed);
        }
        let groups = table.groups.iter_mut().zip(&mut self.pools);
        for (entries, pool) in groups.filter(|(entries, _)| !entries.is_state()) {
            let passed = entries.group.kind.first_needed(computed.len()) / table.block_size;
            let count = passed - std::mem::replace(&mut entries.passed, passed);
            entries.blocks.drain(..count).for_each(|number| _ = pool.release(number));
        }
    }

    fn publish(&mut self, table: &mut BlockTable, computed: &[u32]) {
        let prefixes = &mut self.prefixes;
        let (size, first) = (table.block_size, table.published);
        for block in Content::of_blocks(computed, &table.digests, size, first) {
            let prefix = prefixes.extend(&mut table.prefix, block);
            let groups = table.groups.iter().zip(&mut self.pools);
            for (entries, pool) in groups.filter(|(entries, _)| !entries.is_state()) {
                pool.publish(entries.blocks[table.published - entries.passed], prefix, prefixes);
            }
            table.published += 1;
        }
        let Some(marks) = table.marks else { return };
        for (entries, pool) in table.groups.iter_mut().zip(&mut self.pools) {
            entries.snapshots.publish((&table.prefix, computed.len()), marks, pool, prefixes);
        }
    }

    pub fn release(&mut self, table: BlockTable) {
        for (group, pool) in self.pools.iter_mut().enumerate() {
            // From the end, so that a prefix outlives what follows it.
            table.held(group).rev().for_each(|number| _ = pool.release(number));
        }
        self.prefixes.release(table.prefix);
    }

    /// Takes every block. No prefix may be left then, unless a request is.
    #[cfg(test)]
    pub fn assert_unused(&mut self) {
        for (group, pool) in self.layout.groups.iter().zip(&mut self.pools) {
            let blocks = Vec::from_iter(std::iter::from_fn(|| pool.take(&mut self.prefixes)));
            assert_eq!(blocks.len(), group.num_blocks);
            blocks.into_iter().for_each(|number| _ = pool.release(number));
        }
        assert!(self.prefixes.is_empty());
    }
}
