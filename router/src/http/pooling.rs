//! The request and response handling that the pooling routes of OpenAI, vLLM and LoRAX share.

use super::body::JsonBody;
use super::openai::{AdapterFields, ChatFields};
use super::response::{AdapterVersionFields, json_response, model_headers};
use axum::response::{IntoResponse, Response};
use lorabay_engine::{
    AdapterSelector, Engine, PoolingInput, PoolingOptions, PoolingOutput, PoolingRequest,
    PoolingResponse, Truncation, TruncationSide,
};
use lorabay_types::{Error, ErrorKind, Result, require, unix_time};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use utoipa::ToSchema;

/// The fields that all of OpenAI's and vLLM's pooling requests have.
#[derive(Deserialize, ToSchema)]
#[schema(as = PoolingOptions)]
pub struct CommonPoolingFields {
    #[serde(flatten)]
    adapter_fields: AdapterFields,
    /// Truncates each text to this many tokens, or with -1 to the model's limit. Without it, a text
    /// that is too long is refused.
    truncate_prompt_tokens: Option<i64>,
    /// The side to truncate. It defaults to the tokenizer's setting, which is usually `right`.
    truncation_side: Option<TruncationSide>,
    /// By default true, except for `messages`.
    add_special_tokens: Option<bool>,
    /// Selects one of the prompts in the model's sentence-transformers config.
    prompt_name: Option<String>,
    /// Only requests with equal salts share cached prefixes.
    cache_salt: Option<String>,
}

/// A request has either `input` or `messages`.
#[derive(Deserialize, ToSchema)]
#[schema(as = Inputs)]
pub struct InputFields {
    input: Option<Texts>,
    /// A conversation. It allows the other prompt fields of `/v1/chat/completions`, such as
    /// `tools`.
    #[schema(value_type = Option<Vec<Object>>)]
    messages: Option<serde::de::IgnoredAny>,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string, a list of token ids, or a list of either")]
enum Texts {
    Text(String),
    List(Vec<String>),
    Tokens(Vec<u32>),
    TokenLists(Vec<Vec<u32>>),
}

/// The fields that every pooling response has besides its results.
#[derive(Serialize, ToSchema)]
#[schema(as = Envelope)]
pub struct ResponseMetadata {
    id: String,
    object: &'static str,
    created: u64,
    model: String,
    usage: PoolingUsage,
    #[serde(flatten)]
    adapter_version: AdapterVersionFields,
}

#[derive(Serialize, ToSchema)]
struct PoolingUsage {
    prompt_tokens: usize,
    total_tokens: usize,
    /// The prompt tokens that came from the prefix cache.
    cached_tokens: usize,
}

#[derive(Serialize, ToSchema)]
#[schema(as = List)]
pub struct ListResponse<T> {
    #[serde(flatten)]
    pub metadata: ResponseMetadata,
    pub data: Vec<T>,
}

/// A pooling request as its body describes it, before its adapter is resolved.
pub struct ParsedPooling {
    selector: AdapterSelector,
    options: PoolingOptions,
    prompt_name: Option<String>,
    response_id: String,
}

/// A pooling request whose adapter is resolved.
pub struct ResolvedPooling {
    pub pooling: PoolingRequest,
    pub prompt_name: Option<String>,
    response_id: String,
}

impl CommonPoolingFields {
    /// Finds the flattened field that made a request fail to deserialize, if it is among these
    /// fields or among those of `Part`.
    pub fn error_in<Part: DeserializeOwned>(body: &JsonBody) -> Option<Error> {
        body.error_in::<AdapterFields>()
            .or_else(|| body.error_in::<Self>())
            .or_else(|| body.error_in::<Part>())
    }

