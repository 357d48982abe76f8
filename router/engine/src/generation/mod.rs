//! Text generation. Every API translates its request into a [`GenerateRequest`]. Validation turns
//! that into a [`ValidRequest`], which is submitted and read as a [`GenerationStream`].

mod attributes;
mod params;
mod sampling;
mod sequence;
mod stream;
mod structured_output;
mod token;
mod validation;

pub use attributes::record_request_attributes;
pub use params::check_params;
pub use sampling::{LogitBias, UnsetSamplingParams};
pub use sequence::{Delta, FinishReason, Sequence, StoppingCriteria, rank_by_mean_logprob};
pub use stream::GenerationStream;
pub use token::DecodedToken;
pub use validation::{ValidRequest, Validator};

use crate::inputs::{Prompt, TokenizeOptions};
use crate::resolver::AdapterSelector;
use crate::submission::{OutputKind, RequestShape};
use lorabay_text::Grammar;
use lorabay_types::proto::{LogprobsParams, SamplingParams};
use std::sync::Arc;

#[derive(Default)]
pub struct GenerateRequest {
    pub selector: AdapterSelector,
    pub prompts: Vec<Prompt>,
    pub tokenize_options: TokenizeOptions,
    /// The number of sequences for each prompt.
    pub n: usize,
    /// The seed of each prompt's first sequence. The other sequences count up from it.
    pub seed: Option<u64>,
    /// This is at least one. Without it, a sequence may fill the context.
    pub max_new_tokens: Option<usize>,
    /// Lowers `max_new_tokens` to fit a long prompt. It is set where that is a route's default.
    pub clamp_max_new_tokens: bool,
    /// The response drops the one token that each sequence samples, so that token is not billed.
    pub is_prompt_only: bool,
    pub stopping: StoppingCriteria,
    pub skip_special_tokens: bool,
    pub sampling_params: SamplingParams,
    pub unset: UnsetSamplingParams,
    pub logit_bias: LogitBias,
    /// Its `returns_sampling_mask` has an effect only if a filter such as `top_k` is on.
    pub logprobs_params: LogprobsParams,
    pub grammar: Option<Grammar>,
    /// The predicted output, from which speculative decoding takes draft tokens.
    pub prediction: String,
    /// Only requests with equal salts share cached prefixes.
    pub cache_salt: Option<Arc<str>>,
    /// Without streaming, the whole response is buffered, and must fit in the memory budget.
    pub stream: bool,
}

impl GenerateRequest {
    pub(crate) fn shape(&self) -> RequestShape {
        let output = match self.max_new_tokens {
            _ if self.is_prompt_only => OutputKind::NoTokens,
            Some(_) => OutputKind::Bounded,
            None => OutputKind::OpenEnded,
        };
        RequestShape { n: self.n, output }
    }
}
