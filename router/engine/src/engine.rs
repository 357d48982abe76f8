//! The engine's interface to the APIs.

use crate::config::EngineConfig;
use crate::driver::{Driver, ShardLauncher, Supervisor};
use crate::generation::{self, GenerateRequest, GenerationStream, ValidRequest, Validator};
use crate::info::EngineInfo;
use crate::inputs::InputProcessor;
use crate::memory::{MemoryBudget, MemoryReservation};
use crate::metrics::{MAX_ADAPTERS_IN_METRICS, Metrics, ServerInfo};
use crate::pauses::Pauses;
use crate::policy::ConcurrencyLimiter;
use crate::pooling::{PoolingInput, PoolingOptions, PoolingRequest, PoolingResponse};
use crate::request_context::RequestContext;
use crate::resolver::{AdapterResolver, AdapterSelector, DeferredLoads};
use crate::submission::{Submission, Task};
use crate::tokenize::{self, DetokenizeResponse, TokenizeRequest, TokenizeResponse};
use crate::usage::{Ledger, UsageStorage};
use lorabay_registry::{DayRange, UsageRow, open_store};
use lorabay_scheduler::{PauseMode, TierStatus};
use lorabay_types::{Caller, Error, Requester, Result, TenantId, Viewer, Work, require};
use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use tracing::{Instrument, info_span};

const MAX_CACHE_SALT_BYTES: usize = 1024;
const IDLE_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Serves generation and pooling requests. All APIs share one engine.
pub struct Engine {
    config: EngineConfig,
    info: Arc<EngineInfo>,
    limiter: Arc<ConcurrencyLimiter>,
    resolver: AdapterResolver,
    input_processor: Arc<InputProcessor>,
    validator: Validator,
    driver: Driver,
    metrics: Arc<Metrics>,
    ledger: Arc<Ledger>,
    pauses: Arc<Pauses>,
}

