//! The one request that every HTTP dialect translates into, and its way from prompt to text.

mod attributes;
mod checks;
mod constraint;
mod context;
mod encoded;
mod images;
mod permit;
mod prompt;
mod running;
mod sampling;
mod sequence;
mod token;

pub use context::Context;
pub use encoded::Encoded;
pub use permit::{Permit, Served};
pub use prompt::{Encoding, Prompt, Written, encode_all};
pub use running::{Running, Times};
pub use sampling::{Seeds, UnsetParameters};
pub use sequence::{Ending, Finish, Piece, Sequence, likeliest_first};
pub use token::Token;

use crate::chat::{Conversation, Format, Layout, Style};
use crate::error::{Result, require};
use crate::grammar::Grammar;
use crate::memory::BYTES_PER_HELD_TOKEN;
use crate::naming::Selector;
use crate::proto::{Sampling, Scoring};
use crate::scheduler::{Mask, Request};
use crate::text::Vocabulary;
use crate::{App, off_thread};
use constraint::Constraint;
use prompt::encode_prediction;
use sequence::Reading;
use std::collections::HashMap;
use std::mem::take;
use std::sync::Arc;
use std::time::Instant;
use tracing::{Instrument, Span, info_span};

#[derive(Default)]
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
    /// Where `max_new_tokens` is a route's default, it gives way to a long prompt.
    pub may_shrink: bool,
    pub ending: Ending,
    pub skip_special_tokens: bool,
    pub sampling: Sampling,
    pub unset: UnsetParameters,
    pub listed: Listed,
    /// Its `candidates` are reported only if a filter is on.
    pub scoring: Scoring,
    pub grammar: Option<Grammar>,
    /// What the caller expects the output to be like.
    pub prediction: String,
    /// Only requests with equal salts share cached prefixes.
    pub cache_salt: Option<Arc<str>>,
    /// Otherwise the whole reply is held until its end.
    pub is_stream: bool,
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
        attributes::of_request(&Span::current(), app, &self);
        let (received, selector) = (Instant::now(), take(&mut self.selector));
        let outputs = self.prompts.len().saturating_mul(self.samples);
        let permit = Permit::new(app, selector, outputs, self.cache_salt.take()).await?;
        permit.check_generates()?;
        let (permitted, vocabulary) = (Instant::now(), permit.vocabulary.clone());
        checks::token_ids(&self, &vocabulary)?;
        self.complete_sampling(&vocabulary);

        let chat = match &self.prompts[..] {
            [Prompt::Chat(chat)] => Some(chat.clone()),
            _ => None,
        };
        let is_new_text = chat.as_ref().is_some_and(|chat| !chat.continue_final_message);
        let max_total = app.shard.max_total_tokens as usize;
        let context = Context { max_total, max_input: app.max_input_length };
        let prompts = take(&mut self.prompts);
        let encoded = encode_all(app, prompts, self.encoding, context, &permit);
        let (prompts, style) = encoded.instrument(info_span!("tokenize")).await?;
        let lengths = prompts.iter().map(|prompt| prompt.ids.len());
        let wanted = self.max_new_tokens.unwrap_or(usize::MAX);
        let may_shrink = self.may_shrink || self.max_new_tokens.is_none();
        let limits = lengths.clone().map(|length| context.new_tokens(length, wanted, may_shrink));
        let mut limits = limits.collect::<Result<Vec<_>>>()?;
        // Less than one holder may take, as others hold some too and long tokens take more.
        checks::held_reply(&self, &mut limits, app.memory.most() / 2)?;
        let scores = checks::prompt_scores(&self, lengths.sum())?;

        let prediction = take(&mut self.prediction);
        let prediction = encode_prediction(app, prediction, limits[0], &vocabulary).await?;
        let format = self.format(app, chat.zip(style)).await?;
        require!(
            self.listed.allowed.is_empty() || !format.has_grammar(),
            "`allowed_token_ids` cannot be combined with structured output or tools"
        );
        let vocabulary = vocabulary.ending_at(format.layout.endings());
        let Constraint { format, start } =
            Constraint::new(format, &app.grammars, &vocabulary).await?;
        let features = prompts.iter().flat_map(|own| &own.images).map(|own| own.features.len());
        let features: usize = features.sum();
        let mut scores = app.memory.take(scores * BYTES_PER_HELD_TOKEN, features == 0).await?;
        // The shard gets a copy for each sample.
        scores.grow(features.saturating_mul(self.samples - 1))?;
        // An output that must be valid ends only where its grammar does.
        let ending = if format.is_free() { self.ending } else { Ending::default() };
        // A finished grammar allows nothing but the end.
        let ignores_eos = ending.ignore_eos && start.is_none();
        let eos_ids = if ignores_eos { &[][..] } else { &vocabulary.eos_ids };
        let ending_ids = [eos_ids, &ending.stop_ids].concat();
        // Only the reader can tell whether a stop token is part of a call.
        let final_ids = if format.has_calls() { eos_ids.to_vec() } else { ending_ids.clone() };
        let has_tags = start.is_some() || !matches!(format.layout, Layout::Plain);
        let markers = if has_tags { crate::chat::markers() } else { Vec::new() };
        let tokenizer = vocabulary.tokenizer.clone();
        let reading = Arc::new(Reading {
            marker_ids: markers.iter().filter_map(|text| tokenizer.token_to_id(text)).collect(),
            tokenizer,
            skips_special: self.skip_special_tokens,
            is_new_text,
            final_ids: final_ids.clone(),
            min_tokens: self.sampling.min_tokens as usize,
            ending,
            format,
        });
        let mut sequences = Vec::new();
        for (prompt, limit) in prompts.into_iter().map(Arc::new).zip(limits) {
            let of_prompt = permit.request(app, &prompt)?;
            for sample in 0..self.samples {
                let sampling = Sampling {
                    seed: self
                        .seed
                        .map_or_else(|| app.seeds.next(), |seed| seed.wrapping_add(sample as u64)),
                    prompt_length: prompt.ids.len() as u32,
                    ending_ids: ending_ids.clone(),
                    ..self.sampling.clone()
                };
                let request = Request {
                    tokens_left: limit,
                    eos_ids: final_ids.clone(),
                    sampling,
                    scoring: self.scoring,
                    mask: start.as_ref().map_or(Mask::Free, |(_, mask)| Mask::Ready(mask.clone())),
                    prediction: prediction.clone(),
                    ..of_prompt.clone()
                };
                sequences.push((Sequence::new(reading.clone(), prompt.clone(), &request), request));
            }
        }
        let launch = running::Launch {
            permit,
            samples: self.samples,
            has_candidates: self.scoring.candidates,
            received,
            permitted,
            scores,
            guide: start.map(|(guide, _)| guide),
        };
        launch.run(app, sequences).await
    }

    /// Adds what depends on the adapter to the request's own parameters.
    fn complete_sampling(&mut self, vocabulary: &Vocabulary) {
        let config = &vocabulary.generation_config;
        self.unset.fill(&mut self.sampling, config);
        self.scoring.candidates &= sampling::is_filtered(&self.sampling);
        self.listed.pack_into(&mut self.sampling, vocabulary);
        self.sampling.suppressed_ids.extend(&config.suppressed_ids);
        self.sampling.begin_suppressed_ids.extend(&config.begin_suppressed_ids);
    }

    async fn format(
        &mut self,
        app: &App,
        chat: Option<(Arc<Conversation>, Style)>,
    ) -> Result<Format> {
        let answer = self.grammar.take();
        let Some((chat, mut style)) = chat else { return Ok(Format::plain(answer)) };
        if !app.config.separates_reasoning {
            style.layout = style.layout.without_thought();
        }
        require!(
            !(style.layout.may_think() && chat.has_thinking_budget),
            "`thinking_token_budget` is not supported"
        );
        off_thread(move || Format::of_chat(style, chat.tools.as_ref(), answer)).await
    }
}
