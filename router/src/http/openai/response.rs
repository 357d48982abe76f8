//! Builds the part of a response or a chunk that surrounds its choices.

use super::logprobs::{PromptLogprobs, prompt_logprobs};
use crate::http::errors::OpenAiError;
use crate::http::response::{Provenance, buffered_response, json_line, sse_response};
use axum::response::Response;
use futures_util::{StreamExt, stream};
use lorabay_engine::{Delta, Engine, GenerationStream, Sequence, rank_by_mean_logprob};
use lorabay_types::{Result, unix_time};
use serde::Serialize;
use std::mem::take;
use utoipa::ToSchema;

const DONE: &str = "[DONE]";

/// Builds the choices of one route.
pub trait ChoiceBuilder: Send + 'static {
    type Choice: Serialize;
    const ID_PREFIX: &str;
    /// The `object` field of a whole response.
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;
    const IS_CHAT: bool;

    /// Builds a choice from all of a sequence's deltas, or from the next ones in a stream.
    fn choice(
        &mut self,
        index: usize,
        sequence: &Sequence,
        deltas: Vec<Delta>,
        extras: Extras,
    ) -> Self::Choice;

    /// Returns whether the generated tokens are shown, and count in the usage.
    fn shows_output(&self) -> bool {
        true
    }
}

#[derive(Serialize, ToSchema)]
pub struct Reply<C> {
    id: String,
    object: &'static str,
    created: u64,
    model: String,
    choices: Vec<C>,
    usage: Option<Usage>,
    #[serde(flatten)]
    provenance: Provenance,
    #[serde(flatten)]
    prompt: PromptExtras,
}

#[derive(Serialize, ToSchema)]
struct Usage {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    prompt_tokens_details: PromptTokensDetails,
    /// In chat.
    #[serde(skip_serializing_if = "Option::is_none")]
    completion_tokens_details: Option<CompletionTokensDetails>,
}

#[derive(Serialize, ToSchema)]
struct CompletionTokensDetails {
    /// Those of the thought and its tags.
    reasoning_tokens: usize,
    /// With a `prediction`: the guesses that were right, from whatever source.
    #[serde(skip_serializing_if = "Option::is_none")]
    accepted_prediction_tokens: Option<usize>,
    /// And those that were wrong. They do not count as `completion_tokens`.
    #[serde(skip_serializing_if = "Option::is_none")]
    rejected_prediction_tokens: Option<usize>,
}

#[derive(Serialize, ToSchema)]
struct PromptTokensDetails {
    /// What the prefix cache supplied.
    cached_tokens: usize,
}

#[derive(Default, Serialize, ToSchema)]
pub struct PromptExtras {
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<Vec<u32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Vec<Value>>)]
    prompt_logprobs: Option<PromptLogprobs>,
}

/// vLLM's additions to a choice.
#[derive(Serialize, ToSchema)]
pub struct Extras {
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
    #[serde(flatten)]
    prompt: PromptExtras,
}

/// The parts that a request wants in its response.
pub struct ResponseOptions {
    pub request_id: String,
    pub model: String,
    /// The number of choices for each prompt. With `best_of`, they are its most likely sequences.
    pub n: usize,
    pub is_stream: bool,
    pub include_usage_chunk: bool,
    pub usage_in_every_chunk: bool,
    pub prompt_logprobs: Option<u32>,
    pub token_ids: bool,
    pub tokens_as_ids: bool,
    pub has_prediction: bool,
}

struct ResponseWriter<C> {
    options: ResponseOptions,
    choices: C,
    created: u64,
}

impl ResponseOptions {
    /// Sends the generation's output, as a stream of chunks or as one response.
    pub async fn send(
        self,
        engine: &Engine,
        generation: GenerationStream,
        choices: impl ChoiceBuilder,
    ) -> Result<Response> {
        let writer = ResponseWriter { options: self, choices, created: unix_time().as_secs() };
        if writer.options.is_stream {
            let error_events = |error| vec![json_line(&OpenAiError::from(error)), DONE.into()];
            Ok(sse_response(engine, generation, error_events, |generation| {
                writer.lines(generation)
            }))
        } else {
            buffered_response(engine, generation, move |generation, outputs| {
                writer.whole(generation, outputs)
            })
            .await
        }
    }
}

