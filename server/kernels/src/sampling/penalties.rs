//! The logits processors that run before the temperature, in vLLM's order.

use super::SamplingParams;
use crate::simd::vectorized;
use crate::{Isa, math};

const LARGEST: f32 = f32::MAX / 2.0;

/// Returns whether `adjust` has anything to do.
pub fn is_needed(params: &SamplingParams) -> bool {
    let SamplingParams { token_ids, logit_bias, token_bitmask, suppressed_token_ids, .. } = params;
    !(token_ids.is_empty()
        && logit_bias.is_empty()
        && token_bitmask.is_empty()
        && suppressed_token_ids.is_empty())
}

/// Applies the logit bias, the penalties, the token bitmask and the suppressed tokens.
pub fn adjust(isa: Isa, logits: &mut [f32], params: &SamplingParams, buffer: &mut [f32]) {
    for [token, amount] in params.logit_bias.as_chunks::<4>().0.as_chunks().0 {
        logits[u32::from_le_bytes(*token) as usize] += f32::from_le_bytes(*amount);
    }
    penalise(logits, params, buffer);
    if !params.token_bitmask.is_empty() {
        let bytes = params.token_bitmask.iter().chain(std::iter::repeat(&0));
        for (logits, byte) in logits.chunks_mut(8).zip(bytes) {
            for (bit, logit) in logits.iter_mut().enumerate() {
                *logit = if byte >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
            }
        }
    }
    if !params.suppressed_token_ids.is_empty() {
        buffer.copy_from_slice(logits);
        params
            .suppressed_token_ids
            .iter()
            .for_each(|&token| buffer[token as usize] = f32::NEG_INFINITY);
        if vectorized!(isa, math::max(buffer)).is_finite() {
            logits.copy_from_slice(buffer);
        }
    }
}

fn penalise(logits: &mut [f32], params: &SamplingParams, counts: &mut [f32]) {
    const DONE: f32 = -1.0;
    let token_ids =
        params.token_ids.as_chunks().0.iter().map(|id| i64::from_le_bytes(*id) as usize);
    token_ids.clone().for_each(|token| counts[token] = 0.0);
    token_ids.clone().skip(params.counted_from).for_each(|token| counts[token] += 1.0);
    for token in token_ids {
        let logit = &mut logits[token];
        let count = std::mem::replace(&mut counts[token], DONE);
        let factor = params.repetition_penalty;
        if count != DONE && factor != 0.0 {
            *logit = if *logit < 0.0 { *logit * factor } else { *logit / factor }
                .clamp(-LARGEST, LARGEST);
        }
        if count > 0.0 {
            *logit -= params.frequency_penalty * count + params.presence_penalty;
        }
    }
}
