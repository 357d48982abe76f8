//! Applies a grammar to a speculative draft: it drops the draft tokens that the grammar forbids,
//! and proposes the tokens that it forces.

use super::bitmask_bytes;
use llguidance::Matcher;
use llguidance::toktrie::SimpleVob;
use lorabay_types::{Draft, DraftToken};
use std::mem::take;
use std::time::{Duration, Instant};

/// This is half of the time that a step waits for token bitmasks.
pub const TIMEOUT: Duration = Duration::from_millis(1);
/// Forced text can begin with only a few tokens, so a bitmask that allows more forces nothing.
const MAX_FORCED_ALTERNATIVES: usize = 64;
/// The probability that the model spells forced text with the longest token.
const LONGEST_TOKEN_ACCEPTANCE_RATE: f32 = 0.8;

/// A second matcher beside the sequence's own. Clones of a matcher share its lexer, which a wrong
/// draft token may exhaust for good, so this one has a lexer to itself.
#[derive(Clone, Default)]
pub struct DraftMatcher(Option<Matcher>);

struct Proposal {
    id: u32,
    acceptance_rate: f32,
}

impl DraftMatcher {
    /// Follows an accepted token. An error is ignored, since it only ends the drafts.
    pub fn consume_token(&mut self, token: u32) {
        if let Some(matcher) = &mut self.0 {
            _ = matcher.consume_token(token);
        }
    }

    /// Rebuilds the draft from tokens that the grammar allows, each with the bitmask that follows
    /// it. `bitmask` applies to the first draft token.
    pub fn constrain(
        &mut self,
        main_matcher: &Matcher,
        mut bitmask: SimpleVob,
        mut draft: Draft,
        deadline: Instant,
    ) -> Draft {
        let mut drafted_tokens = take(&mut draft.tokens).into_iter();
        let mut lookahead = None;
        while draft.is_worth_extending(1.0) && Instant::now() < deadline {
            let drafted = drafted_tokens
                .next()
                .filter(|token| bitmask.is_allowed(token.id))
                .map(|token| Proposal { id: token.id, acceptance_rate: token.acceptance_rate });
            let drafted_id = drafted.as_ref().map(|proposal| proposal.id);
            let proposals = forced_token(main_matcher, &bitmask).into_iter().chain(drafted);
            let best = proposals.max_by(|a, b| a.acceptance_rate.total_cmp(&b.acceptance_rate));
            let Some(Proposal { id, acceptance_rate }) = best else { break };
            if !draft.is_worth_extending(acceptance_rate) {
                break;
            }
            // This works on a clone, since not every grammar can be rolled back.
            let lookahead = lookahead.get_or_insert_with(|| {
                self.0.get_or_insert_with(|| main_matcher.deep_clone()).clone()
            });
            match lookahead.consume_token(id).and_then(|()| lookahead.compute_mask_or_eos()) {
                Ok(next_bitmask) => bitmask = next_bitmask,
                Err(_) => break,
            }
            if drafted_id != Some(id) {
                // The remaining draft tokens continue a token that was not chosen.
                drafted_tokens = Vec::new().into_iter();
            }
            let grammar_bitmask = bitmask_bytes(&bitmask);
            draft.tokens.push(DraftToken { id, acceptance_rate, grammar_bitmask });
        }
        draft
    }
}

/// Finds the allowed token of which all other allowed tokens are prefixes. It is never an EOS
/// token.
fn forced_token(matcher: &Matcher, bitmask: &SimpleVob) -> Option<Proposal> {
    let tokens = matcher.tok_env().ok()?;
    let trie = tokens.tok_trie();
    let num_allowed = bitmask.num_set();
    if num_allowed > MAX_FORCED_ALTERNATIVES || bitmask.is_allowed(trie.eos_token()) {
        return None;
    }
    let longest = bitmask.iter().max_by_key(|token| trie.token(*token).len())?;
    let is_forced = bitmask.iter().all(|token| trie.token(longest).starts_with(trie.token(token)));
    let acceptance_rate = if num_allowed == 1 { 1.0 } else { LONGEST_TOKEN_ACCEPTANCE_RATE };
    is_forced.then_some(Proposal { id: longest, acceptance_rate })
}