impl<C: ChoiceBuilder> ResponseWriter<C> {
    fn whole(
        mut self,
        generation: &GenerationStream,
        mut outputs: Vec<Vec<Delta>>,
    ) -> Reply<C::Choice> {
        let n = self.options.n;
        let mut shown = Vec::new();
        for (prompt, sequences_of_prompt) in outputs.chunks(generation.n).enumerate() {
            let order = if n < generation.n {
                rank_by_mean_logprob(sequences_of_prompt)
            } else {
                (0..n).collect()
            };
            shown.extend(order[..n].iter().map(|sample| prompt * generation.n + sample));
        }
        let parts =
            shown.into_iter().map(|from| (&generation.sequences[from], take(&mut outputs[from])));
        self.response(generation, parts.enumerate().collect(), true)
    }

    fn lines(self, generation: GenerationStream) -> impl futures_util::Stream<Item = String> {
        let chunks = stream::unfold(Some((self, generation)), async |state| {
            let (mut writer, mut generation) = state?;
            match generation.next().await {
                Some(Ok((index, delta))) => {
                    let part = (index, (&generation.sequences[index], vec![delta]));
                    let has_usage = writer.options.usage_in_every_chunk;
                    Some((
                        json_line(&writer.response(&generation, vec![part], has_usage)),
                        Some((writer, generation)),
                    ))
                }
                Some(Err(error)) => Some((json_line(&OpenAiError::from(error)), None)),
                None => writer
                    .options
                    .include_usage_chunk
                    .then(|| (json_line(&writer.response(&generation, Vec::new(), true)), None)),
            }
        });
        chunks.chain(stream::iter([DONE.into()]))
    }

    fn response(
        &mut self,
        generation: &GenerationStream,
        parts: Vec<(usize, (&Sequence, Vec<Delta>))>,
        has_usage: bool,
    ) -> Reply<C::Choice> {
        let options = &self.options;
        let prompt_extras = |sequence: &Sequence, deltas: &[Delta]| {
            let is_first_chunk = sequence.num_generated_tokens == deltas.len();
            PromptExtras {
                prompt_token_ids: (is_first_chunk && options.token_ids)
                    .then(|| sequence.prompt.token_ids.clone()),
                prompt_logprobs: options
                    .prompt_logprobs
                    .map(|count| prompt_logprobs(sequence, count)),
            }
        };
        // vLLM puts these beside the choices in chat, and within them in completions.
        let first = parts.first().filter(|_| C::IS_CHAT);
        let prompt = first
            .map(|(_, (sequence, deltas))| prompt_extras(sequence, deltas))
            .unwrap_or_default();
        let choices = parts.into_iter().map(|(index, (sequence, deltas))| {
            let shown = deltas.iter().filter(|_| self.choices.shows_output());
            let extras = Extras {
                token_ids: options.token_ids.then(|| shown.map(|delta| delta.token.id).collect()),
                prompt: if C::IS_CHAT {
                    PromptExtras::default()
                } else {
                    prompt_extras(sequence, &deltas)
                },
            };
            self.choices.choice(index, sequence, deltas, extras)
        });
        Reply {
            id: format!("{}-{}", C::ID_PREFIX, options.request_id),
            object: if options.is_stream { C::CHUNK_OBJECT } else { C::OBJECT },
            created: self.created,
            model: options.model.clone(),
            choices: choices.collect(),
            usage: has_usage.then(|| self.usage(generation)),
            provenance: Provenance::of(generation.adapter.as_ref()),
            prompt,
        }
    }

    fn usage(&self, generation: &GenerationStream) -> Usage {
        let prompt_tokens = generation.num_prompt_tokens();
        let completion_tokens =
            if self.choices.shows_output() { generation.num_generated_tokens() } else { 0 };
        let cached_tokens =
            generation.first_sequences().map(|sequence| sequence.num_cached_tokens).sum();
        let total = |count: fn(&Sequence) -> usize| generation.sequences.iter().map(count).sum();
        let predicted = |count| self.options.has_prediction.then(|| total(count));
        Usage {
            prompt_tokens,
            completion_tokens,
            total_tokens: prompt_tokens + completion_tokens,
            prompt_tokens_details: PromptTokensDetails { cached_tokens },
            completion_tokens_details: C::IS_CHAT.then(|| CompletionTokensDetails {
                reasoning_tokens: total(|sequence| sequence.parser.num_reasoning_tokens),
                accepted_prediction_tokens: predicted(|sequence| {
                    sequence.num_accepted_draft_tokens
                }),
                rejected_prediction_tokens: predicted(|sequence| {
                    sequence.num_rejected_draft_tokens
                }),
            }),
        }
    }
}
