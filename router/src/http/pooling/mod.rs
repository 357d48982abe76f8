//! Embeddings, classes and scores, in the shapes of OpenAI, vLLM and LoRAX.

pub mod classify;
pub mod embeddings;
pub mod lorax;
pub mod ranking;

use super::body::Body;
use super::openai::{Chat, Target};
use super::response::{Provenance, json, weights};
use axum::response::{IntoResponse, Response};
use lorabay_engine::{
    Engine, PoolingInput, PoolingOptions, PoolingOutput, PoolingRequest, PoolingResponse,
    Truncation, TruncationSide,
};
use lorabay_types::{Error, ErrorKind, Result, require, run_blocking, unix_time};
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use utoipa::ToSchema;

/// The fields that all of OpenAI's and vLLM's shapes share.
#[derive(Deserialize, ToSchema)]
#[schema(as = PoolingOptions)]
struct Shared {
    #[serde(flatten)]
    target: Target,
    /// Cuts each text to this many tokens, or with -1 to the limit. Otherwise a longer one is refused.
    truncate_prompt_tokens: Option<i64>,
    /// By default the tokenizer's own, which is usually `right`.
    truncation_side: Option<TruncationSide>,
    /// By default true, except for `messages`.
    add_special_tokens: Option<bool>,
    /// One of the prompts in the files of sentence-transformers.
    prompt_name: Option<String>,
    /// Only requests with equal salts share cached prefixes.
    cache_salt: Option<String>,
}

/// One of the two.
#[derive(Deserialize, ToSchema)]
struct Inputs {
    input: Option<Texts>,
    /// A conversation, with what else a chat may have.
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

/// What surrounds a reply's own fields.
#[derive(Serialize, ToSchema)]
struct Envelope {
    id: String,
    object: &'static str,
    created: u64,
    model: String,
    usage: PoolingUsage,
    #[serde(flatten)]
    provenance: Provenance,
}

#[derive(Serialize, ToSchema)]
struct PoolingUsage {
    prompt_tokens: usize,
    total_tokens: usize,
    /// What the prefix cache supplied.
    cached_tokens: usize,
}

#[derive(Serialize, ToSchema)]
struct List<T> {
    #[serde(flatten)]
    envelope: Envelope,
    data: Vec<T>,
}

/// A request that has its adapter.
struct Begun {
    pooling: PoolingRequest,
    prompt_name: Option<String>,
    id: String,
}

impl Shared {
    fn check(body: &Body) -> Result<()> {
        body.check::<Target>().and(body.check::<Self>())
    }

    /// `kind` begins the reply's id.
    async fn begin(self, engine: &Engine, body: Body, count: usize, kind: &str) -> Result<Begun> {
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
        let (selector, id) =
            (self.target.selector(engine, &body)?, format!("{kind}-{}", body.request_id));
        drop(body);
        let pooling = PoolingRequest::new(engine, selector, count, options).await?;
        Ok(Begun { pooling, prompt_name: self.prompt_name, id })
    }
}

/// They shape the prompt of `messages`, and would do nothing for an `input`.
const CHAT_FIELDS: [&str; 7] = [
    "add_generation_prompt",
    "chat_template_kwargs",
    "continue_final_message",
    "documents",
    "reasoning",
    "reasoning_effort",
    "tools",
];

impl Inputs {
    /// Texts have no prompt yet.
    fn read(self, body: &Body) -> Result<Vec<PoolingInput>> {
        require!(self.input.is_some() != self.messages.is_some(), "give `input` or `messages`");
        if self.input.is_some() {
            let reword =
                |error: Error| error.with_message(format!("{error}, except with `messages`"));
            body.refuse(&CHAT_FIELDS).map_err(reword)?;
        }
        require!(
            matches!(self.input, Some(Texts::Text(_) | Texts::List(_)))
                || body.json()?["prompt_name"].is_null(),
            "`prompt_name` needs an `input` of texts"
        );
        Ok(match self.input {
            None => vec![PoolingInput::Chat(body.parse_part::<Chat>()?.conversation(false)?)],
            Some(Texts::Text(own)) => vec![text(own)],
            Some(Texts::List(all)) => all.into_iter().map(text).collect(),
            Some(Texts::Tokens(ids)) => vec![PoolingInput::Tokens(ids)],
            Some(Texts::TokenLists(all)) => all.into_iter().map(PoolingInput::Tokens).collect(),
        })
    }
}

fn text(text: String) -> PoolingInput {
    PoolingInput::Text { prompt: Arc::default(), first: text.into(), second: None }
}

/// Gives each text the prompt that is `named`, or else a `usual` one.
fn with_prompt(
    pooling: &PoolingRequest,
    (named, usual): (Option<&str>, &[&str]),
    mut inputs: Vec<PoolingInput>,
) -> Result<Vec<PoolingInput>> {
    let own = pooling.prompt(named, usual)?;
    for input in &mut inputs {
        if let PoolingInput::Text { prompt, .. } = input {
            *prompt = own.clone();
        }
    }
    Ok(inputs)
}

impl Begun {
    fn with_prompt(&self, inputs: Vec<PoolingInput>) -> Result<Vec<PoolingInput>> {
        with_prompt(&self.pooling, (self.prompt_name.as_deref(), &[]), inputs)
    }

    async fn answer<T: Serialize>(
        self,
        engine: &Engine,
        inputs: Vec<PoolingInput>,
        build: impl FnOnce(Envelope, Vec<PoolingOutput>) -> T + Send + 'static,
    ) -> Result<Response> {
        let answers = self.pooling.run(engine, inputs).await?;
        let (adapter, PoolingResponse { prompt_tokens, cached_tokens, .. }) =
            (answers.adapter.as_ref(), &answers);
        let envelope = Envelope {
            id: self.id,
            object: "list",
            created: unix_time().as_secs(),
            model: adapter.map_or(&engine.config.served_model_name, |own| &own.id).clone(),
            usage: PoolingUsage {
                prompt_tokens: *prompt_tokens,
                total_tokens: *prompt_tokens,
                cached_tokens: *cached_tokens,
            },
            provenance: Provenance::of(adapter),
        };
        respond(engine, answers, |outputs| build(envelope, outputs)).await
    }
}

/// `build` runs off the serving thread, as a thousand embeddings take long to write.
async fn respond<T: Serialize>(
    engine: &Engine,
    answers: PoolingResponse,
    build: impl FnOnce(Vec<PoolingOutput>) -> T + Send + 'static,
) -> Result<Response> {
    let mut headers = weights(engine, answers.adapter.as_ref());
    for name in ["x-prompt-tokens", "x-total-tokens"] {
        headers.insert(name, answers.prompt_tokens.into());
    }
    run_blocking(move || {
        Ok((headers, json(&build(answers.outputs), answers.memory)?).into_response())
    })
    .await
}
