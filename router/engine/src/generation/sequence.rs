//! One output, read token by token.

use super::token::DecodedToken;
use super::tokenized::TokenizedPrompt;
use lorabay_scheduler::{SchedulerRequest, TokenOutput};
use lorabay_text::{
    Detokenizer, OutputFormat, OutputParser, ParsedDelta, ReasoningFormat, StopStrings, TokenBytes,
    ToolCallDelta,
};
use lorabay_types::proto;
use std::sync::Arc;
use tokenizers::Tokenizer;

/// What ends an output before its limit.
#[derive(Default)]
pub struct StoppingCriteria {
    pub ignore_eos: bool,
    pub stop_strings: StopStrings,
    pub stop_token_ids: Vec<u32>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum FinishReason {
    Length,
    /// An end-of-sequence token, or one of the request's stop tokens.
    Eos,
    Stop,
}

pub struct Delta {
    pub token: DecodedToken,
    pub is_accepted_draft: bool,
    /// What this token releases of a chat's thought.
    pub reasoning: String,
    /// The answer that it releases, after stop strings and without tool calls.
    pub text: String,
    pub tool_calls: Vec<ToolCallDelta>,
    pub finish_reason: Option<FinishReason>,
}

/// How all outputs of a request are read.
pub(super) struct Reading {
    pub tokenizer: Arc<Tokenizer>,
    pub skips_special: bool,
    /// The special tokens that the format reads as text.
    pub marker_ids: Vec<u32>,
    /// A chat's reply stands on its own, where a completion continues its prompt.
    pub is_new_text: bool,
    pub ending: StoppingCriteria,
    /// The tokens that end an output wherever they come.
    pub final_ids: Vec<u32>,
    pub min_tokens: usize,
    pub format: OutputFormat,
}

impl Reading {
    fn detokenizer(&self, prompt: &[u32]) -> Detokenizer {
        let spelling = TokenBytes::new(self.tokenizer.clone());
        let is_blank = self.skips_special && prompt.iter().all(|id| spelling.is_special(*id));
        // The text must be what its grammar has seen, a leading space too.
        let is_start = (self.is_new_text || is_blank) && self.format.content_grammar.is_none();
        Detokenizer::new(spelling, is_start)
    }
}

pub struct Sequence {
    pub prompt: Arc<TokenizedPrompt>,
    /// `None` if it is greedy.
    pub seed: Option<u64>,
    pub num_cached_tokens: usize,
    pub num_generated_tokens: usize,
    /// Of the tokens in its drafts.
    pub num_accepted_draft_tokens: usize,
    pub num_rejected_draft_tokens: usize,
    pub parser: OutputParser,
    max_new_tokens: usize,
    prompt_scores: Vec<proto::Token>,
    reading: Arc<Reading>,
    detokenizer: Detokenizer,
    stops: StopStrings,
}

impl Sequence {
    pub(super) fn new(
        reading: Arc<Reading>,
        prompt: Arc<TokenizedPrompt>,
        request: &SchedulerRequest,
    ) -> Self {
        Self {
            seed: (request.sampling_params.temperature != 0.0)
                .then_some(request.sampling_params.seed),
            num_cached_tokens: 0,
            num_generated_tokens: 0,
            num_accepted_draft_tokens: 0,
            num_rejected_draft_tokens: 0,
            parser: reading.format.parser(),
            max_new_tokens: request.num_remaining_tokens,
            prompt_scores: Vec::new(),
            detokenizer: reading.detokenizer(&prompt.token_ids),
            stops: reading.ending.stop_strings.clone(),
            prompt,
            reading,
        }
    }

    pub fn is_at_limit(&self) -> bool {
        self.num_generated_tokens == self.max_new_tokens
    }

