//! The one request that every HTTP dialect translates into, and its way from prompt to text.

mod checks;
mod claim;
mod prompt;
mod running;
mod sequence;

pub use claim::Claim;
pub use prompt::{Encoding, Prompt, Written};
pub use running::{Running, Served};
pub use sequence::{Finish, Piece, Sequence, Token, likeliest_first};

use crate::App;
use crate::error::{Result, require};
use crate::grammar::Grammar;
use crate::naming::Selector;
use crate::proto::{Sampling, Scoring};
use crate::scheduler::{Mask, Request};
use crate::text::{Stops, Vocabulary};
use sequence::Reading;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;
use tracing::{Instrument, info_span};

pub struct Generation {
    pub selector: Selector,
    pub prompts: Vec<Prompt>,
    pub encoding: Encoding,
    /// For each prompt.
    pub samples: usize,
    /// Of each prompt's first sample. The others count up from it.
    pub seed: Option<u64>,
    /// At least one. By default, as many as fit.
    pub max_new_tokens: Option<usize>,
    pub ending: Ending,
    pub skip_special_tokens: bool,
    pub sampling: Sampling,
    pub listed: Listed,
    pub scoring: Scoring,
    pub grammar: Option<Grammar>,
}

/// What ends an output before its limit.
#[derive(Default)]
pub struct Ending {
    pub ignore_eos: bool,
    pub stops: Stops,
    pub stop_ids: Vec<u32>,
}

/// The tokens that a request favours, or keeps to.
#[derive(Default)]
pub struct Listed {
    pub biases: HashMap<u32, f32>,
    pub allowed: Vec<u32>,
}

impl Listed {
    /// The ids must be within the vocabulary.
    fn pack_into(&self, sampling: &mut Sampling, vocabulary: &Vocabulary) {
        let pairs = self.biases.iter().flat_map(|(id, bias)| [*id, bias.to_bits()]);
        sampling.logit_bias = pairs.flat_map(u32::to_le_bytes).collect();
        for id in &self.allowed {
            sampling.allowed.resize(vocabulary.size.div_ceil(8) as usize, 0);
            sampling.allowed[*id as usize / 8] |= 1 << (id % 8);
        }
    }
}

impl Generation {
    /// Waits for the first token, so that any error before it can have a real HTTP status.
    pub async fn start(mut self, app: &App) -> Result<Running> {
        checks::settings(&self)?;
        let (received, selector) = (Instant::now(), std::mem::take(&mut self.selector));
        let (id, members) = (selector.choice.id(), selector.choice.members());
        let claim =
            Claim::new(app, selector, self.prompts.len().saturating_mul(self.samples)).await?;
        let (claimed, vocabulary) = (Instant::now(), claim.vocabulary.clone());
        checks::token_ids(&self, &vocabulary)?;
        self.listed.pack_into(&mut self.sampling, &vocabulary);
        // An output that must be valid ends only where its grammar does.
        if self.grammar.is_some() || self.prompts.iter().any(Prompt::must_call) {
            self.ending = Ending::default();
        }

        let encoded =
            prompt::encode_all(app, self.prompts, self.encoding, self.grammar, vocabulary.clone());
        let (prompts, grammar, calls) = encoded.instrument(info_span!("tokenize")).await?;
        let limits = prompts
            .iter()
            .map(|prompt| checks::new_tokens(app, prompt.ids.len(), self.max_new_tokens));
        let limits = limits.collect::<Result<Vec<_>>>()?;
        checks::prompt_scores(&prompts, self.samples, self.scoring)?;
        let start = match grammar {
            Some(grammar) => {
                require!(
                    self.listed.allowed.is_empty(),
                    "`allowed_token_ids` cannot be combined with structured output or tools"
                );
                let compiled = app.grammars.compile(grammar, vocabulary.clone());
                Some(compiled.instrument(info_span!("compile_grammar")).await?)
            }
            None => None,
        };

        // A finished grammar allows nothing but the end.
        let ignores_eos = self.ending.ignore_eos && start.is_none();
        let eos_ids = if ignores_eos { &[][..] } else { &vocabulary.eos_ids };
        let ending_ids = [eos_ids, &self.ending.stop_ids].concat();
        // Only the reader can tell whether a stop token is part of a call.
        let final_ids = if calls.is_some() { eos_ids.to_vec() } else { ending_ids.clone() };
        let reading = Arc::new(Reading {
            tokenizer: vocabulary.tokenizer,
            // The only special tokens that a grammar allows are part of its text.
            skips_special: self.skip_special_tokens && start.is_none(),
            final_ids: final_ids.clone(),
            min_tokens: self.sampling.min_tokens as usize,
            ending: self.ending,
            calls,
        });
        let mut sequences = Vec::new();
        for (prompt, limit) in prompts.into_iter().map(Arc::new).zip(limits) {
            for sample in 0..self.samples {
                let sampling = Sampling {
                    seed: self
                        .seed
                        .map_or_else(random_seed, |seed| seed.wrapping_add(sample as u64)),
                    prompt_length: prompt.ids.len() as u32,
                    ending_ids: ending_ids.clone(),
                    ..self.sampling.clone()
                };
                let request = Request {
                    adapter: claim.lease.as_ref().map(|lease| lease.handle),
                    tokens: prompt.ids.clone(),
                    tokens_left: limit,
                    cache_salt: None,
                    eos_ids: final_ids.clone(),
                    sampling,
                    scoring: self.scoring,
                    mask: start.as_ref().map_or(Mask::Free, |(_, mask)| Mask::Ready(mask.clone())),
                };
                sequences.push((Sequence::new(reading.clone(), prompt.clone(), &request), request));
            }
        }
        let adapter = id.zip(claim.lease.as_ref()).map(|(id, lease)| Served {
            id,
            members,
            digest: lease.digest.clone(),
            source: lease.source.clone(),
        });
        let launch = running::Launch {
            claim,
            adapter,
            samples: self.samples,
            received,
            claimed,
            guide: start.map(|(guide, _)| guide),
        };
        launch.run(app, sequences).await
    }
}

/// Below 2^53, so that any JSON client can send it back.
fn random_seed() -> u64 {
    fastrand::u64(..1 << 52)
}
