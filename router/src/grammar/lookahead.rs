//! Takes a draft through a grammar, which forbids some guesses and has others of its own.

use super::bytes;
use crate::speculation::{Draft, Guess};
use llguidance::Matcher;
use llguidance::toktrie::SimpleVob;
use std::mem::take;
use std::time::{Duration, Instant};

/// Half of what a step waits for masks.
pub const PATIENCE: Duration = Duration::from_millis(1);
/// Text that is forced can begin with only a few tokens.
const FEW_TOKENS: usize = 64;
/// That the model spells forced text with the longest token.
const LONGEST_TOKEN_CHANCE: f32 = 0.8;

/// Gives each guess its mask. `mask` is that of the first.
pub fn amend(matcher: &Matcher, mut mask: SimpleVob, mut draft: Draft, deadline: Instant) -> Draft {
    let (mut guesses, mut ahead) = (take(&mut draft.guesses).into_iter(), None);
    while draft.wants(1.0) && Instant::now() < deadline {
        let guessed = guesses.next().filter(|guess| mask.is_allowed(guess.token));
        if guessed.is_none() && mask.num_set() > FEW_TOKENS {
            break;
        }
        // A copy, since not every grammar can be rolled back.
        let ahead = ahead.get_or_insert_with(|| matcher.clone());
        let options = [forced(ahead, &mask), guessed.as_ref().map(|it| (it.token, it.chance))];
        let best = options.into_iter().flatten().max_by(|one, other| one.1.total_cmp(&other.1));
        let Some((token, chance)) = best.filter(|(_, chance)| draft.wants(*chance)) else { break };
        let Ok(next) = ahead.consume_token(token).and_then(|()| ahead.compute_mask_or_eos()) else {
            break;
        };
        if guessed.is_none_or(|guess| guess.token != token) {
            guesses.by_ref().for_each(drop);
        }
        mask = next;
        draft.guesses.push(Guess { token, chance, allowed: bytes(&mask) });
    }
    draft
}

/// With its chance. An ending is left out, as nothing comes after it.
fn forced(matcher: &Matcher, mask: &SimpleVob) -> Option<(u32, f32)> {
    let (tokens, count) = (matcher.tok_env().ok()?, mask.num_set());
    let trie = tokens.tok_trie();
    if count > FEW_TOKENS || mask.is_allowed(trie.eos_token()) {
        return None;
    }
    if count == 1 {
        return Some((mask.first_bit_set()? as u32, 1.0));
    }
    // On a copy, as this moves the parser past the text.
    let token = *trie.greedy_tokenize(&matcher.clone().compute_ff_bytes()).first()?;
    // A longer token would take in what follows the text too, and is then the likelier.
    let is_longest = mask.iter().all(|other| trie.token(other).len() <= trie.token(token).len());
    (mask.is_allowed(token) && is_longest).then_some((token, LONGEST_TOKEN_CHANCE))
}
