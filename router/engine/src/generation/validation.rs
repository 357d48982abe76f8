//! The rules that hold in every dialect.

use super::GenerateRequest;
use crate::memory::BYTES_PER_HELD_TOKEN;
use lorabay_text::TextProcessor;
use lorabay_types::{Result, require};

const MAX_ALTERNATIVES: u32 = 20;
const MAX_STOP_IDS: usize = 256;
/// Each output has its own copy of `logit_bias` and `allowed_token_ids`.
const MAX_LISTED_IDS: usize = 1 << 20;
/// Each output repeats its prompt's scores.
const MAX_PROMPT_SCORES: usize = 1 << 19;
const MAX_HELD_ALTERNATIVES: usize = 1 << 20;

pub fn settings(generation: &GenerateRequest) -> Result<()> {
    let GenerateRequest {
        sampling_params: sampling, logit_bias: listed, n: samples, prompts, ..
    } = generation;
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
        generation.logprobs_params.num_top_logprobs <= MAX_ALTERNATIVES,
        "`logprobs`, `top_logprobs`, `prompt_logprobs` and `return_k_alternatives` must be at most {MAX_ALTERNATIVES}"
    );
    require!(
        generation.stopping.stop_token_ids.len() <= MAX_STOP_IDS,
        "`stop_token_ids` has more than {MAX_STOP_IDS} ids"
    );
    let listed = listed.biases.len() + listed.allowed_token_ids.len();
    require!(
        (listed * prompts.len()).saturating_mul(*samples) <= MAX_LISTED_IDS,
        "`logit_bias` and `allowed_token_ids`, times the number of outputs, exceed {MAX_LISTED_IDS} ids"
    );
    Ok(())
}

pub fn token_ids(
    GenerateRequest { logit_bias: listed, stopping: ending, .. }: &GenerateRequest,
    vocabulary: &TextProcessor,
) -> Result<()> {
    vocabulary.check_token_ids("`logit_bias`", listed.biases.keys())?;
    vocabulary.check_token_ids("`allowed_token_ids`", &listed.allowed_token_ids)?;
    vocabulary.check_token_ids("`stop_token_ids`", &ending.stop_token_ids)?;
    let config = &vocabulary.generation_config;
    let may_begin = |id: &u32| {
        !config.suppress_token_ids.contains(id) && !config.begin_suppress_token_ids.contains(id)
    };
    require!(
        listed.allowed_token_ids.is_empty() || listed.allowed_token_ids.iter().any(may_begin),
        "the generation config suppresses every token in `allowed_token_ids`"
    );
    Ok(())
}

/// Returns how many the reply will have. `tokens` are those of all its prompts.
pub fn prompt_scores(
    GenerateRequest { n: samples, logprobs_params: scoring, .. }: &GenerateRequest,
    tokens: usize,
) -> Result<usize> {
    let scores = if scoring.prompt_logprobs {
        tokens * samples * (1 + scoring.num_top_logprobs as usize)
    } else {
        0
    };
    require!(
        scores <= MAX_PROMPT_SCORES,
        "scoring the prompt takes {scores} log-probabilities, over all outputs and alternatives, but the limit is {MAX_PROMPT_SCORES}"
    );
    Ok(scores)
}

/// A reply that is not streamed is held until its end. `limits` are the new tokens for each prompt.
/// Unless the request chose them, they shrink to what `memory` and the alternatives allow.
pub fn held_reply(generation: &GenerateRequest, limits: &mut [usize], memory: usize) -> Result<()> {
    if generation.stream {
        return Ok(());
    }
    let (samples, alternatives) =
        (generation.n, generation.logprobs_params.num_top_logprobs as usize);
    if generation.max_new_tokens.is_none() {
        let tokens = memory / BYTES_PER_HELD_TOKEN / (1 + alternatives);
        let tokens = MAX_HELD_ALTERNATIVES.checked_div(alternatives).unwrap_or(tokens).min(tokens);
        let each = (tokens / (samples * limits.len())).max(1);
        limits.iter_mut().for_each(|limit| *limit = each.min(*limit));
    }
    let count = limits.iter().sum::<usize>() * samples * alternatives;
    require!(
        count <= MAX_HELD_ALTERNATIVES,
        "the reply may have {count} alternatives, over all outputs and tokens, but the limit is {MAX_HELD_ALTERNATIVES} unless it is streamed"
    );
    Ok(())
}
