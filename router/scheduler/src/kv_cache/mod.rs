//! Allocates KV blocks, and keeps the prefix cache in them. A block holds 64 tokens.
//!
//! As in vLLM, layers that keep the same tokens form a cache group. Each group has its own block
//! ids, and a request has a block table in each.
//!
//! | Group | A request holds | A prefix hit needs |
//! |---|---|---|
//! | Full attention | Blocks for all its tokens | All blocks of the prefix |
//! | Sliding attention | Blocks for its window and the steps in flight | The prefix's last window |
//! | Recurrent state | One block, which the ops update in place | A snapshot at the prefix's end |
//!
//! Blocks that leave a sliding window stay cached. [`prefix_cache`] describes the cache's keys,
//! [`snapshots`] says when a recurrent state is copied, and [`logprobs`] says what a hit needs if
//! the prompt is scored.
//!
//! With LongRoPE, a sequence beyond the trained length has other frequencies at all its positions.
//! So long and short sequences share no prefix, and a request that crosses that length is
//! recomputed, as after a preemption.

mod config;
mod logprobs;
mod pool;
mod prefix_cache;
mod shortfall;
mod snapshots;
mod table;

pub use config::{KvCacheConfig, KvCacheGroup, KvCacheKind};
pub(super) use table::BlockTable;

use crate::request::{Job, SchedulerRequest};
use logprobs::{LogprobCache, ScoredBlock, Scoring};
use lorabay_types::proto::Token;
use pool::BlockPool;
use prefix_cache::{BlockContent, DigestAt, Prefix, PrefixId, PrefixIndex, Root};
use snapshots::SnapshotPositions;
use std::sync::Arc;
use table::GroupTable;

pub(super) struct KvCacheManager {
    config: KvCacheConfig,
    pools: Vec<BlockPool>,
    prefixes: PrefixIndex,
    logprobs: LogprobCache,
}

impl KvCacheManager {
    pub fn new(config: KvCacheConfig) -> Self {
        let pools = config.groups.iter().map(|group| BlockPool::new(group.num_blocks)).collect();
        let logprobs = LogprobCache::new(config.max_logprob_bytes);
        Self { config, pools, prefixes: PrefixIndex::default(), logprobs }
    }

    /// Returns the number of available blocks in each group.
    pub fn available(&self) -> impl Iterator<Item = usize> {
        self.pools.iter().map(BlockPool::available)
    }

    /// Returns the usage of the fullest group, from 0 to 1.
    pub fn usage(&self) -> f64 {
        self.largest_fraction(self.pools.iter().map(BlockPool::used))
    }

    /// Returns whether as many blocks are left as each of `requests` uses on average.
    pub fn has_room_for_another(&self, requests: usize) -> bool {
        self.pools.iter().all(|pool| pool.available() >= pool.used().div_ceil(requests.max(1)))
    }

    /// Takes a block count for each group, and returns the largest fraction of a group among them.
    pub fn largest_fraction(&self, counts: impl Iterator<Item = usize>) -> f64 {
        let groups = counts.zip(&self.config.groups);
        groups.map(|(count, group)| count as f64 / group.num_blocks as f64).fold(0.0, f64::max)
    }

