//! Turns a [`GenerateRequest`] into a [`ValidRequest`], which the scheduler can run as it is.

use super::params::check_token_ids;
use super::sampling::{SeedGenerator, is_filtered, resolve_sampling_params};
use super::sequence::OutputConfig;
use super::structured_output::{CompiledGrammar, compile_output_format};
use super::{GenerateRequest, Sequence, StoppingCriteria};
use crate::config::EngineConfig;
use crate::info::EngineInfo;
use crate::inputs::{ContextLimits, InputProcessor, Prompt, TokenizedPrompt};
use crate::memory::{BYTES_PER_BUFFERED_TOKEN, MemoryReservation};
use crate::request_context::RequestContext;
use lorabay_scheduler::{GrammarBitmask, SchedulerRequest};
use lorabay_text::{
    Conversation, Grammar, GrammarCompiler, GrammarMatcher, OutputFormat, ReasoningFormat,
    TemplateFormat, TextProcessor, marker_tokens,
};
use lorabay_types::proto::{LogprobsParams, SamplingParams};
use lorabay_types::{Requester, Result, Work, require};
use std::path::Path;
use std::sync::Arc;
use tracing::{Instrument, info_span};

/// Each sequence repeats the logprobs of its prompt.
const MAX_PROMPT_LOGPROBS: usize = 1 << 19;
const MAX_BUFFERED_TOP_LOGPROBS: usize = 1 << 20;

/// A request that has passed every check, with its prompts tokenized and its grammar compiled.
pub struct ValidRequest {
    /// The `n` sequences of each prompt, prompt by prompt.
    pub sequences: Vec<Sequence>,
    /// What the scheduler gets for each of those sequences.
    pub scheduler_requests: Vec<SchedulerRequest>,
    pub n: usize,
    pub grammar_matcher: Option<GrammarMatcher>,
    pub has_sampling_masks: bool,
    /// This covers the prompts' logprobs, and the copies of their image features.
    pub prompt_memory: MemoryReservation,
}

/// Validates generation requests against their adapters and the server's limits.
pub struct Validator {
    input_processor: Arc<InputProcessor>,
    grammar_compiler: GrammarCompiler,
    seeds: SeedGenerator,
    limits: ContextLimits,
    separates_reasoning: bool,
}

/// The parameters that decide how long a response may be.
struct LengthParams {
    n: usize,
    max_new_tokens: Option<usize>,
    clamp_max_new_tokens: bool,
    num_top_logprobs: usize,
    stream: bool,
}

/// The parts of a scheduler request that all sequences of a request share.
struct SequenceTemplate {
    n: usize,
    seed: Option<u64>,
    sampling_params: SamplingParams,
    logprobs_params: LogprobsParams,
    predicted_token_ids: Arc<[u32]>,
    grammar: Option<CompiledGrammar>,
    output_config: Arc<OutputConfig>,
}

impl Validator {
    pub fn new(
        config: &EngineConfig,
        info: &EngineInfo,
        python: &Path,
        input_processor: Arc<InputProcessor>,
    ) -> Self {
        Self {
            input_processor,
            grammar_compiler: GrammarCompiler::new(python.into(), marker_tokens()),
            seeds: SeedGenerator::new(config.generation.seed),
            limits: info.generation_limits(),
            separates_reasoning: config.chat.separates_reasoning(),
        }
    }

    /// Runs the checks that need the adapter. The request must have passed `check_params`.
    pub async fn validate(
        &self,
        request: GenerateRequest,
        context: &RequestContext,
    ) -> Result<ValidRequest> {
        let text_processor = &context.text_processor;
        let requester = context.requester();
        context.check_supports_generation()?;
        check_token_ids(&request, text_processor)?;
        let sampling_params = resolve_sampling_params(&request, text_processor);
        let logprobs_params = LogprobsParams {
            returns_sampling_mask: request.logprobs_params.returns_sampling_mask
                && is_filtered(&sampling_params),
            ..request.logprobs_params
        };
        let length_params = LengthParams::of(&request);

        // Tokenize the prompts, and fit the response into the context and the memory budget.
        let chat = match &request.prompts[..] {
            [Prompt::Chat(chat)] => Some(chat.clone()),
            _ => None,
        };
        let (prompts, template_format) = self
            .input_processor
            .tokenize(request.prompts, request.tokenize_options, self.limits, context)
            .instrument(info_span!("tokenize"))
            .await?;
        let max_new_tokens = self.max_new_tokens(&length_params, &prompts)?;
        let num_prompt_logprobs = count_prompt_logprobs(&prompts, request.n, &logprobs_params)?;
        let predicted_token_ids = self
            .input_processor
            .tokenize_prediction(request.prediction, max_new_tokens[0], context)
            .await?;

        // Work out the format of the output, and compile its grammar.
        let starts_new_text = chat.as_ref().is_some_and(|chat| !chat.continue_final_message);
        let format =
            self.output_format(requester, request.grammar, chat.zip(template_format)).await?;
        require!(
            request.logit_bias.allowed_token_ids.is_empty() || !format.has_grammar(),
            "`allowed_token_ids` cannot be combined with structured output or tools"
        );
        let text_processor =
            text_processor.clone().with_eos_tokens(format.reasoning_format.eos_tokens());
        let (format, grammar) =
            compile_output_format(requester, format, &self.grammar_compiler, &text_processor)
                .await?;
        let prompt_memory =
            self.reserve_memory(requester, &prompts, request.n, num_prompt_logprobs).await?;

        let has_grammar = grammar.is_some();
        let stop = StopConditions::new(request.stopping, &format, has_grammar, &text_processor);
        let output_config = OutputConfig {
            tokenizer: text_processor.tokenizer.clone(),
            skip_special_tokens: request.skip_special_tokens,
            marker_token_ids: marker_token_ids(&format, has_grammar, &text_processor),
            starts_new_text,
            stopping: stop.criteria,
            eos_token_ids: stop.eos_token_ids,
            min_tokens: sampling_params.min_tokens as usize,
            format,
        };
        let template = SequenceTemplate {
            n: request.n,
            seed: request.seed,
            sampling_params: SamplingParams { stop_token_ids: stop.all_ids, ..sampling_params },
            logprobs_params,
            predicted_token_ids,
            grammar,
            output_config: Arc::new(output_config),
        };
        self.build_sequences(template, prompts, max_new_tokens, prompt_memory, context)
    }

