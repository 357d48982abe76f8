//! vLLM's `/inference/v1/generate`: token ids in, and token ids out.

use crate::http::body::{JsonBody, RawBody};
use crate::http::errors::OpenAiError;
use crate::http::openai::logprobs::{logprob, take_top_logprobs};
use crate::http::openai::options::{
    AdapterFields, CommonGenerationFields, GenerationFields, RouteParams,
};
use crate::http::openai::response::{
    ChoiceBuilder, ChoiceExtras, CompletionResponse, ResponseOptions,
};
use axum::extract::State;
use axum::response::Response;
use lorabay_engine::{
    DecodedToken, Delta, Engine, FinishReason, GenerateRequest, Prompt, Sequence,
};
use lorabay_types::proto::logprobs_params::Mode;
use lorabay_types::{Result, require};
use serde::{Deserialize, Serialize};
use std::mem::take;
use std::sync::Arc;
use utoipa::ToSchema;

#[derive(ToSchema)]
#[schema(example = json!({"token_ids": [1, 2], "sampling_params": {"max_tokens": 16}}))]
#[expect(dead_code, reason = "it describes the body before `sampling_params` is flattened")]
struct TokensRequest {
    #[serde(flatten)]
    adapter_fields: AdapterFields,
    token_ids: Vec<u32>,
    sampling_params: Option<VllmSamplingParams>,
    cache_salt: Option<String>,
}

#[derive(ToSchema)]
#[expect(dead_code, reason = "it only describes the schema")]
#[schema(as = SamplingParams)]
struct VllmSamplingParams {
    /// By default, as many as fit in the context.
    max_tokens: Option<usize>,
    /// Returns each token's logprob, and this many top logprobs.
    logprobs: Option<u32>,
    #[serde(flatten)]
    options: GenerationFields,
}

#[derive(Deserialize, ToSchema)]
struct FlattenedRequest {
    token_ids: Vec<u32>,
    max_tokens: Option<usize>,
    logprobs: Option<u32>,
    #[serde(flatten)]
    common: CommonGenerationFields,
}

#[derive(Serialize, ToSchema)]
struct TokensChoice {
    index: usize,
    logprobs: Option<TokensLogprobs>,
    /// With `top_k`, `top_p` or `min_p`: for each token, the ids that it was sampled from.
    #[schema(value_type = Option<Vec<Vec<u32>>>)]
    sampling_mask: Option<Vec<Box<[u32]>>>,
    /// `stop` or `length`.
    finish_reason: Option<&'static str>,
    #[serde(flatten)]
    extras: ChoiceExtras,
}

#[derive(Serialize, ToSchema)]
struct TokensLogprobs {
    content: Vec<IdWithTopLogprobs>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = ScoredId)]
struct IdWithTopLogprobs {
    #[serde(flatten)]
    token: IdLogprob,
    top_logprobs: Vec<IdLogprob>,
}

#[derive(Serialize, ToSchema)]
struct IdLogprob {
    token_id: u32,
    logprob: f32,
}

/// Continues a list of token ids.
#[utoipa::path(post, path = "/inference/v1/generate", operation_id = "generate_tokens", tag = "Training", request_body = TokensRequest,
    responses((status = 200, body = CompletionResponse<TokensChoice>), (status = "4XX", body = OpenAiError), (status = "5XX", body = OpenAiError)))]
pub async fn generate(
    State(engine): State<Arc<Engine>>,
    body: RawBody,
) -> std::result::Result<Response, OpenAiError> {
    let (request, options, logprobs) = body.parse(translate).await?;
    let generation = engine.generate(request).await?;
    let choices = TokenChoices { logprobs, has_mask: generation.has_sampling_masks };
    Ok(options.send(&engine, generation, choices).await?)
}

/// Translates the request, and also returns how many top logprobs it asks for.
fn translate(
    engine: &Engine,
    mut body: JsonBody,
) -> Result<(GenerateRequest, ResponseOptions, Option<u32>)> {
    body.flatten("sampling_params")?;
    body.refuse(&["stream"])?;
    let FlattenedRequest { token_ids, max_tokens, logprobs, common } = body
        .deserialize()
        .map_err(|error| CommonGenerationFields::error_in(&body).unwrap_or(error))?;
    require!(max_tokens != Some(0), "`max_tokens` must be at least 1");
    let params = RouteParams {
        prompts: vec![Prompt::Tokens(token_ids)],
        max_tokens,
        logprobs,
        returns_only_ids: true,
    };
    let (mut request, mut options) = common.translate(engine, body, params)?;
    options.token_ids = true;
    if engine.config().generation.logprobs_mode.output(true) == Mode::Processed {
        request.logprobs_params.returns_sampling_mask = true;
        request.logprobs_params.mode = Mode::Processed.into();
    }
    Ok((request, options, logprobs))
}

struct TokenChoices {
    logprobs: Option<u32>,
    has_mask: bool,
}

impl ChoiceBuilder for TokenChoices {
    type Choice = TokensChoice;
    const ID_PREFIX: &str = "generate";
    const OBJECT: &str = "generation";
    const CHUNK_OBJECT: &str = "generation";
    const IS_CHAT: bool = false;

    fn choice(
        &mut self,
        index: usize,
        _: &Sequence,
        mut deltas: Vec<Delta>,
        extras: ChoiceExtras,
    ) -> TokensChoice {
        let finish = deltas.last().and_then(|delta| delta.finish_reason);
        let masks = deltas.iter_mut().map(|delta| take(&mut delta.token.sampling_mask));
        let sampling_mask = self.has_mask.then(|| masks.collect());
        let describe =
            |token: DecodedToken| IdLogprob { token_id: token.id, logprob: logprob(&token) };
        let logprobs = self.logprobs.map(|count| {
            let entry = |Delta { mut token, .. }| IdWithTopLogprobs {
                top_logprobs: take_top_logprobs(&mut token, count).map(describe).collect(),
                token: describe(token),
            };
            TokensLogprobs { content: deltas.into_iter().map(entry).collect() }
        });
        let finish_reason =
            finish.map(|finish| if finish == FinishReason::Length { "length" } else { "stop" });
        TokensChoice { index, logprobs, sampling_mask, finish_reason, extras }
    }
}
