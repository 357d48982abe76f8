//! The shape of the KV cache: its block size and its cache groups.

use lorabay_types::proto;
use lorabay_types::proto::ShardInfo;

/// This holds about half a million prompt logprobs with one top logprob each.
const MAX_LOGPROB_BYTES: usize = 64 << 20;

#[derive(Clone, Debug)]
pub struct KvCacheConfig {
    pub block_size: usize,
    pub groups: Vec<KvCacheGroup>,
    pub enable_prefix_caching: bool,
    /// The router's memory for the prompt logprobs of cached blocks.
    pub max_logprob_bytes: usize,
    /// With LongRoPE, a sequence longer than this has other rotary frequencies at all its
    /// positions.
    pub longrope_threshold: Option<usize>,
}

/// Layers that keep the same tokens, and so share block ids.
#[derive(Clone, Copy, Debug)]
pub struct KvCacheGroup {
    pub kind: KvCacheKind,
    pub num_blocks: usize,
    /// The most blocks that a request is given at once.
    pub max_blocks_per_request: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KvCacheKind {
    Full,
    Sliding {
        window: usize,
    },
    /// A recurrent state, which is one block that is updated in place. Cached blocks are snapshots
    /// of it, taken at block boundaries.
    State,
}

impl KvCacheConfig {
    /// Returns this config with no more blocks than `other` has.
    pub fn clamp_to(mut self, other: &Self) -> Self {
        for (group, other) in self.groups.iter_mut().zip(&other.groups) {
            group.num_blocks = group.num_blocks.min(other.num_blocks);
            group.max_blocks_per_request =
                group.max_blocks_per_request.min(other.max_blocks_per_request);
        }
        self
    }

    /// Returns the blocks of the largest attention group, which define the cache's capacity.
    pub fn num_blocks(&self) -> usize {
        let attention = self.groups.iter().filter(|group| group.kind != KvCacheKind::State);
        attention.map(|group| group.num_blocks).max().unwrap_or_default()
    }

    pub fn capacity_tokens(&self) -> u64 {
        self.num_blocks() as u64 * self.block_size as u64
    }

    /// Returns whether a sequence of this length uses LongRoPE's long frequencies.
    pub fn is_long(&self, length: usize) -> bool {
        self.longrope_threshold.is_some_and(|threshold| length > threshold)
    }
}

impl KvCacheKind {
    /// Returns the first position whose cache is needed to continue from `position`.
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
            max_logprob_bytes: MAX_LOGPROB_BYTES,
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
        Self {
            kind,
            num_blocks: group.num_blocks as usize,
            max_blocks_per_request: group.max_blocks_per_request as usize,
        }
    }
}