impl Engine {
    /// Starts the shards. The returned future runs the scheduler, and ends only if the shards fail
    /// permanently. `python` is the interpreter that runs the sandboxes and boto3.
    pub async fn start<'a, L: ShardLauncher>(
        config: EngineConfig,
        python: &Path,
        launcher: &'a mut L,
    ) -> anyhow::Result<(Arc<Self>, impl Future<Output = anyhow::Error> + use<'a, L>)> {
        // This comes first, so that a bad registry fails the start before the model is loaded.
        let store = open_store(&config.storage.registry, python).await?;
        let template = config.chat.chat_template.as_deref();
        let (supervisor, shards) = Supervisor::start(
            launcher,
            config.shard_timeouts(),
            config.faults.max_restarts,
            template,
        )
        .await?;
        let info = Arc::new(EngineInfo::new(&config, &shards)?);
        let tenants = config.access.tenants.clone();
        let metrics = Arc::new(Metrics::new(ServerInfo {
            model_name: config.served_model_name.clone(),
            kv_cache: (&info.shard).into(),
            max_active_adapters: config.adapters.max_active_adapters,
            tenants: tenants.clone(),
        })?);
        let (driver, scheduler_loop) =
            Driver::new(info.scheduler_config(&config), shards, supervisor, &metrics);
        let resolver = AdapterResolver::new(
            driver.clone(),
            &config,
            store,
            tenants,
            &info.shard.adapter_files,
            metrics.versions.clone(),
        )?;
        let memory =
            MemoryBudget::new(config.limits.max_reply_memory, config.access.tenants.is_enabled());
        let input_processor =
            Arc::new(InputProcessor::new(&config, &info, python, driver.clone(), memory));
        let engine = Self {
            limiter: ConcurrencyLimiter::new(config.limits.max_concurrent_requests),
            validator: Validator::new(&config, &info, python, input_processor.clone()),
            ledger: Ledger::new(UsageStorage::new(resolver.usage_log())),
            pauses: Pauses::new(driver.clone(), resolver.shared_documents()),
            config,
            info,
            resolver,
            input_processor,
            driver,
            metrics,
        };
        Ok((Arc::new(engine), scheduler_loop))
    }

    /// Validates a request, submits it to the scheduler, and returns the stream of its tokens.
    ///
    /// This waits for the first token, so that an error before it can still set the HTTP status.
    pub async fn generate(&self, request: GenerateRequest) -> Result<GenerationStream> {
        let mut submission = self.new_submission(Task::Generation, &request.selector);
        let shape = request.shape();
        let validated = self.validate(request, &mut submission).await;
        let (context, request) = validated.inspect_err(|error| submission.fail(error))?;
        let memory = self.reserve_memory(context.requester());
        GenerationStream::start(request, shape, context, submission, memory).await
    }

    /// Resolves the adapter of a pooling request with `num_inputs` inputs. The caller builds those
    /// inputs with the adapter's settings, and passes them to [`Self::pool`].
    pub async fn prepare_pooling(
        &self,
        selector: AdapterSelector,
        num_inputs: usize,
        options: PoolingOptions,
    ) -> Result<PoolingRequest> {
        require!(num_inputs > 0, "the input is empty");
        let mut submission = self.new_submission(Task::Pooling, &selector);
        let admitted = self.admit(selector, num_inputs, options.cache_salt.clone()).await;
        let context = admitted.inspect_err(|error| submission.fail(error))?;
        submission.on_adapter_resolved(&context);
        Ok(PoolingRequest::new(context, submission, options, self.input_processor.clone()))
    }

    /// Runs the model on each input, and returns its pooled output.
    pub async fn pool(
        &self,
        request: PoolingRequest,
        inputs: Vec<PoolingInput>,
    ) -> Result<PoolingResponse> {
        request.run(inputs).await
    }

    /// Tokenizes a prompt of any length with its adapter's tokenizer.
    pub async fn tokenize(
        &self,
        selector: AdapterSelector,
        request: TokenizeRequest,
    ) -> Result<TokenizeResponse> {
        let context = self.admit(selector, 1, None).await?;
        tokenize::tokenize(&self.input_processor, context, request).await
    }

    /// Decodes token ids with the adapter's tokenizer.
    pub async fn detokenize(
        &self,
        selector: AdapterSelector,
        token_ids: Vec<u32>,
        skip_special_tokens: bool,
    ) -> Result<DetokenizeResponse> {
        let context = self.admit(selector, 1, None).await?;
        let memory = self.reserve_memory(context.requester());
        tokenize::detokenize(context, token_ids, skip_special_tokens, memory).await
    }

    /// Returns the interface that lists, loads, uploads and removes named adapters.
    pub fn adapters(&self) -> &AdapterResolver {
        &self.resolver
    }

    pub fn config(&self) -> &EngineConfig {
        &self.config
    }

    pub fn info(&self) -> &EngineInfo {
        &self.info
    }

    /// Returns an empty reservation against `--max-reply-memory`, which a response can grow.
    pub fn reserve_memory(&self, requester: Requester) -> MemoryReservation {
        self.input_processor.memory.empty_reservation(requester)
    }

    /// Reports the usage of each tier, and the adapters that `viewer` may see.
    pub async fn status(&self, viewer: Viewer) -> Result<TierStatus> {
        self.driver.status(viewer).await
    }

    /// Returns the metrics that `caller` may see, in Prometheus's text format.
    pub async fn metrics(self: Arc<Self>, caller: &Caller) -> Result<String> {
        let viewer = caller.viewer();
        let mut stats = self.driver.stats(MAX_ADAPTERS_IN_METRICS, viewer).await?;
        if !self.config.access.shows_adapters_in_metrics(caller) {
            stats.status.adapters.clear();
        }
        let encode = move || {
            self.resolver.fill_version_numbers(&mut stats.status.adapters);
            self.metrics.scrape(&stats, &self.ledger, self.resolver.is_registry_up(), viewer)
        };
        Work::Listing.run((&*caller.tenant).into(), encode).await
    }

    /// Returns the usage of all replicas that `caller` may see, and the memory for its response.
    pub async fn usage(
        &self,
        caller: &Caller,
        range: DayRange,
    ) -> Result<(Vec<UsageRow>, MemoryReservation)> {
        let requester = (&*caller.tenant).into();
        let _permit = Work::Usage.acquire(requester).await;
        let mut memory = self.reserve_memory(requester);
        let rows = self.ledger.storage.query(range, caller.viewer(), &mut memory).await?;
        Ok((rows, memory))
    }

    /// Writes usage to the registry at intervals. It is safe to cancel.
    pub async fn store_usage_periodically(&self) -> Infallible {
        self.ledger.storage.flush_periodically().await
    }

    /// Writes the remaining usage. Call this once the requests have ended.
    pub async fn store_remaining_usage(&self) {
        self.ledger.storage.flush_finally().await;
    }

    /// Counts an HTTP or gRPC request in `lorabay_requests_total`.
    pub fn count_request(&self, route: &str, status: &str) {
        self.metrics.requests.with_label_values(&[route, status]).inc();
    }

    /// Fails while the shards are stuck or restarting, and once the server is stopping.
    pub async fn health(&self) -> Result<()> {
        self.check_not_stopping()?;
        self.driver.health().await
    }

    /// Pauses a tenant's requests, or all requests if the tenant is the operator. It returns once
    /// those requests generate no further token.
    pub async fn pause(&self, tenant: TenantId, mode: PauseMode) -> Result<()> {
        self.pauses.pause(tenant, mode).await
    }

    pub async fn resume(&self, tenant: TenantId) -> Result<()> {
        self.pauses.resume(tenant).await
    }

    pub async fn is_paused(&self, tenant: TenantId) -> Result<bool> {
        self.pauses.is_paused(tenant).await
    }

    /// Loads the adapters that the flags name, joins other replicas' pauses, and returns the loads
    /// that can wait.
    pub async fn prepare_to_serve(&self) -> Result<DeferredLoads> {
        let loads = self.resolver.preload(&self.config, self.info.shard.host_bytes).await?;
        self.pauses.join_replicas().await;
        Ok(loads)
    }

    /// Runs the deferred loads, follows changes to the registry and the tenants file, and deletes
    /// abandoned uploads.
    pub async fn run_background_tasks(&self, loads: DeferredLoads) {
        // A removed tenant has no key, so nobody else could end its pause.
        let tenants =
            self.config.access.tenants.watch_file(|removed| self.pauses.end_here(removed));
        let preloads = self.resolver.fill_host_memory(loads);
        tokio::join!(preloads, self.resolver.watch_registry(), self.resolver.clean_up(), tenants);
    }

    /// Rejects new requests, and waits until the open ones have ended.
    pub async fn drain(&self) {
        self.limiter.close();
        while !self.limiter.is_idle() {
            tokio::time::sleep(IDLE_POLL_INTERVAL).await;
        }
    }

    /// Fails once [`Self::drain`] has been called.
    pub fn check_not_stopping(&self) -> Result<()> {
        if self.limiter.is_closed() { Err(Error::shutting_down()) } else { Ok(()) }
    }

    fn new_submission(&self, task: Task, selector: &AdapterSelector) -> Submission {
        let tenant = selector.tenant.clone();
        Submission::new(
            task,
            tenant,
            self.driver.clone(),
            self.metrics.clone(),
            self.ledger.clone(),
        )
    }

    /// Checks what needs no adapter first, so that a bad request starts no download.
    async fn validate(
        &self,
        mut request: GenerateRequest,
        submission: &mut Submission,
    ) -> Result<(RequestContext, ValidRequest)> {
        generation::check_params(&request)?;
        generation::record_request_attributes(&request, &self.config.served_model_name);
        let selector = std::mem::take(&mut request.selector);
        let num_sequences = request.prompts.len().saturating_mul(request.n);
        let context = self.admit(selector, num_sequences, request.cache_salt.clone()).await?;
        submission.on_adapter_resolved(&context);
        let request = self.validator.validate(request, &context).await?;
        Ok((context, request))
    }

    /// Counts a request against the limits on concurrency and on requests per minute, and leases
    /// its adapter, which may have to be downloaded first.
    async fn admit(
        &self,
        selector: AdapterSelector,
        num_sequences: usize,
        cache_salt: Option<Arc<str>>,
    ) -> Result<RequestContext> {
        require!(
            cache_salt.as_ref().is_none_or(|salt| salt.len() <= MAX_CACHE_SALT_BYTES),
            "`cache_salt` has more than {MAX_CACHE_SALT_BYTES} bytes"
        );
        let tenant = selector.tenant.clone();
        let requester = Requester { share: (&*tenant).into(), priority: selector.priority };
        let adapter_id = selector.choice.id();
        let members = selector.choice.members();
        let num_slots =
            num_sequences.max(self.limiter.slots_for_body(&tenant, selector.parsed_bytes));
        let permit =
            self.limiter.try_acquire(&tenant, adapter_id.clone(), requester.priority, num_slots)?;
        self.ledger.admit_request(&tenant)?;
        let adapter = self.resolver.resolve(selector).instrument(info_span!("adapter")).await?;
        let context = RequestContext::new(self.info.clone(), requester, cache_salt, permit);
        Ok(match adapter_id.zip(adapter) {
            Some((id, adapter)) => context.with_adapter(id, members, adapter),
            None => context,
        })
    }
}
