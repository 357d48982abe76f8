//! Pooling requests: embeddings, classification and scoring. They use the same queues and steps as
//! generation, but end with their prompt, whose hidden states the shard pools instead of sampling.

mod entities;
mod inputs;
pub mod postprocess;
mod templated;
mod texts;

pub use entities::Entity;
pub use inputs::{PoolingInput, TokenizedInput};
pub use texts::{Truncation, TruncationSide};

use crate::inputs::InputProcessor;
use crate::memory::{BUFFERED_BYTES_PER_JSON_BYTE, MemoryReservation};
use crate::request_context::{RequestContext, ServedAdapter};
use crate::submission::{OutputKind, RequestShape, Submission};
use lorabay_scheduler::SchedulerRequest;
use lorabay_types::proto::tasks::Pooled;
use lorabay_types::proto::{Classifier, Embedder, PoolingParams};
use lorabay_types::{Error, ErrorKind, Requester, Result, Work, require};
use std::sync::Arc;
use templated::TemplateInputs;
use tracing::{Instrument, info_span};

/// The memory that one output value takes, from the shard's response to the client's JSON.
const BYTES_PER_VALUE: usize = 32;
/// The further memory for each input, or for each token of a token classifier's input.
const BYTES_PER_VECTOR: usize = 256;

#[derive(Clone, Default)]
pub struct PoolingOptions {
    /// Without truncation, an input that exceeds the limit is rejected.
    pub truncation: Option<Truncation>,
    /// This is true by default, except for a chat.
    pub add_special_tokens: Option<bool>,
    pub cache_salt: Option<Arc<str>>,
}

/// A pooling request whose adapter is resolved, so that its tasks and prompts are known.
pub struct PoolingRequest {
    context: RequestContext,
    submission: Submission,
    options: PoolingOptions,
    template: TemplateInputs,
    input_processor: Arc<InputProcessor>,
}

pub struct PoolingResponse {
    pub adapter: Option<ServedAdapter>,
    pub requester: Requester,
    /// One output for each input, in order.
    pub outputs: Vec<PoolingOutput>,
    pub num_prompt_tokens: usize,
    pub num_cached_tokens: usize,
    /// This covers the outputs and their JSON.
    pub memory: MemoryReservation,
}

impl PoolingResponse {
    /// Returns the queue in which to build its JSON.
    pub fn work(&self) -> Work {
        Work::for_output(self.memory.bytes() / BUFFERED_BYTES_PER_JSON_BYTE)
    }
}

pub struct PoolingOutput {
    pub input: TokenizedInput,
    /// An embedding, or logits. A token classifier gives a row of logits for each token.
    pub values: Vec<f32>,
}

impl PoolingRequest {
    pub(crate) fn new(
        context: RequestContext,
        mut submission: Submission,
        options: PoolingOptions,
        input_processor: Arc<InputProcessor>,
    ) -> Self {
        // An API drops the request without running it if the adapter lacks what it asks for.
        submission.set_rejected_on_drop(true);
        Self { context, submission, options, template: TemplateInputs::default(), input_processor }
    }

    /// Returns the model's embedding settings, or an error if it gives no embeddings.
    pub fn embedder(&self) -> Result<Embedder> {
        let reason = match &self.context.tasks.pooled {
            Some(Pooled::Embedder(embedder)) => return Ok(*embedder),
            Some(Pooled::PoolingRefusal(reason)) => reason,
            _ => "it is a classifier; use /classify",
        };
        Err(self.unsupported(&format!("gives no embeddings: {reason}")))
    }

    /// Returns the model's labels and activation, or an error if it is not a classifier.
    pub fn classifier(&self) -> Result<Classifier> {
        match &self.context.tasks.pooled {
            Some(Pooled::Classifier(classifier)) => Ok(classifier.clone()),
            Some(Pooled::PoolingRefusal(reason)) => {
                Err(self.unsupported(&format!("cannot classify: {reason}")))
            }
            _ => Err(self.unsupported(
                "has no classification head; name an adapter whose task_type is SEQ_CLS or TOKEN_CLS",
            )),
        }
    }

    /// Builds an error whose message is the model's name followed by `predicate`.
    pub fn unsupported(&self, predicate: &str) -> Error {
        ErrorKind::InvalidRequest.error(format!("{} {predicate}", self.context.model_description()))
    }