    /// Returns how many tokens each prompt's sequences may generate.
    fn max_new_tokens(
        &self,
        params: &LengthParams,
        prompts: &[TokenizedPrompt],
    ) -> Result<Vec<usize>> {
        let requested = params.max_new_tokens.unwrap_or(usize::MAX);
        let clamp = params.clamp_max_new_tokens || params.max_new_tokens.is_none();
        // A buffered response whose length the request left open shrinks to what memory allows.
        let cap = match params.max_new_tokens {
            None if !params.stream => self.max_buffered_tokens(params, prompts.len()),
            _ => usize::MAX,
        };
        let mut lengths = Vec::new();
        for prompt in prompts {
            let length = self.limits.max_new_tokens(prompt.token_ids.len(), requested, clamp)?;
            lengths.push(length.min(cap));
        }
        if !params.stream {
            let count = lengths.iter().sum::<usize>() * params.n * params.num_top_logprobs;
            require!(
                count <= MAX_BUFFERED_TOP_LOGPROBS,
                "the response may have {count} top logprobs, over all sequences and tokens, but the limit is {MAX_BUFFERED_TOP_LOGPROBS} unless it is streamed"
            );
        }
        Ok(lengths)
    }

    /// Returns how many tokens of each sequence a buffered response has room for.
    fn max_buffered_tokens(&self, params: &LengthParams, num_prompts: usize) -> usize {
        // This is half of the largest reservation, as others hold memory too, and a token with a
        // long text takes more than the estimate.
        let num_bytes = self.input_processor.memory.max_reservation() / 2;
        let by_memory = num_bytes / BYTES_PER_BUFFERED_TOKEN / (1 + params.num_top_logprobs);
        let by_logprobs = MAX_BUFFERED_TOP_LOGPROBS.checked_div(params.num_top_logprobs);
        let num_tokens = by_memory.min(by_logprobs.unwrap_or(usize::MAX));
        (num_tokens / (params.n * num_prompts)).max(1)
    }

    async fn output_format(
        &self,
        requester: Requester,
        grammar: Option<Grammar>,
        chat: Option<(Arc<Conversation>, TemplateFormat)>,
    ) -> Result<OutputFormat> {
        let Some((chat, mut format)) = chat else { return Ok(OutputFormat::plain(grammar)) };
        if !self.separates_reasoning {
            format.reasoning_format = format.reasoning_format.without_reasoning();
        }
        require!(
            !(format.reasoning_format.may_reason() && chat.has_thinking_budget),
            "`thinking_token_budget` is not supported"
        );
        let work = if chat.tools.is_some() { Work::Grammar } else { chat.work() };
        work.run(requester, move || OutputFormat::for_chat(format, chat.tools.as_ref(), grammar))
            .await
    }

    async fn reserve_memory(
        &self,
        requester: Requester,
        prompts: &[TokenizedPrompt],
        n: usize,
        num_prompt_logprobs: usize,
    ) -> Result<MemoryReservation> {
        let images = prompts.iter().flat_map(|prompt| &prompt.images);
        let feature_bytes: usize = images.map(|image| image.features.len()).sum();
        let logprob_bytes = num_prompt_logprobs * BYTES_PER_BUFFERED_TOKEN;
        let may_wait = feature_bytes == 0;
        let mut memory =
            self.input_processor.memory.reserve_or_fail(requester, logprob_bytes, may_wait).await?;
        // The shard gets a copy of the features for each sequence.
        memory.grow(feature_bytes.saturating_mul(n - 1))?;
        Ok(memory)
    }

