//! Checks a request's parameters against the ranges and limits that hold in every API.

use super::GenerateRequest;
use lorabay_text::TextProcessor;
use lorabay_types::proto::SamplingParams;
use lorabay_types::{Result, require};

const MAX_TOP_LOGPROBS: u32 = 20;
const MAX_STOP_TOKEN_IDS: usize = 256;
/// Each sequence has its own copy of `logit_bias` and `allowed_token_ids`.
const MAX_BIASED_TOKEN_IDS: usize = 1 << 20;

/// Runs the checks that need no adapter.
pub fn check_params(request: &GenerateRequest) -> Result<()> {
    let GenerateRequest { sampling_params, logit_bias, prompts, .. } = request;
    require!(!prompts.is_empty(), "the prompt is empty");
    check_sampling_params(sampling_params)?;
    require!(
        logit_bias.biases.values().all(|bias| bias.abs() <= 100.0),
        "each `logit_bias` must be from -100 to 100"
    );
    require!(
        request.max_new_tokens.is_none_or(|max| sampling_params.min_tokens as usize <= max),
        "`min_tokens` cannot exceed `max_tokens`"
    );
    require!(
        request.logprobs_params.num_top_logprobs <= MAX_TOP_LOGPROBS,
        "`logprobs`, `top_logprobs`, `prompt_logprobs` and `return_k_alternatives` must be at most {MAX_TOP_LOGPROBS}"
    );
    require!(
        request.stopping.stop_token_ids.len() <= MAX_STOP_TOKEN_IDS,
        "`stop_token_ids` has more than {MAX_STOP_TOKEN_IDS} ids"
    );
    let num_ids = logit_bias.biases.len() + logit_bias.allowed_token_ids.len();
    require!(
        (num_ids * prompts.len()).saturating_mul(request.n) <= MAX_BIASED_TOKEN_IDS,
        "`logit_bias` and `allowed_token_ids`, times the number of sequences, exceed {MAX_BIASED_TOKEN_IDS} ids"
    );
    Ok(())
}

fn check_sampling_params(params: &SamplingParams) -> Result<()> {
    require!(
        (0.0..f32::INFINITY).contains(&params.temperature),
        "`temperature` must be 0 or more, and finite"
    );
    require!(params.top_k != Some(0), "`top_k` must be above 0");
    for (name, mass) in [("top_p", params.top_p), ("typical_p", params.typical_p)] {
        require!(
            mass.is_none_or(|p| p > 0.0 && p <= 1.0),
            "`{name}` must be above 0 and at most 1"
        );
    }
    require!(params.min_p.is_none_or(|p| (0.0..=1.0).contains(&p)), "`min_p` must be from 0 to 1");
    let penalty = params.repetition_penalty.unwrap_or(1.0);
    require!(
        penalty > 0.0 && penalty.is_finite(),
        "`repetition_penalty` must be above 0, and finite"
    );
    for (name, penalty) in [
        ("frequency_penalty", params.frequency_penalty),
        ("presence_penalty", params.presence_penalty),
    ] {
        require!(penalty.abs() <= 2.0, "`{name}` must be from -2 to 2");
    }
    Ok(())
}

/// Checks the token ids that a request names against its adapter's vocabulary.
pub fn check_token_ids(request: &GenerateRequest, text_processor: &TextProcessor) -> Result<()> {
    let allowed_ids = &request.logit_bias.allowed_token_ids;
    text_processor.check_token_ids("`logit_bias`", request.logit_bias.biases.keys())?;
    text_processor.check_token_ids("`allowed_token_ids`", allowed_ids)?;
    text_processor.check_token_ids("`stop_token_ids`", &request.stopping.stop_token_ids)?;
    let config = &text_processor.generation_config;
    let may_come_first = |id: &u32| {
        !config.suppress_token_ids.contains(id) && !config.begin_suppress_token_ids.contains(id)
    };
    require!(
        allowed_ids.is_empty() || allowed_ids.iter().any(may_come_first),
        "the generation config suppresses every token in `allowed_token_ids`"
    );
    Ok(())
}