    /// Returns a block table with a request's prefix cache hit. The blocks are not reserved until
    /// [`Self::allocate`]. `digest` is that of the request's adapter.
    pub fn find_prefix_hit(&self, job: &Job, digest: Option<Arc<str>>) -> BlockTable {
        let KvCacheConfig { block_size, ref groups, enable_prefix_caching, .. } = self.config;
        let request = &job.request;
        let root = self.root(request);
        let scoring = Scoring::of(request, digest.clone());
        let mut digests = Vec::new();
        if let Some(digest) = digest {
            digests.push(DigestAt { position: request.adapter_start, digest });
        }
        for image in &request.images {
            digests
                .push(DigestAt { position: image.start as usize, digest: (*image.digest).into() });
        }
        let cacheable_tokens = &request.token_ids[..request.max_cached_tokens()];
        let blocks = BlockContent::of_blocks(cacheable_tokens, &digests, block_size, 0);
        let mut path = self.prefixes.path(&root, blocks);
        let mut scored_blocks = Vec::new();
        if let Some(scoring) = &scoring {
            let next_tokens = request.token_ids.iter().skip(block_size).step_by(block_size);
            scored_blocks = (path.iter().zip(next_tokens))
                .map_while(|(prefix, next_token)| self.logprobs.find(*prefix, *next_token, scoring))
                .collect();
            path.truncate(scored_blocks.len());
        }
        let hit = &path[..self.longest_hit(&path)];
        scored_blocks.truncate(hit.len());
        let group_table = |(group, pool): (&KvCacheGroup, &BlockPool)| {
            let num_skipped = group.kind.first_needed(hit.len() * block_size) / block_size;
            let cached = hit[num_skipped..].iter().filter_map(|prefix| pool.cached(*prefix));
            GroupTable::new(*group, num_skipped, cached.collect())
        };
        let has_state = groups.iter().any(|group| group.kind == KvCacheKind::State);
        let snapshot_positions =
            || SnapshotPositions::new(block_size, path.len() * block_size, job);
        BlockTable {
            block_size,
            groups: groups.iter().zip(&self.pools).map(group_table).collect(),
            num_published_blocks: hit.len(),
            prefix: hit.last().map_or(Prefix::Empty(root), |id| Prefix::Known(*id)),
            digests,
            snapshot_positions: (has_state && enable_prefix_caching).then(snapshot_positions),
            scoring,
            scored_blocks,
        }
    }

    /// Returns whether the next block that a running request will cache would be a prefix hit for a
    /// waiting request.
    pub fn will_share_next_block(
        &self,
        table: &BlockTable,
        running: &SchedulerRequest,
        waiting: &SchedulerRequest,
    ) -> bool {
        let end = table.num_published_tokens() + table.block_size;
        let weights = |request: &SchedulerRequest| {
            let adapter = request.adapter.filter(|_| request.adapter_start < end);
            adapter.map(|handle| (handle, request.adapter_start))
        };
        let shares_logprobs = || {
            running.num_top_prompt_logprobs() == waiting.num_top_prompt_logprobs()
                && running.adapter == waiting.adapter
                && running.token_ids[end] == waiting.token_ids[end]
        };
        let images = |request: &SchedulerRequest| {
            let before = request.images.iter().filter(|image| (image.start as usize) < end);
            Vec::from_iter(before.map(|image| image.digest.clone()))
        };
        self.config.enable_prefix_caching
            && end <= running.max_cached_tokens().min(waiting.max_cached_tokens())
            && weights(running) == weights(waiting)
            && (!waiting.logprobs_params.prompt_logprobs || shares_logprobs())
            && self.root(running) == self.root(waiting)
            && running.token_ids[..end] == waiting.token_ids[..end]
            && images(running) == images(waiting)
    }

    fn root(&self, request: &SchedulerRequest) -> Root {
        let is_long = self.config.is_long(request.token_ids.len());
        Root { tenant: request.share.tenant, salt: request.cache_salt.clone(), is_long }
    }

    /// Returns the length in blocks of the longest prefix from which every group can continue.
    fn longest_hit(&self, path: &[PrefixId]) -> usize {
        let block_size = self.config.block_size;
        let mut longest = 0;
        // For each group, the first block of its current run of cached blocks.
        let mut cached_from = vec![0; self.pools.len()];
        for (count, prefix) in (1..).zip(path) {
            let mut is_hit = true;
            let groups = self.config.groups.iter().zip(&self.pools);
            for ((group, pool), from) in groups.zip(&mut cached_from) {
                if pool.cached(*prefix).is_none() {
                    *from = count;
                }
                is_hit &= *from <= group.kind.first_needed(count * block_size) / block_size;
            }
            if is_hit {
                longest = count;
            }
        }
        longest
    }

