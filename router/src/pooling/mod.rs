//! Requests that end with their prompt: embeddings, classes and scores. They take the same queues
//! and steps as generation, and the shard pools their hidden states in place of sampling.

mod entities;
mod inputs;
mod templated;
mod texts;
pub mod values;

pub use entities::Entity;
pub use inputs::{Input, Prepared};
pub use texts::{Side, Truncation};

use crate::App;
use crate::driver::Listener;
use crate::error::{Error, Kind, Result, require};
use crate::generation::{Permit, Served, Times};
use crate::memory::Reservation;
use crate::naming::Selector;
use crate::proto::{self, Classifier, Embedder, tasks::Pooled};
use crate::scheduler::Request;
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
pub struct Options {
    /// Without it, a text past the limit is refused.
    pub truncation: Option<Truncation>,
    /// By default true, except for a chat.
    pub add_special_tokens: Option<bool>,
    pub cache_salt: Option<Arc<str>>,
}

/// A request that has its adapter, and so knows what it can be asked for.
pub struct Pooling {
    permit: Permit,
    options: Options,
    template: TemplateInputs,
    received: Instant,
    permitted: Instant,
}

pub struct Answers {
    pub adapter: Option<Served>,
    /// In the order of the inputs.
    pub outputs: Vec<Output>,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    /// For the reply.
    pub memory: Reservation,
}

pub struct Output {
    pub input: Prepared,
    /// An embedding, or logits, which may have a row for each token.
    pub values: Vec<f32>,
}

impl Pooling {
    pub async fn new(
        app: &App,
        selector: Selector,
        count: usize,
        options: Options,
    ) -> Result<Self> {
        require!(count > 0, "the input is empty");
        let received = Instant::now();
        let permit = Permit::new(app, selector, count, options.cache_salt.clone()).await?;
        let template = TemplateInputs::default();
        Ok(Self { permit, options, template, received, permitted: Instant::now() })
    }

    pub fn embedder(&self) -> Result<Embedder> {
        let reason = match &self.permit.tasks.pooled {
            Some(Pooled::Embedder(embedder)) => return Ok(*embedder),
            Some(Pooled::PoolingRefusal(reason)) => reason,
            _ => "it is a classifier; use /classify",
        };
        Err(self.refusal(&format!("gives no embeddings: {reason}")))
    }

    pub fn classifier(&self) -> Result<Classifier> {
        match &self.permit.tasks.pooled {
            Some(Pooled::Classifier(classifier)) => Ok(classifier.clone()),
            Some(Pooled::PoolingRefusal(reason)) => {
                Err(self.refusal(&format!("cannot classify: {reason}")))
            }
            _ => Err(self.refusal(
                "has no classification head; name an adapter whose task_type is SEQ_CLS or TOKEN_CLS",
            )),
        }
    }

    pub fn refusal(&self, predicate: &str) -> Error {
        Kind::Invalid.error(format!("{} {predicate}", self.permit.subject()))
    }

    /// What precedes a text: the prompt that a request has `named`, or else the first of the `usual`
    /// names that there is. Only without those does the default apply.
    pub fn prompt(&self, named: Option<&str>, usual: &[&str]) -> Result<Arc<str>> {
        let settings = self.permit.tasks.text.as_ref();
        let find = |name: &str| settings?.prompts.get(name);
        if let Some(name) = named.filter(|name| find(name).is_none()) {
            let mut known = Vec::from_iter(settings.iter().flat_map(|own| own.prompts.keys()));
            known.sort();
            return Err(self.refusal(&format!("has no prompt named {name:?}, only {known:?}")));
        }
        let default = settings.and_then(|own| own.default_prompt_name.as_deref());
        let mut names = named
            .into_iter()
            .chain(usual.iter().copied())
            .chain(default.filter(|_| usual.is_empty()));
        Ok(names.find_map(find).map_or("", String::as_str).into())
    }

