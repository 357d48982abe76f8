//! The one request that every HTTP dialect translates into, and its way from prompt to text.

mod attributes;
mod constraint;
mod context_limits;
mod images;
mod prompt;
mod request_context;
mod sampling;
mod sequence;
mod stream;
mod token;
mod tokenized;
mod validation;

pub use context_limits::ContextLimits;
pub use prompt::{Prompt, RenderedPrompt, TokenizeOptions, tokenize_prompts};
pub use request_context::{RequestContext, ServedAdapter};
pub use sampling::{SeedGenerator, UnsetSamplingParams};
pub use sequence::{Delta, FinishReason, Sequence, StoppingCriteria, rank_by_mean_logprob};
pub use stream::{GenerationStream, RequestTimings};
pub use token::DecodedToken;
pub use tokenized::TokenizedPrompt;

use crate::Engine;
use crate::memory::BYTES_PER_HELD_TOKEN;
use crate::resolver::AdapterSelector;
use constraint::Constraint;
use lorabay_scheduler::{GrammarBitmask, SchedulerRequest};
use lorabay_text::{
    Conversation, Grammar, OutputFormat, ReasoningFormat, TemplateFormat, TextProcessor,
};
use lorabay_types::proto::{LogprobsParams, SamplingParams};
use lorabay_types::{Result, require, run_blocking};
use prompt::encode_prediction;
use sequence::Reading;
use std::collections::HashMap;
use std::mem::take;
use std::sync::Arc;
use std::time::Instant;
use tracing::{Instrument, Span, info_span};

#[derive(Default)]
pub struct GenerateRequest {
    pub selector: AdapterSelector,
    pub prompts: Vec<Prompt>,
    pub tokenize_options: TokenizeOptions,
    /// For each prompt.
    pub n: usize,
    /// Of each prompt's first sample. The others count up from it.
    pub seed: Option<u64>,
    /// At least one. By default, as many as fit.
    pub max_new_tokens: Option<usize>,
    /// Where `max_new_tokens` is a route's default, it gives way to a long prompt.
    pub clamp_max_new_tokens: bool,
    pub stopping: StoppingCriteria,
    pub skip_special_tokens: bool,
    pub sampling_params: SamplingParams,
    pub unset: UnsetSamplingParams,
    pub logit_bias: LogitBias,
    /// Its `candidates` are reported only if a filter is on.
    pub logprobs_params: LogprobsParams,
    pub grammar: Option<Grammar>,
    /// What the caller expects the output to be like.
    pub prediction: String,
    /// Only requests with equal salts share cached prefixes.
    pub cache_salt: Option<Arc<str>>,
    /// Otherwise the whole reply is held until its end.
    pub stream: bool,
}

/// The tokens that a request favours, or keeps to.
#[derive(Default)]
pub struct LogitBias {
    pub biases: HashMap<u32, f32>,
    pub allowed_token_ids: Vec<u32>,
}

impl LogitBias {
    /// The ids must be within the vocabulary.
    fn pack_into(&self, sampling: &mut SamplingParams, vocabulary: &TextProcessor) {
        let pairs = self.biases.iter().flat_map(|(id, bias)| [*id, bias.to_bits()]);
        sampling.logit_bias = pairs.flat_map(u32::to_le_bytes).collect();
        for id in &self.allowed_token_ids {
            sampling.allowed_token_bitmask.resize(vocabulary.vocab_size.div_ceil(8) as usize, 0);
            sampling.allowed_token_bitmask[*id as usize / 8] |= 1 << (id % 8);
        }
    }
}

