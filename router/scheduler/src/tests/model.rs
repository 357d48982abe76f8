//! A model with a vocabulary of four tokens. Each token depends on the weights, the images, the
//! rotary frequencies, the grammar's bitmask and all that each cache group may see. So a wrong
//! adapter, block, snapshot or bitmask changes the output.

use crate::kv_cache::{KvCacheConfig, KvCacheKind};
use lorabay_types::proto::{Image, Token};

pub const EOS: u32 = 3;

/// Returns a hash that stands for an adapter's weights. The base model has no digest.
pub fn weights(digest: Option<&str>) -> u64 {
    digest.unwrap_or_default().bytes().fold(1, |hash, byte| mix(hash, byte.into()))
}

/// What decides a request's cache besides its tokens.
#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    pub weights: u64,
    pub adapter_start: usize,
    pub images: &'a [Image],
}

impl Inputs<'_> {
    fn at(self, position: usize) -> u64 {
        let is_there = |image: &&Image| (image.start..image.end).contains(&(position as u32));
        let image = weights(self.images.iter().find(is_there).map(|image| &*image.digest));
        mix(if position < self.adapter_start { weights(None) } else { self.weights }, image)
    }
}

/// Returns the cache entry that an attention group holds for each token.
pub fn entries(inputs: Inputs, is_long: bool, tokens: &[u32]) -> Vec<u64> {
    let next = |hash: &mut u64, (position, token): (usize, &u32)| {
        *hash = mix(mix(*hash, inputs.at(position)), (*token).into());
        Some(*hash)
    };
    tokens.iter().enumerate().scan(is_long.into(), next).collect()
}

/// Returns a recurrent state after the tokens with these entries. It starts as 0.
pub fn update(state: u64, entries: &[u64]) -> u64 {
    entries.iter().copied().fold(state, mix)
}

/// Returns the first position that the token at `position` attends to.
pub fn first_seen(kind: KvCacheKind, position: usize) -> usize {
    match kind {
        KvCacheKind::Sliding { window } => (position + 1).saturating_sub(window),
        _ => 0,
    }
}

/// Returns the token after `tokens`, from one pass without a cache.
pub fn next_token(
    cache_config: &KvCacheConfig,
    inputs: Inputs,
    tokens: &[u32],
    bitmask: &[u8],
) -> u32 {
    let is_long = cache_config.longrope_threshold.is_some_and(|threshold| tokens.len() > threshold);
    let entries = entries(inputs, is_long, tokens);
    let seen = |kind| update(0, &entries[first_seen(kind, tokens.len() - 1)..]);
    sample(cache_config.groups.iter().map(|group| seen(group.kind)), bitmask)
}

/// Samples a token from each cache group's hash of the context.
pub fn sample(groups: impl Iterator<Item = u64>, bitmask: &[u8]) -> u32 {
    let bitmask = bitmask.iter().map(|byte| u64::from(*byte));
    (groups.chain(bitmask).fold(0, mix) >> 62) as u32
}

/// Returns a prompt token's logprobs, given the cache entry of the token before it. They depend on
/// the adapter even before it applies, as they do on its vocabulary.
pub fn prompt_logprob(inputs: Inputs, entry: u64, id: u32, num_top_logprobs: u32) -> Token {
    let token = |id: u32| {
        let hash = mix(mix(entry, inputs.weights), id.into());
        Token { id, logprob: -((hash >> 40) as f32), ..Token::default() }
    };
    Token { top_logprobs: (0..num_top_logprobs).map(token).collect(), ..token(id) }
}

/// Returns a grammar's bitmask for the token at a position.
pub fn bitmask(position: usize) -> Vec<u8> {
    vec![position as u8]
}

fn mix(hash: u64, value: u64) -> u64 {
    (hash.rotate_left(23) ^ value).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}
