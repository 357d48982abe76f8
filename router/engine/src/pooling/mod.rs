//! Requests that end with their prompt: embeddings, classes and scores. They take the same queues
//! and steps as generation, and the shard pools their hidden states in place of sampling.

mod entities;
mod inputs;
pub mod postprocess;
mod templated;
mod texts;

pub use entities::Entity;
pub use inputs::{PoolingInput, TokenizedInput};
pub use texts::{Truncation, TruncationSide};

use crate::Engine;
use crate::driver::OutputSink;
use crate::generation::{RequestContext, RequestTimings, ServedAdapter};
use crate::memory::MemoryReservation;
use crate::resolver::AdapterSelector;
use lorabay_scheduler::SchedulerRequest;
use lorabay_types::proto::tasks::Pooled;
use lorabay_types::proto::{Classifier, Embedder};
use lorabay_types::{Error, ErrorKind, Result, proto, require};
use std::sync::Arc;
use std::time::Instant;
use templated::TemplateInputs;
use tokio::sync::mpsc::unbounded_channel;
use tracing::{Instrument, Span, info, info_span};
use tracing_opentelemetry::OpenTelemetrySpanExt;

/// What a number takes, and a token that has its own, from the shard's answer to the reply's JSON.
const BYTES_PER_VALUE: usize = 32;
const BYTES_PER_TOKEN: usize = 256;

#[derive(Clone, Default)]
pub struct PoolingOptions {
    /// Without it, a text past the limit is refused.
    pub truncation: Option<Truncation>,
    /// By default true, except for a chat.
    pub add_special_tokens: Option<bool>,
    pub cache_salt: Option<Arc<str>>,
}

/// A request that has its adapter, and so knows what it can be asked for.
pub struct PoolingRequest {
    permit: RequestContext,
    options: PoolingOptions,
    template: TemplateInputs,
    received: Instant,
    permitted: Instant,
}

pub struct PoolingResponse {
    pub adapter: Option<ServedAdapter>,
    /// In the order of the inputs.
    pub outputs: Vec<PoolingOutput>,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    /// For the reply.
    pub memory: MemoryReservation,
}

pub struct PoolingOutput {
    pub input: TokenizedInput,
    /// An embedding, or logits, which may have a row for each token.
    pub values: Vec<f32>,
}

impl PoolingRequest {
    pub async fn new(
        engine: &Engine,
        selector: AdapterSelector,
        count: usize,
        options: PoolingOptions,
    ) -> Result<Self> {
        require!(count > 0, "the input is empty");
        let received = Instant::now();
        let permit =
            RequestContext::new(engine, selector, count, options.cache_salt.clone()).await?;
        let template = TemplateInputs::default();
        Ok(Self { permit, options, template, received, permitted: Instant::now() })
    }

    pub fn embedder(&self) -> Result<Embedder> {
        let reason = match &self.permit.tasks.pooled {
            Some(Pooled::Embedder(embedder)) => return Ok(*embedder),
            Some(Pooled::PoolingRefusal(reason)) => reason,
            _ => "it is a classifier; use /classify",
        };
        Err(self.unsupported(&format!("gives no embeddings: {reason}")))
    }

    pub fn classifier(&self) -> Result<Classifier> {
        match &self.permit.tasks.pooled {
            Some(Pooled::Classifier(classifier)) => Ok(classifier.clone()),
            Some(Pooled::PoolingRefusal(reason)) => {
                Err(self.unsupported(&format!("cannot classify: {reason}")))
            }
            _ => Err(self.unsupported(
                "has no classification head; name an adapter whose task_type is SEQ_CLS or TOKEN_CLS",
            )),
        }
    }

    pub fn unsupported(&self, predicate: &str) -> Error {
        ErrorKind::InvalidRequest.error(format!("{} {predicate}", self.permit.subject()))
    }

    /// What precedes a text: the prompt that a request has `named`, or else the first of the `usual`
    /// names that there is. Only without those does the default apply.
    pub fn prompt(&self, named: Option<&str>, usual: &[&str]) -> Result<Arc<str>> {
        let settings = self.permit.tasks.text.as_ref();
        let find = |name: &str| settings?.prompts.get(name);
        if let Some(name) = named.filter(|name| find(name).is_none()) {
            let mut known = Vec::from_iter(settings.iter().flat_map(|own| own.prompts.keys()));
            known.sort();
            return Err(self.unsupported(&format!("has no prompt named {name:?}, only {known:?}")));
        }
        let default = settings.and_then(|own| own.default_prompt_name.as_deref());
        let mut names = named
            .into_iter()
            .chain(usual.iter().copied())
            .chain(default.filter(|_| usual.is_empty()));
        Ok(names.find_map(find).map_or("", String::as_str).into())
    }