impl GenerateRequest {
    /// Waits for the first token, so that any error before it can have a real HTTP status.
    pub async fn start(mut self, engine: &Engine) -> Result<GenerationStream> {
        validation::settings(&self)?;
        attributes::of_request(&Span::current(), engine, &self);
        let (received, selector) = (Instant::now(), take(&mut self.selector));
        let outputs = self.prompts.len().saturating_mul(self.n);
        let permit = RequestContext::new(engine, selector, outputs, self.cache_salt.take()).await?;
        permit.check_generates()?;
        let (permitted, vocabulary) = (Instant::now(), permit.text_processor.clone());
        validation::token_ids(&self, &vocabulary)?;
        self.complete_sampling(&vocabulary);

        let chat = match &self.prompts[..] {
            [Prompt::Chat(chat)] => Some(chat.clone()),
            _ => None,
        };
        let is_new_text = chat.as_ref().is_some_and(|chat| !chat.continue_final_message);
        let max_total = engine.shard_info.max_total_tokens as usize;
        let context = ContextLimits {
            max_total_tokens: max_total,
            max_input_tokens: engine.max_input_length,
        };
        let prompts = take(&mut self.prompts);
        let encoded = tokenize_prompts(engine, prompts, self.tokenize_options, context, &permit);
        let (prompts, style) = encoded.instrument(info_span!("tokenize")).await?;
        let lengths = prompts.iter().map(|prompt| prompt.token_ids.len());
        let wanted = self.max_new_tokens.unwrap_or(usize::MAX);
        let may_shrink = self.clamp_max_new_tokens || self.max_new_tokens.is_none();
        let limits = lengths.clone().map(|length| context.new_tokens(length, wanted, may_shrink));
        let mut limits = limits.collect::<Result<Vec<_>>>()?;
        // Less than one holder may take, as others hold some too and long tokens take more.
        validation::held_reply(&self, &mut limits, engine.memory.max_reservation() / 2)?;
        let scores = validation::prompt_scores(&self, lengths.sum())?;

        let prediction = take(&mut self.prediction);
        let prediction = encode_prediction(engine, prediction, limits[0], &vocabulary).await?;
        let format = self.format(engine, chat.zip(style)).await?;
        require!(
            self.logit_bias.allowed_token_ids.is_empty() || !format.has_grammar(),
            "`allowed_token_ids` cannot be combined with structured output or tools"
        );
        let vocabulary = vocabulary.with_eos_tokens(format.reasoning_format.eos_tokens());
        let Constraint { format, start } =
            Constraint::new(format, &engine.grammar_compiler, &vocabulary).await?;
        let features = prompts.iter().flat_map(|own| &own.images).map(|own| own.features.len());
        let features: usize = features.sum();
        let mut scores =
            engine.memory.reserve_or_fail(scores * BYTES_PER_HELD_TOKEN, features == 0).await?;
        // The shard gets a copy for each sample.
        scores.grow(features.saturating_mul(self.n - 1))?;
        // An output that must be valid ends only where its grammar does.
        let ending =
            if format.is_unconstrained() { self.stopping } else { StoppingCriteria::default() };
        // A finished grammar allows nothing but the end.
        let ignores_eos = ending.ignore_eos && start.is_none();
        let eos_ids = if ignores_eos { &[][..] } else { &vocabulary.eos_token_ids };
        let ending_ids = [eos_ids, &ending.stop_token_ids].concat();
        // Only the reader can tell whether a stop token is part of a call.
        let final_ids = if format.has_tool_calls() { eos_ids.to_vec() } else { ending_ids.clone() };
        let has_tags =
            start.is_some() || !matches!(format.reasoning_format, ReasoningFormat::Plain);
        let markers = if has_tags { lorabay_text::marker_tokens() } else { Vec::new() };
        let tokenizer = vocabulary.tokenizer.clone();
        let reading = Arc::new(Reading {
            marker_ids: markers.iter().filter_map(|text| tokenizer.token_to_id(text)).collect(),
            tokenizer,
            skips_special: self.skip_special_tokens,
            is_new_text,
            final_ids: final_ids.clone(),
            min_tokens: self.sampling_params.min_tokens as usize,
            ending,
            format,
        });
        let mut sequences = Vec::new();
        for (prompt, limit) in prompts.into_iter().map(Arc::new).zip(limits) {
            let of_prompt = permit.request(engine, &prompt)?;
            for sample in 0..self.n {
                let sampling = SamplingParams {
                    seed: self.seed.map_or_else(
                        || engine.seeds.next(),
                        |seed| seed.wrapping_add(sample as u64),
                    ),
                    num_prompt_tokens: prompt.token_ids.len() as u32,
                    stop_token_ids: ending_ids.clone(),
                    ..self.sampling_params.clone()
                };
                let request = SchedulerRequest {
                    num_remaining_tokens: limit,
                    eos_token_ids: final_ids.clone(),
                    sampling_params: sampling,
                    logprobs_params: self.logprobs_params,
                    grammar_bitmask: start
                        .as_ref()
                        .map_or(GrammarBitmask::Unconstrained, |(_, mask)| {
                            GrammarBitmask::Ready(mask.clone())
                        }),
                    predicted_token_ids: prediction.clone(),
                    ..of_prompt.clone()
                };
                sequences.push((Sequence::new(reading.clone(), prompt.clone(), &request), request));
            }
        }
        let launch = stream::Launch {
            permit,
            samples: self.n,
            has_candidates: self.logprobs_params.returns_sampling_mask,
            received,
            permitted,
            scores,
            guide: start.map(|(guide, _)| guide),
        };
        launch.run(engine, sequences).await
    }

    /// Adds what depends on the adapter to the request's own parameters.
    fn complete_sampling(&mut self, vocabulary: &TextProcessor) {
        let config = &vocabulary.generation_config;
        self.unset.fill(&mut self.sampling_params, config);
        self.logprobs_params.returns_sampling_mask &= sampling::is_filtered(&self.sampling_params);
        self.logit_bias.pack_into(&mut self.sampling_params, vocabulary);
        self.sampling_params.suppress_token_ids.extend(&config.suppress_token_ids);
        self.sampling_params.begin_suppress_token_ids.extend(&config.begin_suppress_token_ids);
    }

    async fn format(
        &mut self,
        engine: &Engine,
        chat: Option<(Arc<Conversation>, TemplateFormat)>,
    ) -> Result<OutputFormat> {
        let answer = self.grammar.take();
        let Some((chat, mut style)) = chat else { return Ok(OutputFormat::plain(answer)) };
        if !engine.config.separates_reasoning {
            style.reasoning_format = style.reasoning_format.without_reasoning();
        }
        require!(
            !(style.reasoning_format.may_reason() && chat.has_thinking_budget),
            "`thinking_token_budget` is not supported"
        );
        run_blocking(move || OutputFormat::for_chat(style, chat.tools.as_ref(), answer)).await
    }
}