    fn build_sequences(
        &self,
        template: SequenceTemplate,
        prompts: Vec<TokenizedPrompt>,
        max_new_tokens: Vec<usize>,
        prompt_memory: MemoryReservation,
        context: &RequestContext,
    ) -> Result<ValidRequest> {
        let output_config = &template.output_config;
        let mut sequences = Vec::new();
        let mut scheduler_requests = Vec::new();
        for (prompt, max_new_tokens) in prompts.into_iter().map(Arc::new).zip(max_new_tokens) {
            let prompt_request = context.scheduler_request(&prompt)?;
            for index in 0..template.n {
                let seed = match template.seed {
                    Some(seed) => seed.wrapping_add(index as u64),
                    None => self.seeds.next(),
                };
                let grammar_bitmask = match &template.grammar {
                    Some(grammar) => GrammarBitmask::Ready(grammar.first_token_bitmask.clone()),
                    None => GrammarBitmask::Unconstrained,
                };
                let request = SchedulerRequest {
                    num_remaining_tokens: max_new_tokens,
                    eos_token_ids: output_config.eos_token_ids.clone(),
                    sampling_params: SamplingParams {
                        seed,
                        num_prompt_tokens: prompt.token_ids.len() as u32,
                        ..template.sampling_params.clone()
                    },
                    logprobs_params: template.logprobs_params,
                    grammar_bitmask,
                    predicted_token_ids: template.predicted_token_ids.clone(),
                    ..prompt_request.clone()
                };
                sequences.push(Sequence::new(output_config.clone(), prompt.clone(), &request));
                scheduler_requests.push(request);
            }
        }
        Ok(ValidRequest {
            sequences,
            scheduler_requests,
            n: template.n,
            grammar_matcher: template.grammar.map(|grammar| grammar.matcher),
            has_sampling_masks: template.logprobs_params.returns_sampling_mask,
            prompt_memory,
        })
    }
}

impl LengthParams {
    fn of(request: &GenerateRequest) -> Self {
        Self {
            n: request.n,
            max_new_tokens: request.max_new_tokens,
            clamp_max_new_tokens: request.clamp_max_new_tokens,
            num_top_logprobs: request.logprobs_params.num_top_logprobs as usize,
            stream: request.stream,
        }
    }
}

/// What ends a request's sequences, once its output format is taken into account.
struct StopConditions {
    criteria: StoppingCriteria,
    /// The tokens that end a sequence wherever they appear.
    eos_token_ids: Vec<u32>,
    /// The EOS tokens and the stop tokens together, which `min_tokens` suppresses.
    all_ids: Vec<u32>,
}

impl StopConditions {
    fn new(
        requested: StoppingCriteria,
        format: &OutputFormat,
        has_grammar: bool,
        text_processor: &TextProcessor,
    ) -> Self {
        // Structured output must be valid, so it ends only where its grammar does.
        let criteria = if format.is_unconstrained() {
            requested
        } else {
            let max_reasoning_tokens = requested.max_reasoning_tokens;
            StoppingCriteria { max_reasoning_tokens, ..StoppingCriteria::default() }
        };
        // A finished grammar allows nothing but EOS.
        let ignore_eos = criteria.ignore_eos && !has_grammar;
        let eos_ids = if ignore_eos { &[][..] } else { &text_processor.eos_token_ids };
        let all_ids = [eos_ids, &criteria.stop_token_ids].concat();
        // Only the output parser can tell whether a stop token is part of a tool call.
        let eos_token_ids =
            if format.has_tool_calls() { eos_ids.to_vec() } else { all_ids.clone() };
        Self { criteria, eos_token_ids, all_ids }
    }
}

/// Returns the special tokens that the output parser must see as text.
fn marker_token_ids(
    format: &OutputFormat,
    has_grammar: bool,
    text_processor: &TextProcessor,
) -> Vec<u32> {
    if !has_grammar && matches!(format.reasoning_format, ReasoningFormat::Plain) {
        return Vec::new();
    }
    marker_tokens().iter().filter_map(|text| text_processor.tokenizer.token_to_id(text)).collect()
}

/// Returns how many prompt logprobs the response will have, over all its sequences.
fn count_prompt_logprobs(
    prompts: &[TokenizedPrompt],
    n: usize,
    params: &LogprobsParams,
) -> Result<usize> {
    if !params.prompt_logprobs {
        return Ok(0);
    }
    let num_tokens: usize = prompts.iter().map(|prompt| prompt.token_ids.len()).sum();
    let count = num_tokens * n * (1 + params.num_top_logprobs as usize);
    require!(
        count <= MAX_PROMPT_LOGPROBS,
        "the response would have {count} prompt logprobs, over all sequences and top logprobs, but the limit is {MAX_PROMPT_LOGPROBS}"
    );
    Ok(count)
}
