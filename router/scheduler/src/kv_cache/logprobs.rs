//! Keeps the prompt logprobs of cached blocks, so that a scored prompt can use the prefix cache.
//!
//! Each position of a block predicts the token after it. So a block's logprobs begin with that of
//! its second token and end with that of the token that follows it, which is part of their key. A
//! request that continues from a hit then gets all its other logprobs from the shard.
//!
//! A scored prompt's hit ends before the first block without logprobs, such as one that a decode or
//! an unscored prompt computed. The request computes that block again, and leaves its logprobs.

use super::pool::Timestamp;
use super::prefix_cache::PrefixId;
use crate::SchedulerRequest;
use lorabay_types::proto::Token;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

/// What decides a prompt's logprobs, besides its KV cache. The logprobs mode does not, since it
/// applies only to sampled tokens.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Scoring {
    num_top_logprobs: u32,
    /// The adapter's digest. An aLoRA's vocabulary applies even before its invocation.
    digest: Option<Arc<str>>,
}

impl Scoring {
    /// Returns `None` if the request wants no prompt logprobs.
    pub fn of(request: &SchedulerRequest, digest: Option<Arc<str>>) -> Option<Self> {
        request.num_top_prompt_logprobs().map(|num_top_logprobs| Self { num_top_logprobs, digest })
    }
}

/// The logprobs of a prefix's last block.
#[derive(Clone)]
pub struct ScoredBlock {
    pub prefix: PrefixId,
    pub logprobs: Arc<[Token]>,
}

/// Prefix ids are never reused, so the logprobs of a forgotten prefix are unreachable until they
/// are evicted.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Key {
    prefix: PrefixId,
    next_token: u32,
    scoring: Scoring,
}

struct Entry {
    logprobs: Arc<[Token]>,
    used_at: Timestamp,
}

/// The logprobs of the least recently used blocks are evicted to stay within `max_bytes`.
#[derive(Default)]
pub struct LogprobCache {
    entries: HashMap<Key, Entry>,
    by_last_use: BTreeMap<Timestamp, Key>,
    clock: Timestamp,
    bytes: usize,
    max_bytes: usize,
}

impl LogprobCache {
    pub fn new(max_bytes: usize) -> Self {
        Self { max_bytes, ..Self::default() }
    }

    pub fn find(
        &self,
        prefix: PrefixId,
        next_token: u32,
        scoring: &Scoring,
    ) -> Option<ScoredBlock> {
        let entry = self.entries.get(&Key { prefix, next_token, scoring: scoring.clone() })?;
        Some(ScoredBlock { prefix, logprobs: entry.logprobs.clone() })
    }

    /// Adds a block's logprobs, or marks them as recently used.
    pub fn insert(&mut self, ScoredBlock { prefix, logprobs }: ScoredBlock, scoring: &Scoring) {
        let Some(next_token) = logprobs.last().map(|token| token.id) else { return };
        let key = Key { prefix, next_token, scoring: scoring.clone() };
        self.remove(&key);
        self.clock += 1;
        self.bytes += size_in_bytes(&logprobs);
        self.by_last_use.insert(self.clock, key.clone());
        self.entries.insert(key, Entry { logprobs, used_at: self.clock });
        while self.bytes > self.max_bytes
            && let Some((_, oldest)) = self.by_last_use.pop_first()
        {
            self.remove(&oldest);
        }
    }

    fn remove(&mut self, key: &Key) {
        if let Some(entry) = self.entries.remove(key) {
            self.by_last_use.remove(&entry.used_at);
            self.bytes -= size_in_bytes(&entry.logprobs);
        }
    }
}

fn size_in_bytes(logprobs: &[Token]) -> usize {
    let num_tokens: usize = logprobs.iter().map(|token| 1 + token.top_logprobs.len()).sum();
    num_tokens * size_of::<Token>()
}
