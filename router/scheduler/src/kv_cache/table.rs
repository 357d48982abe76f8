//! The block table of one request.

use super::config::{KvCacheGroup, KvCacheKind};
use super::logprobs::{ScoredBlock, Scoring};
use super::prefix_cache::{DigestAt, Prefix};
use super::snapshots::{SnapshotPositions, Snapshots};
use lorabay_types::proto::{BlockIds, Token};
use std::collections::VecDeque;
use std::mem::take;

pub struct BlockTable {
    pub(super) block_size: usize,
    pub(super) groups: Vec<GroupTable>,
    /// The number of its blocks that have entered the prefix cache, and the prefix that they form.
    pub(super) num_published_blocks: usize,
    pub(super) prefix: Prefix,
    pub(super) digests: Vec<DigestAt>,
    pub(super) snapshot_positions: Option<SnapshotPositions>,
    pub(super) scoring: Option<Scoring>,
    /// The blocks of its prefix hit, if its prompt is scored.
    pub(super) scored_blocks: Vec<ScoredBlock>,
}

/// A request's blocks in one cache group.
pub(super) struct GroupTable {
    pub group: KvCacheGroup,
    /// The number of leading blocks that lie behind the sliding window, and are not held.
    pub num_skipped: usize,
    pub blocks: VecDeque<u32>,
    /// The newest block ids, which the shard has not been sent yet.
    pub unsent: Vec<u32>,
    pub snapshots: Snapshots,
}

impl BlockTable {
    /// Returns the number of tokens in the prefix cache. For a new table, that is its prefix hit.
    pub fn num_published_tokens(&self) -> usize {
        self.num_published_blocks * self.block_size
    }

    /// Takes the prompt logprobs of its prefix hit, up to that of the first token after the hit.
    pub fn take_cached_logprobs(&mut self) -> Vec<Token> {
        take(&mut self.scored_blocks).iter().flat_map(|block| &*block.logprobs).cloned().collect()
    }

    /// Returns how far a chunk from `position` may go: as far as it has blocks, and not past a
    /// snapshot.
    pub fn max_chunk_end(&self, position: usize) -> usize {
        let attention = self.groups.iter().filter(|group_table| !group_table.is_state());
        let ends = attention.map(|group_table| {
            (group_table.num_skipped + group_table.blocks.len()) * self.block_size
        });
        let next_snapshot = self.snapshot_positions.and_then(|positions| positions.next(position));
        ends.chain(next_snapshot).min().unwrap_or(usize::MAX)
    }

    /// Returns how many blocks each group lacks for `length` tokens, or for its window of them.
    pub fn missing(&self, length: usize) -> impl Iterator<Item = usize> {
        self.groups
            .iter()
            .map(move |group_table| group_table.missing(length.div_ceil(self.block_size)))
    }

    /// Returns the blocks that the request uses in a group.
    pub fn held(&self, group: usize) -> impl DoubleEndedIterator<Item = u32> {
        let group_table = &self.groups[group];
        group_table.blocks.iter().copied().chain(group_table.snapshots.held())
    }

    /// Returns the value of `ScheduledRequest::new_block_ids`, and marks those ids as sent.
    pub fn take_unsent(&mut self) -> Vec<BlockIds> {
        if self.groups.iter().all(|group_table| group_table.unsent.is_empty()) {
            return Vec::new();
        }
        self.groups
            .iter_mut()
            .map(|group_table| BlockIds { ids: take(&mut group_table.unsent) })
            .collect()
    }
}

impl GroupTable {
    /// The `cached` blocks follow the `num_skipped` ones.
    pub fn new(group: KvCacheGroup, num_skipped: usize, mut cached: Vec<u32>) -> Self {
        let (num_skipped, source) =
            if group.kind == KvCacheKind::State { (0, cached.pop()) } else { (num_skipped, None) };
        let unsent = [vec![0; num_skipped], cached.clone()].concat();
        Self {
            group,
            num_skipped,
            blocks: cached.into(),
            unsent,
            snapshots: Snapshots::new(source),
        }
    }

    pub fn is_state(&self) -> bool {
        self.group.kind == KvCacheKind::State
    }

    pub fn missing(&self, length_in_blocks: usize) -> usize {
        let wanted = (length_in_blocks - self.num_skipped).min(self.group.max_blocks_per_request);
        wanted.saturating_sub(self.blocks.len())
    }

    /// Returns whether it can only reach that length by releasing blocks behind its window.
    pub fn must_slide(&self, length_in_blocks: usize) -> bool {
        !self.is_state() && length_in_blocks - self.num_skipped > self.group.max_blocks_per_request
    }
}
