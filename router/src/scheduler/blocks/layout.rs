//! The shape of the KV cache.

use crate::proto::{self, ShardInfo};

#[derive(Clone, Debug)]
pub struct CacheLayout {
    pub block_size: usize,
    pub groups: Vec<CacheGroup>,
    pub reuses_prefixes: bool,
    /// A longer sequence has other rotary frequencies at all its positions.
    pub short_context: Option<usize>,
}

/// Layers that remember the same tokens, and so share block numbers.
#[derive(Clone, Copy, Debug)]
pub struct CacheGroup {
    pub kind: GroupKind,
    pub block_count: usize,
    /// The most that a request is given at once.
    pub request_blocks: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GroupKind {
    Full,
    Sliding {
        window: usize,
    },
    /// A request updates one block in place. Cached ones are copies of that, taken between blocks.
    State,
}

impl CacheLayout {
    /// With no more blocks than `other` has.
    pub fn narrow(mut self, other: &Self) -> Self {
        for (group, other) in self.groups.iter_mut().zip(&other.groups) {
            group.block_count = group.block_count.min(other.block_count);
            group.request_blocks = group.request_blocks.min(other.request_blocks);
        }
        self
    }

    /// Those of the attention that sees furthest. The cache is said to hold their tokens.
    pub fn block_count(&self) -> usize {
        let attention = self.groups.iter().filter(|group| group.kind != GroupKind::State);
        attention.map(|group| group.block_count).max().unwrap_or_default()
    }

    pub fn tokens(&self) -> u64 {
        self.block_count() as u64 * self.block_size as u64
    }

    pub fn is_long(&self, length: usize) -> bool {
        self.short_context.is_some_and(|short| length > short)
    }
}

impl GroupKind {
    /// The first position that it takes to go on from `position`.
    pub(super) fn first_needed(self, position: usize) -> usize {
        match self {
            Self::Full => 0,
            Self::Sliding { window } => position.saturating_sub(window),
            Self::State => position.saturating_sub(1),
        }
    }
}

impl From<&ShardInfo> for CacheLayout {
    fn from(info: &ShardInfo) -> Self {
        Self {
            block_size: info.block_size as usize,
            groups: info.cache_groups.iter().map(CacheGroup::from).collect(),
            reuses_prefixes: !info.has_private_caches && !info.is_encoder,
            short_context: info.short_context.map(|length| length as usize),
        }
    }
}

impl From<&proto::CacheGroup> for CacheGroup {
    fn from(group: &proto::CacheGroup) -> Self {
        let kind = match group.window {
            _ if group.is_state => GroupKind::State,
            Some(window) => GroupKind::Sliding { window: window as usize },
            None => GroupKind::Full,
        };
        let request_blocks = group.request_blocks as usize;
        Self { kind, block_count: group.block_count as usize, request_blocks }
    }
}