    /// Reserves a prefix hit's blocks and adds those for `length` tokens, or changes nothing.
    pub fn allocate(&mut self, mut table: BlockTable, length: usize) -> Option<BlockTable> {
        if self.shortfall(&table, length).remains() {
            return None;
        }
        self.prefixes.hold(&table.prefix);
        if let Some(scoring) = &table.scoring {
            // A block's logprobs should be evicted after those that follow it.
            for block in table.scored_blocks.iter().rev() {
                self.logprobs.insert(block.clone(), scoring);
            }
        }
        for (group, pool) in self.pools.iter_mut().enumerate() {
            for block_id in table.held(group) {
                pool.share(block_id);
            }
        }
        self.extend(&mut table, length).then_some(table)
    }

    /// Adds the blocks that a table lacks for `length` tokens. If a group runs out, this returns
    /// false, and the table keeps the blocks that it got.
    pub fn extend(&mut self, table: &mut BlockTable, length: usize) -> bool {
        for (group_table, pool) in table.groups.iter_mut().zip(&mut self.pools) {
            for _ in 0..group_table.missing(length.div_ceil(table.block_size)) {
                let Some(block_id) = pool.take(&mut self.prefixes) else { return false };
                group_table.blocks.push_back(block_id);
                group_table.unsent.push(block_id);
            }
        }
        true
    }

    /// Records that the shard has computed these tokens. Their full blocks enter the prefix cache,
    /// and blocks behind a sliding window are released. `prompt_logprobs` begin with that of the
    /// second token.
    pub fn advance(&mut self, table: &mut BlockTable, computed: &[u32], prompt_logprobs: &[Token]) {
        if self.config.enable_prefix_caching {
            self.publish(table, computed, prompt_logprobs);
        }
        let groups = table.groups.iter_mut().zip(&mut self.pools);
        for (group_table, pool) in groups.filter(|(group_table, _)| !group_table.is_state()) {
            let num_skipped =
                group_table.group.kind.first_needed(computed.len()) / table.block_size;
            for block_id in group_table.blocks.drain(..num_skipped - group_table.num_skipped) {
                pool.release(block_id);
            }
            group_table.num_skipped = num_skipped;
        }
    }

    /// Adds the newly filled blocks, their logprobs and the state snapshot at their end to the
    /// prefix cache.
    fn publish(&mut self, table: &mut BlockTable, computed: &[u32], prompt_logprobs: &[Token]) {
        let prefixes = &mut self.prefixes;
        let first_new = table.num_published_blocks;
        for block in BlockContent::of_blocks(computed, &table.digests, table.block_size, first_new)
        {
            let prefix = prefixes.extend(&mut table.prefix, block);
            let groups = table.groups.iter().zip(&mut self.pools);
            for (group_table, pool) in groups.filter(|(group_table, _)| !group_table.is_state()) {
                let index = table.num_published_blocks - group_table.num_skipped;
                pool.publish(group_table.blocks[index], prefix, prefixes);
            }
            let start = table.num_published_tokens();
            if let Some(scoring) = &table.scoring
                && let Some(logprobs) = prompt_logprobs.get(start..start + table.block_size)
            {
                self.logprobs.insert(ScoredBlock { prefix, logprobs: logprobs.into() }, scoring);
            }
            table.num_published_blocks += 1;
        }
        let Some(snapshot_positions) = table.snapshot_positions else { return };
        for (group_table, pool) in table.groups.iter_mut().zip(&mut self.pools) {
            group_table.snapshots.publish(
                &table.prefix,
                computed.len(),
                snapshot_positions,
                pool,
                prefixes,
            );
        }
    }

    pub fn release(&mut self, table: BlockTable) {
        for (group, pool) in self.pools.iter_mut().enumerate() {
            // Blocks are released from the end, so that a prefix is evicted after what follows it.
            for block_id in table.held(group).rev() {
                pool.release(block_id);
            }
        }
        self.prefixes.release(table.prefix);
    }

    /// Asserts that every block is available, and that no prefix is left once all are evicted.
    #[cfg(test)]
    pub fn assert_unused(&mut self) {
        for (group, pool) in self.config.groups.iter().zip(&mut self.pools) {
            let blocks = Vec::from_iter(std::iter::from_fn(|| pool.take(&mut self.prefixes)));
            assert_eq!(blocks.len(), group.num_blocks);
            blocks.into_iter().for_each(|block_id| _ = pool.release(block_id));
        }
        assert!(self.prefixes.is_empty());
    }
}
