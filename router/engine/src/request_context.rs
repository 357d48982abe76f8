//! The resources that a request holds from its admission to its last token.

use crate::config::BASE_MODEL;
use crate::info::EngineInfo;
use crate::inputs::TokenizedPrompt;
use crate::metrics::VersionCounters;
use crate::policy::ConcurrencyPermit;
use crate::resolver::ResolvedAdapter;
use lorabay_registry::{Account, OTHER_ADAPTERS, split_version};
use lorabay_scheduler::{AdapterHandle, SchedulerRequest, TenantShare};
use lorabay_text::TextProcessor;
use lorabay_types::proto::Tasks;
use lorabay_types::proto::tasks::Pooled;
use lorabay_types::{Priority, Requester, Result, require};
use std::ops::Range;
use std::sync::Arc;

/// Holds a request's adapter lease and its slots of `--max-concurrent-requests`.
pub struct RequestContext {
    pub info: Arc<EngineInfo>,
    adapter: Option<ResolvedAdapter>,
    pub served_adapter: Option<ServedAdapter>,
    pub share: TenantShare,
    priority: Priority,
    /// Only requests with equal salts share cached prefixes.
    pub cache_salt: Option<Arc<str>>,
    /// The adapter's text processor, or the base model's if the request has no adapter.
    pub text_processor: TextProcessor,
    pub tasks: Arc<Tasks>,
    _permit: ConcurrencyPermit,
}

/// Identifies the adapter that produced a response.
#[derive(Clone)]
pub struct ServedAdapter {
    pub id: String,
    /// The ids of a merge's members. A single adapter has only its own id here.
    pub members: Vec<String>,
    /// The version of each member that is an upload.
    pub versions: Vec<Option<u32>>,
    pub digest: Arc<str>,
    /// The digest of its tokenizer, chat templates and generation config, which `digest` omits.
    pub tokenizer_digest: Arc<str>,
    pub source: String,
    pub(crate) counters: Option<Arc<VersionCounters>>,
}

impl ServedAdapter {
    pub fn is_merge(&self) -> bool {
        self.members != [&*self.id]
    }

    /// Returns the version that served the request, if the adapter is a single upload.
    pub fn version(&self) -> Option<u32> {
        if self.is_merge() { None } else { self.versions[0] }
    }

    /// Returns the members' versions as in `2,,5`, or `None` if no member is an upload.
    pub fn joined_versions(&self) -> Option<String> {
        let text = |version: &Option<u32>| version.map(|n| n.to_string()).unwrap_or_default();
        let has_uploads = self.versions.iter().any(Option::is_some);
        has_uploads.then(|| Vec::from_iter(self.versions.iter().map(text)).join(","))
    }

    /// Returns the name that its tokens are billed to, which is its id without a version number.
    pub(crate) fn account_name(&self) -> &str {
        match split_version(&self.id) {
            Some((name, _)) if self.version().is_some() => name,
            _ => &self.id,
        }
    }
}

impl RequestContext {
    /// Creates the context of a request for the base model.
    pub fn new(
        info: Arc<EngineInfo>,
        Requester { share, priority }: Requester,
        cache_salt: Option<Arc<str>>,
        permit: ConcurrencyPermit,
    ) -> Self {
        Self {
            adapter: None,
            served_adapter: None,
            share,
            priority,
            cache_salt,
            text_processor: info.text_processor.clone(),
            tasks: info.tasks.clone(),
            info,
            _permit: permit,
        }
    }

    /// Makes the request run on an adapter, with that adapter's tokenizer and tasks.
    pub fn with_adapter(self, id: String, members: Vec<String>, adapter: ResolvedAdapter) -> Self {
        let lease = &adapter.lease;
        let served_adapter = ServedAdapter {
            id,
            members,
            versions: adapter.versions.clone(),
            digest: lease.digest.clone(),
            tokenizer_digest: lease.text_processor.digest.clone(),
            source: lease.source.clone(),
            counters: adapter.counters.clone(),
        };
        Self {
            text_processor: lease.text_processor.clone(),
            tasks: lease.metadata.tasks.clone(),
            served_adapter: Some(served_adapter),
            adapter: Some(adapter),
            ..self
        }
    }

    pub fn requester(&self) -> Requester {
        Requester { share: self.share, priority: self.priority }
    }

    pub fn adapter_handle(&self) -> Option<AdapterHandle> {
        self.adapter.as_ref().map(|adapter| adapter.lease.handle)
    }

    /// Returns what the request's tokens are billed to.
    pub fn account(&self) -> Account {
        let tenant = self.share.tenant;
        let is_private = self.adapter.as_ref().is_some_and(|adapter| adapter.lease.is_private);
        let (adapter, version) = match &self.served_adapter {
            None => (BASE_MODEL, None),
            // The operator's callers all see the same rows, but not each other's repositories.
            Some(_) if is_private && tenant.is_operator() => (OTHER_ADAPTERS, None),
            Some(adapter) => (adapter.account_name(), adapter.version()),
        };
        Account { tenant, adapter: adapter.into(), version }
    }

    /// Names the adapter or the base model for an error message.
    pub fn model_description(&self) -> String {
        match &self.served_adapter {
            Some(adapter) => format!("adapter '{}'", adapter.id),
            None => "the base model".into(),
        }
    }

    pub fn check_supports_generation(&self) -> Result<()> {
        let (kind, route) = match self.tasks.pooled {
            Some(Pooled::Classifier(_)) => ("a classifier", "/classify"),
            _ => ("an encoder", "/v1/embeddings"),
        };
        require!(
            self.tasks.generates,
            "{} is {kind}, and generates no text; use {route}",
            self.model_description()
        );
        Ok(())
    }

    /// Builds the fields of a scheduler request that generation and pooling have in common.
    pub fn scheduler_request(&self, prompt: &TokenizedPrompt) -> Result<SchedulerRequest> {
        let adapter_start = self.adapter_start(&prompt.token_ids);
        let bidirectional_spans = self.bidirectional_spans(prompt);
        for span in &bidirectional_spans {
            require!(
                span.start == adapter_start || !span.contains(&adapter_start),
                "the adapter's invocation begins within an image"
            );
        }
        Ok(SchedulerRequest {
            adapter: self.adapter_handle(),
            adapter_start,
            share: self.share,
            priority: self.priority,
            token_ids: prompt.token_ids.clone(),
            cache_salt: self.cache_salt.clone(),
            images: prompt.images.clone(),
            bidirectional_spans,
            ..SchedulerRequest::default()
        })
    }

    /// Returns the first position that the adapter applies to. An aLoRA applies from the last
    /// occurrence of its invocation tokens, and not at all if the prompt lacks them.
    fn adapter_start(&self, token_ids: &[u32]) -> usize {
        let invocation = &self.tasks.invocation_tokens[..];
        if invocation.is_empty() {
            return 0;
        }
        let mut windows = token_ids.windows(invocation.len());
        windows.rposition(|window| window == invocation).unwrap_or(usize::MAX)
    }

    /// Returns the ranges of tokens that all attend to each other, which no step may split.
    fn bidirectional_spans(&self, prompt: &TokenizedPrompt) -> Vec<Range<usize>> {
        let shard = &self.info.shard;
        let mut spans = Vec::new();
        if shard.vision.as_ref().is_some_and(|vision| vision.is_bidirectional) {
            for image in &prompt.images {
                spans.push(image.start as usize..image.end as usize);
            }
        }
        if shard.is_encoder {
            spans.push(0..prompt.token_ids.len());
        }
        spans
    }
}