    pub async fn run(self, engine: &Engine, inputs: Vec<PoolingInput>) -> Result<PoolingResponse> {
        let Self { permit, options, template, received, permitted } = &self;
        let (width, is_per_token) = match &permit.tasks.pooled {
            Some(Pooled::Classifier(own)) => (own.labels.len(), own.is_per_token),
            _ => (self.embedder()?.dimensions as usize, false),
        };
        let inputs = inputs::prepare(engine, permit, inputs, options, template, is_per_token);
        let inputs = inputs.instrument(info_span!("tokenize")).await?;
        let prompt_tokens: usize = inputs.iter().map(|input| input.prompt.token_ids.len()).sum();
        let (rows, mut memory) = (
            if is_per_token { prompt_tokens } else { inputs.len() },
            engine.memory.empty_reservation(),
        );
        memory.grow(rows.saturating_mul(width * BYTES_PER_VALUE + BYTES_PER_TOKEN))?;

        let request = |input: &TokenizedInput| {
            let pooling = Some(self.pooling(engine, input)?);
            Ok(SchedulerRequest {
                num_remaining_tokens: 1,
                pooling_params: pooling,
                ..permit.request(engine, &input.prompt)?
            })
        };
        let requests = inputs.iter().map(request).collect::<Result<Vec<_>>>()?;
        let ((sender, mut replies), submitted) = (unbounded_channel(), Instant::now());
        let submit = |(index, request)| {
            engine.driver.submit(
                request,
                OutputSink { index, sender: sender.clone(), grammar_matcher: None },
            )
        };
        let _guards = Vec::from_iter(requests.into_iter().enumerate().map(submit));
        drop(sender);

        let account = engine.metrics.usage.account(permit.share.tenant, permit.account());
        let unanswered = |input| PoolingOutput { input, values: Vec::new() };
        let mut outputs = Vec::from_iter(inputs.into_iter().map(unanswered));
        let (mut times, mut cached_tokens) = (None, 0);
        for _ in 0..outputs.len() {
            let (index, reply) = replies.recv().await.ok_or_else(Error::shutting_down)?;
            let (reply, output) = (reply?, &mut outputs[index]);
            let moments = [*received, *permitted, submitted];
            times.get_or_insert_with(|| {
                RequestTimings::observe(&engine.metrics, permit, moments, reply.admission)
            });
            let (tokens, cached) =
                (output.input.prompt.token_ids.len(), reply.admission.num_cached_tokens);
            engine.metrics.prompt_tokens.inc_by(tokens as u64);
            engine.metrics.cached_tokens.inc_by(cached as u64);
            account.add_prompt(tokens, cached);
            cached_tokens += cached;
            output
                .values
                .extend(reply.pooler_output.as_chunks().0.iter().copied().map(f32::from_le_bytes));
        }
        let times = times.unwrap_or_default();
        Span::current().set_attribute("gen_ai.usage.input_tokens", prompt_tokens as i64);
        info!(
            tenant = permit.share.tenant.0,
            adapter = permit.served_adapter.as_ref().map(|adapter| &*adapter.id),
            inputs = outputs.len(),
            prompt_tokens,
            adapter_wait_ms = times.adapter_wait.as_millis() as u64,
            queue_wait_ms = times.queue_wait.as_millis() as u64,
            total_ms = received.elapsed().as_millis() as u64,
            "Pooling finished"
        );
        Ok(PoolingResponse {
            adapter: permit.served_adapter.clone(),
            outputs,
            prompt_tokens,
            cached_tokens,
            memory,
        })
    }

    /// Which of an input's tokens count. The prefix cache may supply those before them.
    fn pooling(&self, engine: &Engine, input: &TokenizedInput) -> Result<proto::PoolingParams> {
        let ids = &input.prompt.token_ids;
        let tokens = match &self.permit.tasks.pooled {
            Some(Pooled::Embedder(own)) if own.is_last_token => ids.len() - 1..ids.len(),
            Some(Pooled::Embedder(own)) if !own.include_prompt => input.prompt_length..ids.len(),
            Some(Pooled::Classifier(own)) if !own.is_per_token && !engine.shard_info.is_encoder => {
                let pad_token_id = match &own.pad_token {
                    Some(token) => self.permit.text_processor.tokenizer.token_to_id(token),
                    None => own.pad_token_id,
                };
                let last = ids.iter().rposition(|id| Some(*id) != pad_token_id).unwrap_or(0);
                last..last + 1
            }
            _ => 0..ids.len(),
        };
        require!(!tokens.is_empty(), "an input has no tokens besides its prompt");
        let pair_start = input.pair_start.map(|position| position as u32);
        Ok(proto::PoolingParams { start: tokens.start as u32, end: tokens.end as u32, pair_start })
    }
}
