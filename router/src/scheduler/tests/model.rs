//! A model of four tokens. Each depends on the weights, the mask and every entry of the KV cache,
//! so that a wrong adapter, block or mask changes the output.

pub const EOS: u32 = 3;

/// The base model has no digest.
pub fn weights(digest: Option<&str>) -> u64 {
    digest.unwrap_or_default().bytes().fold(1, |hash, byte| mix(hash, byte.into()))
}

/// What the KV cache holds for each token.
pub fn entries(weights: u64, tokens: &[u32]) -> impl Iterator<Item = u64> {
    tokens.iter().scan(weights, |hash, token| {
        *hash = mix(*hash, (*token).into());
        Some(*hash)
    })
}

pub fn sample(entries: impl Iterator<Item = u64>, mask: &[u8]) -> u32 {
    let mask = mask.iter().map(|byte| u64::from(*byte));
    (entries.chain(mask).fold(0, mix) >> 62) as u32
}

/// A grammar's mask for the token at a position.
pub fn mask(position: usize) -> Vec<u8> {
    vec![position as u8]
}

fn mix(hash: u64, value: u64) -> u64 {
    (hash.rotate_left(23) ^ value).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}
