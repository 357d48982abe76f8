//! The shape of the KV cache.

use lorabay_types::proto;
use lorabay_types::proto::ShardInfo;

#[derive(Clone, Debug)]
pub struct KvCacheConfig {
    pub block_size: usize,
    pub groups: Vec<KvCacheGroup>,
    pub enable_prefix_caching: bool,
    /// A longer sequence has other rotary frequencies at all its positions.
    pub longrope_threshold: Option<usize>,
}

/// Layers that remember the same tokens, and so share block numbers.
#[derive(Clone, Copy, Debug)]
pub struct KvCacheGroup {
    pub kind: KvCacheKind,
    pub num_blocks: usize,
    /// The most that a request is given at once.
    pub max_blocks_per_request: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KvCacheKind {
    Full,
    Sliding {
        window: usize,
    },
    /// A request updates one block in place. Cached ones are copies of that, taken between blocks.
    State,
}

impl KvCacheConfig {
    /// With no more blocks than `other` has.
    pub fn clamp_to(mut self, other: &Self) -> Self {
        for (group, other) in self.groups.iter_mut().zip(&other.groups) {
            group.num_blocks = group.num_blocks.min(other.num_blocks);
            group.max_blocks_per_request =
                group.max_blocks_per_request.min(other.max_blocks_per_request);
        }
        self
    }

    /// Those of the attention that sees furthest. The cache is said to hold their tokens.
    pub fn num_blocks(&self) -> usize {
        let attention = self.groups.iter().filter(|group| group.kind != KvCacheKind::State);
        attention.map(|group| group.num_blocks).max().unwrap_or_default()
    }

    pub fn capacity_tokens(&self) -> u64 {
        self.num_blocks() as u64 * self.block_size as u64
    }

    pub fn is_long(&self, length: usize) -> bool {
        self.longrope_threshold.is_some_and(|short| length > short)
    }
}

impl KvCacheKind {
    /// The first position that it takes to go on from `position`.
    pub(super) fn first_needed(self, position: usize) -> usize {
        match self {
            Self::Full => 0,
            Self::Sliding { window } => position.saturating_sub(window),
            Self::State => position.saturating_sub(1),
        }
    }
}

impl From<&ShardInfo> for KvCacheConfig {
    fn from(info: &ShardInfo) -> Self {
        Self {
            block_size: info.block_size as usize,
            groups: info.cache_groups.iter().map(KvCacheGroup::from).collect(),
            enable_prefix_caching: !info.has_per_request_caches && !info.is_encoder,
            longrope_threshold: info.longrope_threshold.map(|length| length as usize),
        }
    }
}

impl From<&proto::CacheGroup> for KvCacheGroup {
    fn from(group: &proto::CacheGroup) -> Self {
        let kind = match group.sliding_window {
            _ if group.is_recurrent => KvCacheKind::State,
            Some(window) => KvCacheKind::Sliding { window: window as usize },
            None => KvCacheKind::Full,
        };
        let request_blocks = group.max_blocks_per_request as usize;
        Self { kind, num_blocks: group.num_blocks as usize, max_blocks_per_request: request_blocks }
    }
}