    /// Returns the sentence-transformers prompt that precedes a text. That is `prompt_name` if the
    /// request has one, and otherwise the first of `fallback_names` that the model has. The model's
    /// default prompt applies only if there are no fallback names.
    pub fn prompt(&self, prompt_name: Option<&str>, fallback_names: &[&str]) -> Result<Arc<str>> {
        let settings = self.context.tasks.text.as_ref();
        let find = |name: &str| settings?.prompts.get(name);
        let prompt = if let Some(name) = prompt_name {
            let Some(prompt) = find(name) else {
                let mut names =
                    Vec::from_iter(settings.iter().flat_map(|text| text.prompts.keys()));
                names.sort();
                return Err(
                    self.unsupported(&format!("has no prompt named {name:?}, only {names:?}"))
                );
            };
            Some(prompt)
        } else if fallback_names.is_empty() {
            settings.and_then(|text| text.default_prompt_name.as_deref()).and_then(find)
        } else {
            fallback_names.iter().copied().find_map(find)
        };
        Ok(prompt.map_or("", String::as_str).into())
    }

    /// Tokenizes the inputs, submits them, and waits for all their outputs.
    pub(crate) async fn run(mut self, inputs: Vec<PoolingInput>) -> Result<PoolingResponse> {
        self.submission.set_rejected_on_drop(false);
        let validated = self.validate(inputs).await;
        let Self { context, mut submission, .. } = self;
        let (requests, mut response) = validated.inspect_err(|error| submission.fail(error))?;
        let shape = RequestShape { n: 1, output: OutputKind::NoTokens };
        submission.submit(context, requests, shape, None).await?;
        while let Some(next) = submission.next_output().await {
            let (index, output) = next?;
            let (values, _) = output.pooler_output.as_chunks();
            response.outputs[index].values =
                values.iter().copied().map(f32::from_le_bytes).collect();
            response.num_cached_tokens += output.admission.num_cached_tokens;
            submission.finish_sequence(index);
        }
        Ok(response)
    }

    /// Returns a scheduler request for each input, and a response that still lacks its values.
    async fn validate(
        &self,
        inputs: Vec<PoolingInput>,
    ) -> Result<(Vec<SchedulerRequest>, PoolingResponse)> {
        let (width, is_per_token) = match &self.context.tasks.pooled {
            Some(Pooled::Classifier(head)) => (head.labels.len(), head.is_per_token),
            _ => (self.embedder()?.dimensions as usize, false),
        };
        let inputs = self.tokenize(inputs, is_per_token).instrument(info_span!("tokenize")).await?;
        let num_prompt_tokens = inputs.iter().map(|input| input.prompt.token_ids.len()).sum();
        let num_vectors: usize = if is_per_token { num_prompt_tokens } else { inputs.len() };
        let mut memory = self.input_processor.memory.empty_reservation(self.context.requester());
        memory.grow(num_vectors.saturating_mul(width * BYTES_PER_VALUE + BYTES_PER_VECTOR))?;

        let mut requests = Vec::new();
        let mut outputs = Vec::new();
        for input in inputs {
            requests.push(SchedulerRequest {
                num_remaining_tokens: 1,
                pooling_params: Some(self.pooling_params(&input)?),
                ..self.context.scheduler_request(&input.prompt)?
            });
            outputs.push(PoolingOutput { input, values: Vec::new() });
        }
        let adapter = self.context.served_adapter.clone();
        let response = PoolingResponse {
            adapter,
            requester: self.context.requester(),
            outputs,
            num_prompt_tokens,
            num_cached_tokens: 0,
            memory,
        };
        Ok((requests, response))
    }

    /// Selects the tokens whose hidden states are pooled. The prefix cache may supply earlier ones.
    fn pooling_params(&self, input: &TokenizedInput) -> Result<PoolingParams> {
        let ids = &input.prompt.token_ids;
        let is_encoder = self.context.info.shard.is_encoder;
        let pooled = match &self.context.tasks.pooled {
            Some(Pooled::Embedder(embedder)) if embedder.is_last_token => ids.len() - 1..ids.len(),
            Some(Pooled::Embedder(embedder)) if !embedder.include_prompt => {
                input.prompt_length..ids.len()
            }
            Some(Pooled::Classifier(classifier)) if !classifier.is_per_token && !is_encoder => {
                let pad_token_id = match &classifier.pad_token {
                    Some(token) => self.context.text_processor.tokenizer.token_to_id(token),
                    None => classifier.pad_token_id,
                };
                let last = ids.iter().rposition(|id| Some(*id) != pad_token_id).unwrap_or(0);
                last..last + 1
            }
            _ => 0..ids.len(),
        };
        require!(!pooled.is_empty(), "an input has no tokens besides its prompt");
        let pair_start = input.pair_start.map(|position| position as u32);
        Ok(PoolingParams { start: pooled.start as u32, end: pooled.end as u32, pair_start })
    }
}
