//! Takes a draft through a grammar, which forbids some guesses and has others of its own.

use super::bytes;
use llguidance::Matcher;
use llguidance::toktrie::SimpleVob;
use lorabay_types::{Draft, DraftToken};
use std::mem::take;
use std::time::{Duration, Instant};

/// Half of what a step waits for masks.
pub const TIMEOUT: Duration = Duration::from_millis(1);
/// Text that is forced can begin with only a few tokens.
const FEW_TOKENS: usize = 64;
/// That the model spells forced text with the longest token.
const LONGEST_TOKEN_CHANCE: f32 = 0.8;

/// A second matcher beside the real one. Copies of a matcher share its lexer, which a wrong guess
/// may exhaust for good, so this has its own.
#[derive(Clone, Default)]
pub struct DraftMatcher(Option<Matcher>);

impl DraftMatcher {
    /// After an error it only finds no more.
    pub fn follow(&mut self, token: u32) {
        _ = self.0.as_mut().map(|matcher| matcher.consume_token(token));
    }

    /// Gives each guess its mask. `mask` is that of the first.
    pub fn amend(
        &mut self,
        real: &Matcher,
        mut mask: SimpleVob,
        mut draft: Draft,
        deadline: Instant,
    ) -> Draft {
        let (mut guesses, mut ahead) = (take(&mut draft.tokens).into_iter(), None);
        while draft.is_worth_extending(1.0) && Instant::now() < deadline {
            let guessed = guesses.next().filter(|guess| mask.is_allowed(guess.id));
            let options =
                [forced(real, &mask), guessed.as_ref().map(|it| (it.id, it.acceptance_rate))];
            let best = options.into_iter().flatten().max_by(|one, other| one.1.total_cmp(&other.1));
            let Some((token, chance)) =
                best.filter(|(_, chance)| draft.is_worth_extending(*chance))
            else {
                break;
            };
            // A copy, since not every grammar can be rolled back.
            let ahead = ahead
                .get_or_insert_with(|| self.0.get_or_insert_with(|| real.deep_clone()).clone());
            let Ok(next) = ahead.consume_token(token).and_then(|()| ahead.compute_mask_or_eos())
            else {
                break;
            };
            if guessed.is_none_or(|guess| guess.id != token) {
                guesses.by_ref().for_each(drop);
            }
            mask = next;
            draft.tokens.push(DraftToken {
                id: token,
                acceptance_rate: chance,
                grammar_bitmask: bytes(&mask),
            });
        }
        draft
    }
}

/// The token that all others in the mask are a start of, and its chance. It is never an ending.
fn forced(matcher: &Matcher, mask: &SimpleVob) -> Option<(u32, f32)> {
    let (tokens, count) = (matcher.tok_env().ok()?, mask.num_set());
    let trie = tokens.tok_trie();
    if count > FEW_TOKENS || mask.is_allowed(trie.eos_token()) {
        return None;
    }
    let longest = mask.iter().max_by_key(|token| trie.token(*token).len())?;
    let is_forced = mask.iter().all(|other| trie.token(longest).starts_with(trie.token(other)));
    is_forced.then_some((longest, if count == 1 { 1.0 } else { LONGEST_TOKEN_CHANCE }))
}
