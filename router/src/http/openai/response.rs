//! Builds the part of a response or a chunk that surrounds its choices.

use super::logprobs::{PromptLogprobs, prompt_logprobs};
use crate::http::errors::OpenAiError;
use crate::http::response::{AdapterVersionFields, buffered_response, json_line, sse_response};
use axum::response::Response;
use futures_util::{Stream, StreamExt, stream};
use lorabay_engine::{Delta, Engine, GenerationStream, Sequence, rank_by_mean_logprob};
use lorabay_types::{Result, Work, unix_time};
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
        extras: ChoiceExtras,
    ) -> Self::Choice;

    /// Returns whether the generated tokens are shown, and count in the usage.
    fn shows_output(&self) -> bool {
        true
    }
}

#[derive(Serialize, ToSchema)]
#[schema(as = Reply)]
pub struct CompletionResponse<C> {
    id: String,
    object: &'static str,
    created: u64,
    model: String,
    choices: Vec<C>,
    usage: Option<Usage>,
    #[serde(flatten)]
    adapter_version: AdapterVersionFields,
    #[serde(flatten)]
    prompt: PromptExtras,
}

#[derive(Serialize, ToSchema)]
struct Usage {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    prompt_tokens_details: PromptTokensDetails,
    /// Only chat completions have it.
    #[serde(skip_serializing_if = "Option::is_none")]
    completion_tokens_details: Option<CompletionTokensDetails>,
}

#[derive(Serialize, ToSchema)]
struct CompletionTokensDetails {
    /// The tokens of the reasoning, including its tags.
    reasoning_tokens: usize,
    /// With a `prediction`, the accepted draft tokens, including those from other sources.
    #[serde(skip_serializing_if = "Option::is_none")]
    accepted_prediction_tokens: Option<usize>,
    /// With a `prediction`, the rejected draft tokens. They do not count as `completion_tokens`.
    #[serde(skip_serializing_if = "Option::is_none")]
    rejected_prediction_tokens: Option<usize>,
}

#[derive(Serialize, ToSchema)]
struct PromptTokensDetails {
    /// The prompt tokens that came from the prefix cache.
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
#[schema(as = Extras)]
pub struct ChoiceExtras {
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

/// The deltas that become one choice of a response or a chunk.
struct ChoiceOutput<'a> {
    index: usize,
    sequence: &'a Sequence,
    deltas: Vec<Delta>,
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
                writer.stream_chunks(generation)
            }))
        } else {
            buffered_response(engine, generation, move |generation, outputs| {
                writer.full_response(generation, outputs)
            })
            .await
        }
    }
}

impl<C: ChoiceBuilder> ResponseWriter<C> {
    /// Builds a response that is not streamed. With `best_of`, it keeps each prompt's best `n`.
    fn full_response(
        mut self,
        generation: &GenerationStream,
        mut deltas_by_sequence: Vec<Vec<Delta>>,
    ) -> CompletionResponse<C::Choice> {
        let n = self.options.n;
        let mut outputs = Vec::new();
        let prompts = generation.sequences.chunks(generation.n);
        for (sequences, deltas) in prompts.zip(deltas_by_sequence.chunks_mut(generation.n)) {
            let order =
                if n < generation.n { rank_by_mean_logprob(deltas) } else { (0..n).collect() };
            for &selected in &order[..n] {
                outputs.push(ChoiceOutput {
                    index: outputs.len(),
                    sequence: &sequences[selected],
                    deltas: take(&mut deltas[selected]),
                });
            }
        }
        self.response(generation, outputs, true)
    }

    /// Streams a chunk for each delta, then the usage if it was asked for, and then `[DONE]`.
    fn stream_chunks(self, generation: GenerationStream) -> impl Stream<Item = String> {
        let chunks = stream::unfold(Some((self, generation)), async |state| {
            let (mut writer, mut generation) = state?;
            match generation.next().await {
                Some(Ok((index, delta))) => {
                    // A sequence's first chunk may repeat its whole prompt, with logprobs.
                    let is_first = generation.sequences[index].num_generated_tokens == 1;
                    let is_long = is_first && generation.response_work() == Work::LongOutput;
                    let requester = generation.requester;
                    let write = move || {
                        let chunk = writer.chunk(&generation, index, delta);
                        Ok((chunk, Some((writer, generation))))
                    };
                    let written = if is_long {
                        Work::LongOutput.run(requester, write).await
                    } else {
                        write()
                    };
                    Some(
                        written
                            .unwrap_or_else(|error| (json_line(&OpenAiError::from(error)), None)),
                    )
                }
                Some(Err(error)) => Some((json_line(&OpenAiError::from(error)), None)),
                None if writer.options.include_usage_chunk => {
                    let chunk = json_line(&writer.response(&generation, Vec::new(), true));
                    Some((chunk, None))
                }
                None => None,
            }
        });
        chunks.chain(stream::iter([DONE.into()]))
    }

    fn chunk(&mut self, generation: &GenerationStream, index: usize, delta: Delta) -> String {
        let sequence = &generation.sequences[index];
        let output = ChoiceOutput { index, sequence, deltas: vec![delta] };
        json_line(&self.response(generation, vec![output], self.options.usage_in_every_chunk))
    }

    fn response(
        &mut self,
        generation: &GenerationStream,
        outputs: Vec<ChoiceOutput>,
        has_usage: bool,
    ) -> CompletionResponse<C::Choice> {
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
        let first = outputs.first().filter(|_| C::IS_CHAT);
        let prompt =
            first.map(|output| prompt_extras(output.sequence, &output.deltas)).unwrap_or_default();
        let choices = outputs.into_iter().map(|ChoiceOutput { index, sequence, deltas }| {
            let shown = deltas.iter().filter(|_| self.choices.shows_output());
            let extras = ChoiceExtras {
                token_ids: options.token_ids.then(|| shown.map(|delta| delta.token.id).collect()),
                prompt: if C::IS_CHAT {
                    PromptExtras::default()
                } else {
                    prompt_extras(sequence, &deltas)
                },
            };
            self.choices.choice(index, sequence, deltas, extras)
        });
        CompletionResponse {
            id: format!("{}-{}", C::ID_PREFIX, options.request_id),
            object: if options.is_stream { C::CHUNK_OBJECT } else { C::OBJECT },
            created: self.created,
            model: options.model.clone(),
            choices: choices.collect(),
            usage: has_usage.then(|| self.usage(generation)),
            adapter_version: AdapterVersionFields::new(generation.adapter.as_ref()),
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
