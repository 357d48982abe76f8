//! Turns the tokens of one sequence into text, reasoning and tool calls, and decides when it stops.

use super::token::DecodedToken;
use crate::inputs::TokenizedPrompt;
use lorabay_scheduler::{SchedulerRequest, TokenOutput};
use lorabay_text::{
    Detokenizer, OutputFormat, OutputParser, ParsedDelta, ReasoningFormat, StopStrings, TokenBytes,
    Tokenizer, ToolCallDelta,
};
use lorabay_types::proto;
use std::sync::Arc;

/// What ends a sequence before it reaches `max_new_tokens`.
#[derive(Default)]
pub struct StoppingCriteria {
    pub ignore_eos: bool,
    pub stop_strings: StopStrings,
    pub stop_token_ids: Vec<u32>,
    /// A sequence that is still reasoning after more tokens than this ends as at its length limit.
    pub max_reasoning_tokens: Option<usize>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum FinishReason {
    Length,
    /// The model generated an EOS token, or one of the request's stop tokens.
    Eos,
    /// The text reached a stop string.
    Stop,
}

/// What one token adds to a sequence.
pub struct Delta {
    pub token: DecodedToken,
    pub is_accepted_draft: bool,
    /// The reasoning that this token releases.
    pub reasoning: String,
    /// The content that this token releases, with stop strings applied and tool calls removed.
    pub text: String,
    pub tool_calls: Vec<ToolCallDelta>,
    pub finish_reason: Option<FinishReason>,
}

/// How all sequences of a request are detokenized, parsed and stopped.
pub(super) struct OutputConfig {
    pub tokenizer: Arc<Tokenizer>,
    pub skip_special_tokens: bool,
    /// The special tokens that the output parser must see as text.
    pub marker_token_ids: Vec<u32>,
    /// Whether the output is a new text, as in a chat, or continues its prompt, as in a completion.
    pub starts_new_text: bool,
    pub stopping: StoppingCriteria,
    /// The tokens that end a sequence wherever they appear.
    pub eos_token_ids: Vec<u32>,
    pub min_tokens: usize,
    pub format: OutputFormat,
}

impl OutputConfig {
    fn detokenizer(&self, prompt: &[u32]) -> Detokenizer {
        let token_bytes = TokenBytes::new(self.tokenizer.clone());
        let is_prompt_blank =
            self.skip_special_tokens && prompt.iter().all(|id| token_bytes.is_special(*id));
        // The text must be exactly what its grammar has matched, including a leading space.
        let has_grammar = self.format.content_grammar.is_some();
        let is_start_of_text = (self.starts_new_text || is_prompt_blank) && !has_grammar;
        Detokenizer::new(token_bytes, is_start_of_text)
    }
}

/// One of the `n` sequences that are generated from a prompt.
pub struct Sequence {
    pub prompt: Arc<TokenizedPrompt>,
    /// This is `None` if decoding is greedy.
    pub seed: Option<u64>,
    pub num_cached_tokens: usize,
    pub num_generated_tokens: usize,
    pub num_accepted_draft_tokens: usize,
    pub num_rejected_draft_tokens: usize,
    pub parser: OutputParser,
    max_new_tokens: usize,
    prompt_logprobs: Vec<proto::Token>,
    config: Arc<OutputConfig>,
    detokenizer: Detokenizer,
    stop_strings: StopStrings,
}

impl Sequence {
    pub(super) fn new(
        config: Arc<OutputConfig>,
        prompt: Arc<TokenizedPrompt>,
        request: &SchedulerRequest,
    ) -> Self {
        let sampling = &request.sampling_params;
        Self {
            seed: (sampling.temperature != 0.0).then_some(sampling.seed),
            num_cached_tokens: 0,
            num_generated_tokens: 0,
            num_accepted_draft_tokens: 0,
            num_rejected_draft_tokens: 0,
            parser: config.format.parser(),
            max_new_tokens: request.num_remaining_tokens,
            prompt_logprobs: Vec::new(),
            detokenizer: config.detokenizer(&prompt.token_ids),
            stop_strings: config.stopping.stop_strings.clone(),
            prompt,
            config,
        }
    }

    pub fn has_reached_max_tokens(&self) -> bool {
        self.num_generated_tokens == self.max_new_tokens
    }

    /// Returns the stop string that has ended the sequence, if one has.
    pub fn matched_stop_string(&self) -> Option<&str> {
        self.stop_strings.matched()
    }

