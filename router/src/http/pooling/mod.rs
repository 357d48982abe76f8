//! Embeddings, classes and scores, in the shapes of OpenAI, vLLM and LoRAX.

pub mod classify;
pub mod embeddings;
pub mod lorax;
pub mod ranking;

use super::body::Body;
use super::openai::{Chat, Target};
use super::reply::{Provenance, json, weights};
use crate::error::{Error, Kind, Result, require};
use crate::pooling::{Answers, Input, Options, Output, Pooling, Side, Truncation};
use crate::{App, off_thread, unix_time};
use axum::response::{IntoResponse, Response};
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
    truncation_side: Option<Side>,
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
    pooling: Pooling,
    prompt_name: Option<String>,
    id: String,
}

impl Shared {
    fn check(body: &Body) -> Result<()> {
        body.check::<Target>().and(body.check::<Self>())
    }

    /// `kind` begins the reply's id.
    async fn begin(self, app: &App, body: Body, count: usize, kind: &str) -> Result<Begun> {
        let max_tokens = match self.truncate_prompt_tokens {
            None => None,
            Some(-1) => Some(usize::MAX),
            Some(kept @ 1..) => Some(kept as usize),
            Some(_) => {
                return Err(
                    Kind::Invalid.error("`truncate_prompt_tokens` must be -1, or at least 1")
                );
            }
        };
        let side = self.truncation_side.unwrap_or_default();
        let options = Options {
            truncation: max_tokens.map(|max_tokens| Truncation { max_tokens, side }),
            add_special_tokens: self.add_special_tokens,
            cache_salt: self.cache_salt.map(Into::into),
        };
        let (selector, id) =
            (self.target.selector(app, &body)?, format!("{kind}-{}", body.request_id));
        drop(body);
        let pooling = Pooling::new(app, selector, count, options).await?;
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
    fn read(self, body: &Body) -> Result<Vec<Input>> {
        require!(self.input.is_some() != self.messages.is_some(), "give `input` or `messages`");
        if self.input.is_some() {
            let reword = |error: Error| error.reworded(format!("{error}, except with `messages`"));
            body.refuse(&CHAT_FIELDS).map_err(reword)?;
        }
        require!(
            matches!(self.input, Some(Texts::Text(_) | Texts::List(_)))
                || body.json()?["prompt_name"].is_null(),
            "`prompt_name` needs an `input` of texts"
        );
        Ok(match self.input {
            None => vec![Input::Chat(body.parse_part::<Chat>()?.conversation(false)?)],
            Some(Texts::Text(own)) => vec![text(own)],
            Some(Texts::List(all)) => all.into_iter().map(text).collect(),
            Some(Texts::Tokens(ids)) => vec![Input::Tokens(ids)],
            Some(Texts::TokenLists(all)) => all.into_iter().map(Input::Tokens).collect(),
        })
    }
}

fn text(text: String) -> Input {
    Input::Text { prompt: Arc::default(), first: text.into(), second: None }
}

/// Gives each text the prompt that is `named`, or else a `usual` one.
fn with_prompt(
    pooling: &Pooling,
    (named, usual): (Option<&str>, &[&str]),
    mut inputs: Vec<Input>,
) -> Result<Vec<Input>> {
    let own = pooling.prompt(named, usual)?;
    for input in &mut inputs {
        if let Input::Text { prompt, .. } = input {
            *prompt = own.clone();
        }
    }
    Ok(inputs)
}

impl Begun {
    fn with_prompt(&self, inputs: Vec<Input>) -> Result<Vec<Input>> {
        with_prompt(&self.pooling, (self.prompt_name.as_deref(), &[]), inputs)
    }

    async fn answer<T: Serialize>(
        self,
        app: &App,
        inputs: Vec<Input>,
        build: impl FnOnce(Envelope, Vec<Output>) -> T + Send + 'static,
    ) -> Result<Response> {
        let answers = self.pooling.run(app, inputs).await?;
        let (adapter, Answers { prompt_tokens, cached_tokens, .. }) =
            (answers.adapter.as_ref(), &answers);
        let envelope = Envelope {
            id: self.id,
            object: "list",
            created: unix_time().as_secs(),
            model: adapter.map_or(&app.config.served_model_name, |own| &own.id).clone(),
            usage: PoolingUsage {
                prompt_tokens: *prompt_tokens,
                total_tokens: *prompt_tokens,
                cached_tokens: *cached_tokens,
            },
            provenance: Provenance::of(adapter),
        };
        respond(app, answers, |outputs| build(envelope, outputs)).await
    }
}

/// `build` runs off the serving thread, as a thousand embeddings take long to write.
async fn respond<T: Serialize>(
    app: &App,
    answers: Answers,
    build: impl FnOnce(Vec<Output>) -> T + Send + 'static,
) -> Result<Response> {
    let mut headers = weights(app, answers.adapter.as_ref());
    for name in ["x-prompt-tokens", "x-total-tokens"] {
        headers.insert(name, answers.prompt_tokens.into());
    }
    off_thread(
        move || Ok((headers, json(&build(answers.outputs), answers.memory)?).into_response()),
    )
    .await
}