    pub fn translate(
        self,
        engine: &Engine,
        body: &JsonBody,
        id_prefix: &str,
    ) -> Result<ParsedPooling> {
        let max_tokens = match self.truncate_prompt_tokens {
            None => None,
            Some(-1) => Some(usize::MAX),
            Some(kept @ 1..) => Some(kept as usize),
            Some(_) => {
                return Err(ErrorKind::InvalidRequest
                    .error("`truncate_prompt_tokens` must be -1, or at least 1"));
            }
        };
        let side = self.truncation_side.unwrap_or_default();
        let options = PoolingOptions {
            truncation: max_tokens.map(|max_tokens| Truncation { max_tokens, side }),
            add_special_tokens: self.add_special_tokens,
            cache_salt: self.cache_salt.map(Into::into),
        };
        Ok(ParsedPooling {
            selector: self.adapter_fields.selector(engine, body)?,
            options,
            prompt_name: self.prompt_name,
            response_id: format!("{id_prefix}-{}", body.request_id),
        })
    }
}

impl ParsedPooling {
    pub async fn resolve(self, engine: &Engine, num_inputs: usize) -> Result<ResolvedPooling> {
        let pooling = engine.prepare_pooling(self.selector, num_inputs, self.options).await?;
        Ok(ResolvedPooling {
            pooling,
            prompt_name: self.prompt_name,
            response_id: self.response_id,
        })
    }
}

/// These fields shape the prompt of `messages`, and would have no effect on an `input`.
const CHAT_FIELDS: [&str; 8] = [
    "add_generation_prompt",
    "chat_template_kwargs",
    "continue_final_message",
    "documents",
    "mm_processor_kwargs",
    "reasoning",
    "reasoning_effort",
    "tools",
];

impl InputFields {
    /// Converts the inputs. The texts get their sentence-transformers prompt later.
    pub fn translate(self, body: &JsonBody) -> Result<Vec<PoolingInput>> {
        require!(self.input.is_some() != self.messages.is_some(), "give `input` or `messages`");
        if self.input.is_some() {
            let explain =
                |error: Error| error.with_message(format!("{error}, except with `messages`"));
            body.refuse(&CHAT_FIELDS).map_err(explain)?;
        }
        require!(
            matches!(self.input, Some(Texts::Text(_) | Texts::List(_)))
                || body.json["prompt_name"].is_null(),
            "`prompt_name` needs an `input` of texts"
        );
        Ok(match self.input {
            None => vec![PoolingInput::Chat(
                body.deserialize_part::<ChatFields>()?.conversation(false)?,
            )],
            Some(Texts::Text(text)) => vec![text_input(text)],
            Some(Texts::List(texts)) => texts.into_iter().map(text_input).collect(),
            Some(Texts::Tokens(ids)) => vec![PoolingInput::Tokens(ids)],
            Some(Texts::TokenLists(lists)) => lists.into_iter().map(PoolingInput::Tokens).collect(),
        })
    }
}

pub fn text_input(text: String) -> PoolingInput {
    PoolingInput::Text { prompt: Arc::default(), first: text.into(), second: None }
}

/// Gives each text the named sentence-transformers prompt, or else the model's default prompt.
pub fn with_prompt(
    pooling: &PoolingRequest,
    prompt_name: Option<&str>,
    mut inputs: Vec<PoolingInput>,
) -> Result<Vec<PoolingInput>> {
    let selected = pooling.prompt(prompt_name, &[])?;
    for input in &mut inputs {
        if let PoolingInput::Text { prompt, .. } = input {
            *prompt = selected.clone();
        }
    }
    Ok(inputs)
}

impl ResolvedPooling {
    pub fn with_prompt(&self, inputs: Vec<PoolingInput>) -> Result<Vec<PoolingInput>> {
        with_prompt(&self.pooling, self.prompt_name.as_deref(), inputs)
    }

    /// Runs the model on the inputs, and responds with the JSON that `build` makes of the outputs.
    pub async fn run_and_respond<T: Serialize>(
        self,
        engine: &Engine,
        inputs: Vec<PoolingInput>,
        build: impl FnOnce(ResponseMetadata, Vec<PoolingOutput>) -> T + Send + 'static,
    ) -> Result<Response> {
        let response = engine.pool(self.pooling, inputs).await?;
        let adapter = response.adapter.as_ref();
        let model = adapter.map_or(&engine.config().served_model_name, |adapter| &adapter.id);
        let metadata = ResponseMetadata {
            id: self.response_id,
            object: "list",
            created: unix_time().as_secs(),
            model: model.clone(),
            usage: PoolingUsage {
                prompt_tokens: response.num_prompt_tokens,
                total_tokens: response.num_prompt_tokens,
                cached_tokens: response.num_cached_tokens,
            },
            adapter_version: AdapterVersionFields::new(adapter),
        };
        respond(engine, response, |outputs| build(metadata, outputs)).await
    }
}

/// Builds and serializes the response on a blocking thread, as a thousand embeddings take long.
pub async fn respond<T: Serialize>(
    engine: &Engine,
    response: PoolingResponse,
    build: impl FnOnce(Vec<PoolingOutput>) -> T + Send + 'static,
) -> Result<Response> {
    let mut headers = model_headers(engine, response.adapter.as_ref());
    for name in ["x-prompt-tokens", "x-total-tokens"] {
        headers.insert(name, response.num_prompt_tokens.into());
    }
    let work = response.work();
    work.run(response.requester, move || {
        Ok((headers, json_response(&build(response.outputs), response.memory)?).into_response())
    })
    .await
}
