//! What a request holds from its arrival to its last token.

use super::tokenized::TokenizedPrompt;
use crate::Engine;
use crate::policy::ConcurrencyPermit;
use crate::resolver::{AdapterSelector, ResolvedAdapter};
use lorabay_registry::split_version;
use lorabay_scheduler::{AdapterHandle, SchedulerRequest, TenantShare};
use lorabay_text::TextProcessor;
use lorabay_types::proto::Tasks;
use lorabay_types::proto::tasks::Pooled;
use lorabay_types::{Result, require};
use std::sync::Arc;
use tracing::{Instrument, info_span};

const MAX_SALT_BYTES: usize = 1024;

/// The weights that a request runs on, and its share of `--max-concurrent-requests`.
pub struct RequestContext {
    adapter: Option<ResolvedAdapter>,
    pub served_adapter: Option<ServedAdapter>,
    pub share: TenantShare,
    /// Only requests with equal salts share cached prefixes.
    pub cache_salt: Option<Arc<str>>,
    pub text_processor: TextProcessor,
    pub tasks: Arc<Tasks>,
    _places: ConcurrencyPermit,
}

/// The adapter behind a reply.
#[derive(Clone)]
pub struct ServedAdapter {
    pub id: String,
    /// The ids in a merge, or just its own.
    pub members: Vec<String>,
    /// For each of those that is an upload.
    pub versions: Vec<Option<u32>>,
    pub digest: Arc<str>,
    /// Of its tokenizer, chat templates and generation config, which `digest` does not cover.
    pub tokenizer_digest: Arc<str>,
    pub source: String,
}

impl RequestContext {
    pub async fn new(
        engine: &Engine,
        selector: AdapterSelector,
        sequences: usize,
        cache_salt: Option<Arc<str>>,
    ) -> Result<Self> {
        require!(
            cache_salt.as_ref().is_none_or(|salt| salt.len() <= MAX_SALT_BYTES),
            "`cache_salt` has more than {MAX_SALT_BYTES} bytes"
        );
        let (id, members) = (selector.choice.id(), selector.choice.members());
        let share = TenantShare {
            tenant: selector.tenant.id,
            weight: selector.tenant.weight.unwrap_or(1.0),
        };
        let places = engine.limiter.try_acquire(&selector.tenant, id.clone(), sequences)?;
        let adapter = engine.resolver.resolve(selector).instrument(info_span!("adapter")).await?;
        let lease = adapter.as_ref().map(|own| &own.lease);
        let served =
            id.zip(adapter.as_ref()).map(|(id, ResolvedAdapter { lease, versions, .. })| {
                ServedAdapter {
                    id,
                    members,
                    versions: versions.clone(),
                    digest: lease.digest.clone(),
                    tokenizer_digest: lease.text_processor.digest.clone(),
                    source: lease.source.clone(),
                }
            });
        Ok(Self {
            text_processor: lease.map_or(&engine.text_processor, |own| &own.text_processor).clone(),
            tasks: lease.map_or(&engine.tasks, |own| &own.metadata.tasks).clone(),
            adapter,
            served_adapter: served,
            share,
            cache_salt,
            _places: places,
        })
    }

    pub fn handle(&self) -> Option<AdapterHandle> {
        self.adapter.as_ref().map(|own| own.lease.handle)
    }

    /// How errors call its weights.
    pub fn subject(&self) -> String {
        self.served_adapter
            .as_ref()
            .map_or("the base model".into(), |own| format!("adapter '{}'", own.id))
    }

    /// What its tokens are billed to: the adapter's id, without the number of a version.
    pub fn account(&self) -> &str {
        let Some(ServedAdapter { id, versions, .. }) = &self.served_adapter else {
            return crate::BASE_MODEL;
        };
        let is_upload = matches!(versions[..], [Some(_)]);
        split_version(id).filter(|_| is_upload).map_or(id, |(name, _)| name)
    }

    pub(super) fn check_generates(&self) -> Result<()> {
        let (kind, route) = match self.tasks.pooled {
            Some(Pooled::Classifier(_)) => ("a classifier", "/classify"),
            _ => ("an encoder", "/v1/embeddings"),
        };
        let subject = self.subject();
        require!(self.tasks.generates, "{subject} is {kind}, and generates no text; use {route}");
        Ok(())
    }

    /// The part of a request that computes its prompt.
    pub fn request(&self, engine: &Engine, prompt: &TokenizedPrompt) -> Result<SchedulerRequest> {
        let (ids, images) = (&prompt.token_ids, prompt.images.clone());
        let adapter_start = match &self.tasks.invocation_tokens[..] {
            [] => 0,
            tokens => {
                ids.windows(tokens.len()).rposition(|run| run == tokens).unwrap_or(usize::MAX)
            }
        };
        let is_bidirectional =
            engine.shard_info.vision.as_ref().is_some_and(|own| own.is_bidirectional);
        let runs = images.iter().map(|image| image.start as usize..image.end as usize);
        let mut units = Vec::from_iter(runs.filter(|_| is_bidirectional));
        units.extend(engine.shard_info.is_encoder.then_some(0..ids.len()));
        require!(
            units.iter().all(|unit| unit.start == adapter_start || !unit.contains(&adapter_start)),
            "the adapter's invocation begins within an image"
        );
        Ok(SchedulerRequest {
            adapter: self.handle(),
            adapter_start,
            share: self.share,
            token_ids: ids.clone(),
            cache_salt: self.cache_salt.clone(),
            images,
            bidirectional_spans: units,
            ..SchedulerRequest::default()
        })
    }
}