    pub async fn run(self, app: &App, inputs: Vec<Input>) -> Result<Answers> {
        let Self { permit, options, template, received, permitted } = &self;
        let (width, is_per_token) = match &permit.tasks.pooled {
            Some(Pooled::Classifier(own)) => (own.labels.len(), own.is_per_token),
            _ => (self.embedder()?.dimensions as usize, false),
        };
        let inputs = inputs::prepare(app, permit, inputs, options, template, is_per_token);
        let inputs = inputs.instrument(info_span!("tokenize")).await?;
        let prompt_tokens: usize = inputs.iter().map(|input| input.prompt.ids.len()).sum();
        let (rows, mut memory) =
            (if is_per_token { prompt_tokens } else { inputs.len() }, app.memory.nothing());
        memory.grow(rows.saturating_mul(width * BYTES_PER_VALUE + BYTES_PER_TOKEN))?;

        let request = |input: &Prepared| {
            let pooling = Some(self.pooling(app, input)?);
            Ok(Request { tokens_left: 1, pooling, ..permit.request(app, &input.prompt)? })
        };
        let requests = inputs.iter().map(request).collect::<Result<Vec<_>>>()?;
        let ((sender, mut replies), submitted) = (unbounded_channel(), Instant::now());
        let submit = |(index, request)| {
            app.driver.submit(request, Listener { index, sender: sender.clone(), guide: None })
        };
        let _guards = Vec::from_iter(requests.into_iter().enumerate().map(submit));
        drop(sender);

        let account = app.metrics.usage.account(permit.share.tenant, permit.account());
        let unanswered = |input| Output { input, values: Vec::new() };
        let mut outputs = Vec::from_iter(inputs.into_iter().map(unanswered));
        let (mut times, mut cached_tokens) = (None, 0);
        for _ in 0..outputs.len() {
            let (index, reply) = replies.recv().await.ok_or_else(Error::stopping)?;
            let (reply, output) = (reply?, &mut outputs[index]);
            let moments = [*received, *permitted, submitted];
            times.get_or_insert_with(|| {
                Times::observe(&app.metrics, permit, moments, reply.admission)
            });
            let (tokens, cached) = (output.input.prompt.ids.len(), reply.admission.cached);
            app.metrics.prompt_tokens.inc_by(tokens as u64);
            app.metrics.cached_tokens.inc_by(cached as u64);
            account.add_prompt(tokens, cached);
            cached_tokens += cached;
            output
                .values
                .extend(reply.pooled.as_chunks().0.iter().copied().map(f32::from_le_bytes));
        }
        let times = times.unwrap_or_default();
        Span::current().set_attribute("gen_ai.usage.input_tokens", prompt_tokens as i64);
        info!(
            tenant = permit.share.tenant.0,
            adapter = permit.served.as_ref().map(|adapter| &*adapter.id),
            inputs = outputs.len(),
            prompt_tokens,
            adapter_wait_ms = times.adapter_wait.as_millis() as u64,
            queue_wait_ms = times.queue_wait.as_millis() as u64,
            total_ms = received.elapsed().as_millis() as u64,
            "Pooling finished"
        );
        Ok(Answers {
            adapter: permit.served.clone(),
            outputs,
            prompt_tokens,
            cached_tokens,
            memory,
        })
    }

    /// Which of an input's tokens count. The prefix cache may supply those before them.
    fn pooling(&self, app: &App, input: &Prepared) -> Result<proto::Pooling> {
        let ids = &input.prompt.ids;
        let tokens = match &self.permit.tasks.pooled {
            Some(Pooled::Embedder(own)) if own.is_last_token => ids.len() - 1..ids.len(),
            Some(Pooled::Embedder(own)) if !own.include_prompt => input.prompt_length..ids.len(),
            Some(Pooled::Classifier(own)) if !own.is_per_token && !app.shard.is_encoder => {
                let pad_token_id = match &own.pad_token {
                    Some(token) => self.permit.vocabulary.tokenizer.token_to_id(token),
                    None => own.pad_token_id,
                };
                let last = ids.iter().rposition(|id| Some(*id) != pad_token_id).unwrap_or(0);
                last..last + 1
            }
            _ => 0..ids.len(),
        };
        require!(!tokens.is_empty(), "an input has no tokens besides its prompt");
        let pair_start = input.pair_start.map(|position| position as u32);
        Ok(proto::Pooling { start: tokens.start as u32, end: tokens.end as u32, pair_start })
    }
}