    /// Decodes the prompt's tokens, with their logprobs if the request asked for them. The first
    /// token never has a logprob.
    pub fn prompt_tokens(&self) -> impl Iterator<Item = DecodedToken> {
        let token_bytes = TokenBytes::new(self.config.tokenizer.clone());
        let mut detokenizer = Detokenizer::new(token_bytes, true);
        let last = self.prompt.token_ids.len() - 1;
        self.prompt.token_ids.iter().enumerate().map(move |(index, id)| {
            let logprobs = index.checked_sub(1).and_then(|index| self.prompt_logprobs.get(index));
            let is_hidden = detokenizer.is_special(*id);
            DecodedToken::decode(&mut detokenizer, *id, logprobs, is_hidden, index == last).0
        })
    }

    /// Detokenizes and parses the sequence's next token, and checks the stopping criteria.
    pub(super) fn process_output(&mut self, output: TokenOutput) -> Delta {
        self.num_generated_tokens += 1;
        self.num_accepted_draft_tokens += usize::from(output.is_accepted_draft);
        self.num_rejected_draft_tokens += output.num_rejected_draft_tokens;
        if self.num_generated_tokens == 1 {
            self.num_cached_tokens = output.admission.num_cached_tokens;
            self.prompt_logprobs = output.prompt_logprobs;
        }

        let id = output.token.id;
        let config = &self.config;
        let is_stop_token =
            !self.parser.is_in_tool_call() && config.stopping.stop_token_ids.contains(&id);
        let is_eos = is_stop_token || config.eos_token_ids.contains(&id);
        let is_skipped = config.skip_special_tokens
            && self.detokenizer.is_special(id)
            && !config.marker_token_ids.contains(&id);
        let is_shown_stop_token = is_stop_token && self.stop_strings.include_in_output;
        let is_hidden = is_skipped || (is_eos && !is_shown_stop_token);
        let is_last = output.is_last || is_eos;

        let (token, new_text) = DecodedToken::decode(
            &mut self.detokenizer,
            id,
            Some(&output.token),
            is_hidden,
            is_last,
        );
        let mut parsed = self.parser.push(new_text, is_last || is_hidden);
        let is_last = is_last || self.has_exceeded_reasoning_limit();
        if is_last {
            self.parser.finish(&mut parsed, is_eos);
        }
        let ParsedDelta { reasoning, text, tool_calls } = parsed;

        let skipped_token = (is_skipped && !is_eos).then_some(&token);
        let (mut text, is_stopped) = self.apply_stop_strings(text, skipped_token);
        let finish_reason = if is_stopped {
            Some(FinishReason::Stop)
        } else if is_eos {
            Some(FinishReason::Eos)
        } else {
            is_last.then_some(FinishReason::Length)
        };
        if finish_reason.is_some() || self.parser.is_in_tool_call() {
            text += &self.stop_strings.flush();
        }
        let is_accepted_draft = output.is_accepted_draft;
        Delta { token, is_accepted_draft, reasoning, text, tool_calls, finish_reason }
    }

    fn has_exceeded_reasoning_limit(&self) -> bool {
        let limit = self.config.stopping.max_reasoning_tokens;
        self.parser.is_in_reasoning()
            && limit.is_some_and(|limit| self.parser.num_reasoning_tokens > limit)
    }

    /// Returns the text that may be sent, and whether a stop string has ended the sequence.
    fn apply_stop_strings(
        &mut self,
        text: String,
        skipped_token: Option<&DecodedToken>,
    ) -> (String, bool) {
        if self.num_generated_tokens <= self.config.min_tokens || self.parser.is_in_reasoning() {
            return (text, false);
        }
        // The tag that closes the reasoning may be a stop string, but is never part of the content.
        if let ReasoningFormat::Tags(reasoning_tags) = self.config.format.reasoning_format
            && self.parser.num_reasoning_tokens == self.num_generated_tokens
            && self.stop_strings.match_tag(reasoning_tags.tags()[1])
        {
            return (String::new(), true);
        }
        let (text, is_stopped) = self.stop_strings.push(&text);
        match skipped_token {
            Some(token) if !is_stopped => {
                let (released, is_stopped) = self.stop_strings.push_skipped_token(&token.text);
                (text + &released, is_stopped)
            }
            _ => (text, is_stopped),
        }
    }
}

/// Returns the indices of the outputs, from the highest mean logprob to the lowest.
pub fn rank_by_mean_logprob(outputs: &[Vec<Delta>]) -> Vec<usize> {
    let mean_logprob = |deltas: &Vec<Delta>| {
        deltas.iter().filter_map(|delta| delta.token.logprob).sum::<f32>() / deltas.len() as f32
    };
    let means: Vec<f32> = outputs.iter().map(mean_logprob).collect();
    let mut order: Vec<usize> = (0..outputs.len()).collect();
    order.sort_by(|a, b| means[*b].total_cmp(&means[*a]));
    order
}
