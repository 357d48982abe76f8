//! The blocks of one request.

use super::layout::{KvCacheGroup, KvCacheKind};
use super::prefixes::{Digest, Prefix};
use super::snapshots::{Marks, Snapshots};
use lorabay_types::proto::BlockIds;
use std::collections::VecDeque;
use std::mem::take;

pub struct BlockTable {
    pub(super) block_size: usize,
    pub(super) groups: Vec<Entries>,
    /// The blocks of tokens that the prefix cache has seen, and their prefix.
    pub(super) published: usize,
    pub(super) prefix: Prefix,
    pub(super) digests: Vec<Digest>,
    pub(super) marks: Option<Marks>,
}

/// What a request has in one group.
pub(super) struct Entries {
    pub group: KvCacheGroup,
    /// How many lie behind the window, and so have no block.
    pub passed: usize,
    pub blocks: VecDeque<u32>,
    /// The last ones, which the shard has yet to hear of.
    pub unsent: Vec<u32>,
    pub snapshots: Snapshots,
}

impl BlockTable {
    /// In tokens. At the start, that is what the prefix cache supplies.
    pub fn published(&self) -> usize {
        self.published * self.block_size
    }

    /// How far a chunk from `position` may go: while it has blocks, and not past a snapshot.
    pub fn reach(&self, position: usize) -> usize {
        let attention = self.groups.iter().filter(|entries| !entries.is_state());
        let ends =
            attention.map(|entries| (entries.passed + entries.blocks.len()) * self.block_size);
        ends.chain(self.marks.and_then(|marks| marks.next(position))).min().unwrap_or(usize::MAX)
    }

    /// For each group, the blocks that it lacks for `length` tokens, or for a window's share of them.
    pub fn missing(&self, length: usize) -> impl Iterator<Item = usize> {
        self.groups.iter().map(move |entries| entries.missing(length.div_ceil(self.block_size)))
    }

    /// The blocks that it uses in a group.
    pub fn held(&self, group: usize) -> impl DoubleEndedIterator<Item = u32> {
        let entries = &self.groups[group];
        entries.blocks.iter().copied().chain(entries.snapshots.held())
    }

    /// As `ScheduledRequest::new_block_ids`.
    pub fn take_unsent(&mut self) -> Vec<BlockIds> {
        if self.groups.iter().all(|entries| entries.unsent.is_empty()) {
            return Vec::new();
        }
        self.groups.iter_mut().map(|entries| BlockIds { ids: take(&mut entries.unsent) }).collect()
    }
}

impl Entries {
    /// The `cached` blocks follow the `passed` ones.
    pub fn new(group: KvCacheGroup, passed: usize, mut cached: Vec<u32>) -> Self {
        let (passed, source) =
            if group.kind == KvCacheKind::State { (0, cached.pop()) } else { (passed, None) };
        let unsent = [vec![0; passed], cached.clone()].concat();
        Self { group, passed, blocks: cached.into(), unsent, snapshots: Snapshots::new(source) }
    }

    pub fn is_state(&self) -> bool {
        self.group.kind == KvCacheKind::State
    }

    pub fn missing(&self, length_in_blocks: usize) -> usize {
        let wanted = (length_in_blocks - self.passed).min(self.group.max_blocks_per_request);
        wanted.saturating_sub(self.blocks.len())
    }

    /// Whether it must trade blocks that leave its window for new ones to get that far.
    pub fn must_slide(&self, length_in_blocks: usize) -> bool {
        !self.is_state() && length_in_blocks - self.passed > self.group.max_blocks_per_request
    }
}