    /// With scores if the request asked for them. The first token never has one.
    pub fn prompt_tokens(&self) -> impl Iterator<Item = DecodedToken> {
        let mut detokenizer =
            Detokenizer::new(TokenBytes::new(self.reading.tokenizer.clone()), true);
        let last = self.prompt.token_ids.len() - 1;
        self.prompt.token_ids.iter().enumerate().map(move |(index, id)| {
            let score = index.checked_sub(1).and_then(|index| self.prompt_scores.get(index));
            let is_hidden = detokenizer.is_special(*id);
            DecodedToken::read(&mut detokenizer, *id, score, is_hidden, index == last).0
        })
    }

    pub(super) fn read(&mut self, generated: TokenOutput) -> Delta {
        let TokenOutput {
            token: score,
            is_last,
            is_accepted_draft: was_drafted,
            prompt_logprobs: prompt,
            admission,
            ..
        } = generated;
        self.num_generated_tokens += 1;
        self.num_accepted_draft_tokens += usize::from(was_drafted);
        self.num_rejected_draft_tokens += generated.num_rejected_draft_tokens;
        if self.num_generated_tokens == 1 {
            (self.num_cached_tokens, self.prompt_scores) = (admission.num_cached_tokens, prompt);
        }
        let (id, reading) = (score.id, self.reading.clone());
        let is_stop_id =
            !self.parser.is_in_tool_call() && reading.ending.stop_token_ids.contains(&id);
        let is_ending = is_stop_id || reading.final_ids.contains(&id);
        let is_skipped = reading.skips_special
            && self.detokenizer.is_special(id)
            && !reading.marker_ids.contains(&id);
        let is_hidden = is_skipped || (is_ending && !(is_stop_id && self.stops.include_in_output));
        let is_last = is_last || is_ending;
        let (token, added) =
            DecodedToken::read(&mut self.detokenizer, id, Some(&score), is_hidden, is_last);
        let mut parts = self.parser.push(added, is_last || is_hidden);
        if is_last {
            self.parser.finish(&mut parts, is_ending);
        }
        let ParsedDelta { reasoning, text, tool_calls: calls } = parts;
        let (mut text, stopped) = self.stop(text, (is_skipped && !is_ending).then_some(&token));
        let finish = match () {
            () if stopped => Some(FinishReason::Stop),
            () if is_ending => Some(FinishReason::Eos),
            () => is_last.then_some(FinishReason::Length),
        };
        if finish.is_some() || self.parser.is_in_tool_call() {
            text += &self.stops.flush();
        }
        Delta {
            token,
            is_accepted_draft: was_drafted,
            reasoning,
            text,
            tool_calls: calls,
            finish_reason: finish,
        }
    }

    /// The text that may go out, and whether a stop string has ended it.
    fn stop(&mut self, text: String, skipped: Option<&DecodedToken>) -> (String, bool) {
        if self.num_generated_tokens <= self.reading.min_tokens || self.parser.is_in_reasoning() {
            return (text, false);
        }
        // The answer's text never shows the tag that closes the thought.
        if let ReasoningFormat::Tags(thought) = self.reading.format.reasoning_format
            && self.parser.num_reasoning_tokens == self.num_generated_tokens
            && self.stops.contains(thought.tags()[1])
        {
            return (String::new(), true);
        }
        match (self.stops.push(&text), skipped) {
            ((text, false), Some(token)) => {
                let (more, stopped) = self.stops.push_skipped_token(&token.text);
                (text + &more, stopped)
            }
            (pushed, _) => pushed,
        }
    }
}

/// The indices of scored outputs, by their mean log-probability.
pub fn rank_by_mean_logprob(outputs: &[Vec<Delta>]) -> Vec<usize> {
    let mean = |pieces: &Vec<Delta>| {
        pieces.iter().filter_map(|piece| piece.token.logprob).sum::<f32>() / pieces.len() as f32
    };
    let (means, mut order): (Vec<_>, Vec<_>) = outputs.iter().map(mean).zip(0..).unzip();
    order.sort_by(|a: &usize, b: &usize| means[*b].total_cmp(&means[*a]));
    order
}
