//! The rules that hold in every dialect.

use super::Generation;
use super::prompt::Encoded;
use crate::App;
use crate::error::{Result, require};
use crate::proto::Scoring;
use crate::text::Vocabulary;

const MAX_ALTERNATIVES: u32 = 20;
const MAX_STOP_IDS: usize = 256;
/// Each output has its own copy of `logit_bias` and `allowed_token_ids`.
const MAX_LISTED_IDS: usize = 1 << 20;
/// Each output repeats its prompt's scores, and each takes about a kilobyte until it is sent.
const MAX_PROMPT_SCORES: usize = 1 << 19;
/// A reply that is not streamed holds every alternative of every token until its end.
const MAX_HELD_ALTERNATIVES: usize = 1 << 20;

pub fn settings(generation: &Generation) -> Result<()> {
    let Generation { sampling, listed, samples, prompts, .. } = generation;
    require!(!prompts.is_empty(), "the prompt is empty");
    require!(
        (0.0..f32::INFINITY).contains(&sampling.temperature),
        "`temperature` must be 0 or more, and finite"
    );
    require!(sampling.top_k != Some(0), "`top_k` must be above 0");
    for (name, share) in [("top_p", sampling.top_p), ("typical_p", sampling.typical_p)] {
        require!(
            share.is_none_or(|p| p > 0.0 && p <= 1.0),
            "`{name}` must be above 0 and at most 1"
        );
    }
    require!(
        sampling.min_p.is_none_or(|p| (0.0..=1.0).contains(&p)),
        "`min_p` must be from 0 to 1"
    );
    let penalty = sampling.repetition_penalty.unwrap_or(1.0);
    require!(
        penalty > 0.0 && penalty.is_finite(),
        "`repetition_penalty` must be above 0, and finite"
    );
    for (name, penalty) in [
        ("frequency_penalty", sampling.frequency_penalty),
        ("presence_penalty", sampling.presence_penalty),
    ] {
        require!(penalty.abs() <= 2.0, "`{name}` must be from -2 to 2");
    }
    require!(
        listed.biases.values().all(|bias| bias.abs() <= 100.0),
        "each `logit_bias` must be from -100 to 100"
    );
    require!(
        generation.max_new_tokens.is_none_or(|max| sampling.min_tokens as usize <= max),
        "`min_tokens` cannot exceed `max_tokens`"
    );
    require!(
        generation.scoring.alternatives <= MAX_ALTERNATIVES,
        "`logprobs`, `top_logprobs`, `prompt_logprobs` and `return_k_alternatives` must be at most {MAX_ALTERNATIVES}"
    );
    require!(
        generation.ending.stop_ids.len() <= MAX_STOP_IDS,
        "`stop_token_ids` has more than {MAX_STOP_IDS} ids"
    );
    let listed = listed.biases.len() + listed.allowed.len();
    require!(
        (listed * prompts.len()).saturating_mul(*samples) <= MAX_LISTED_IDS,
        "`logit_bias` and `allowed_token_ids`, times the number of outputs, exceed {MAX_LISTED_IDS} ids"
    );
    Ok(())
}

pub fn token_ids(
    Generation { listed, ending, .. }: &Generation,
    vocabulary: &Vocabulary,
) -> Result<()> {
    within(vocabulary, "`logit_bias`", listed.biases.keys())?;
    within(vocabulary, "`allowed_token_ids`", &listed.allowed)?;
    within(vocabulary, "`stop_token_ids`", &ending.stop_ids)
}

pub fn within<'a>(
    vocabulary: &Vocabulary,
    place: &str,
    ids: impl IntoIterator<Item = &'a u32>,
) -> Result<()> {
    let (largest, size) = (ids.into_iter().max().unwrap_or(&0), vocabulary.size);
    require!(*largest < size, "token {largest} in {place} is outside the vocabulary of {size}");
    Ok(())
}

pub fn prompt_scores(prompts: &[Encoded], samples: usize, scoring: Scoring) -> Result<()> {
    let tokens: usize = prompts.iter().map(|prompt| prompt.ids.len()).sum();
    let scores = tokens * samples * (1 + scoring.alternatives as usize);
    require!(
        !scoring.prompt || scores <= MAX_PROMPT_SCORES,
        "scoring the prompt takes {scores} log-probabilities, over all outputs and alternatives, but the limit is {MAX_PROMPT_SCORES}"
    );
    Ok(())
}

pub fn held_alternatives(count: usize) -> Result<()> {
    require!(
        count <= MAX_HELD_ALTERNATIVES,
        "the reply may have {count} alternatives, over all outputs and tokens, but the limit is {MAX_HELD_ALTERNATIVES} unless it is streamed"
    );
    Ok(())
}

/// Returns how many tokens may be generated. `prompt` is within `--max-input-length`.
pub fn new_tokens(app: &App, prompt: usize, wanted: Option<usize>) -> Result<usize> {
    let max_total = app.shard.max_total_tokens as usize;
    let new = wanted.unwrap_or(max_total - prompt);
    require!(
        new <= max_total - prompt,
        "{prompt} prompt tokens and {new} new ones exceed the limit of {max_total} (--max-total-tokens)"
    );
    Ok(new)
}
