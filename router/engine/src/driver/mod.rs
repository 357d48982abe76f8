//! The driver is the one task that owns the scheduler and talks to the shards. The rest of the
//! engine reaches it through the [`Driver`] handle, which sends it closures to run.

mod freshness;
mod revalidation;
mod state;
mod supervisor;

pub use freshness::{Freshness, RevalidationPolicy};
pub use supervisor::{RestartSettings, ShardLauncher, Supervisor};

use crate::metrics::Metrics;
use crate::policy::Tenants;
use crate::shard::ShardedClient;
use lorabay_scheduler::{
    AdapterHandle, AdapterInfo, AdapterSpec, PauseMode, PrefillProgress, RequestId,
    SchedulerConfig, SchedulerRequest, SchedulerStats, TierStatus, TokenOutput,
};
use lorabay_text::{GrammarMatcher, TextProcessor};
use lorabay_types::proto::{EncodedImage, ImageRequest, Tasks};
use lorabay_types::{Error, ErrorKind, Priority, Requester, Result, TenantId, Viewer};
use state::State;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;
use tokio::sync::watch;
use tracing::warn;

const PAUSE_POLL_INTERVAL: Duration = Duration::from_millis(5);

type Command = Box<dyn FnOnce(&mut State) + Send>;
type DownloadResult = Result<Arc<AdapterInfo>>;

/// Receives a sequence's outputs, each tagged with `index`.
pub struct OutputSink {
    pub index: usize,
    pub sender: UnboundedSender<(usize, Result<TokenOutput>)>,
    pub grammar_matcher: Option<GrammarMatcher>,
}

/// A handle to the driver task. Commands take effect in the order of the calls, even if their
/// results are awaited later.
#[derive(Clone)]
pub struct Driver {
    commands: UnboundedSender<Command>,
    next_request_id: Arc<AtomicU64>,
}

impl Driver {
    /// Returns the handle, and the task's future, which ends only if the shards fail permanently.
    pub fn new<'a, L: ShardLauncher>(
        config: SchedulerConfig,
        shards: ShardedClient,
        supervisor: Supervisor<'a, L>,
        metrics: &Metrics,
    ) -> (Self, impl Future<Output = anyhow::Error> + use<'a, L>) {
        let (commands, inbox) = unbounded_channel();
        let state = State::new(config.clone(), shards, inbox, metrics.loads.clone());
        let task = supervisor.run(state, config, metrics.restarts.clone());
        (Self { commands, next_request_id: Arc::default() }, task)
    }

    /// Fails with the reason if the shards cannot serve at the moment.
    pub async fn health(&self) -> Result<()> {
        self.query(|state| state.health()).await?
    }

    /// Leases an adapter for its own tenant, and waits for its download if no tier has it.
    pub fn acquire(&self, spec: AdapterSpec) -> impl Future<Output = Result<Lease>> + use<> {
        self.acquire_or_probe(spec.tenant, Priority::default(), spec, false)
    }

    /// Leases an adapter. A probe tries, without a Hub token, an id that may name a private
    /// repository. It therefore stays out of other callers' status until its download succeeds.
    pub fn acquire_or_probe(
        &self,
        tenant: TenantId,
        priority: Priority,
        spec: AdapterSpec,
        is_probe: bool,
    ) -> impl Future<Output = Result<Lease>> + use<> {
        let driver = self.clone();
        let pending = self.query(move |state| {
            let requester = Requester { share: state.share_of(tenant), priority };
            let pending = driver.begin_lease(state, spec, requester)?;
            if is_probe {
                state.scheduler.mark_as_probe(pending.handle);
            }
            Ok::<_, Error>(pending)
        });
        async move { pending.await??.downloaded().await }
    }

    /// Acquires the newest version of a spec that some tier has, and returns its number too.
    pub async fn acquire_cached(&self, spec: AdapterSpec) -> Result<Option<(u64, Lease)>> {
        let driver = self.clone();
        let cached = self.query(move |state| {
            let version = state.scheduler.cached_version(&spec)?;
            let requester = state.share_of(spec.tenant).into();
            Some((version, driver.begin_lease(state, AdapterSpec { version, ..spec }, requester)))
        });
        let Some((version, pending)) = cached.await? else { return Ok(None) };
        Ok(Some((version, pending?.downloaded().await?)))
    }

    fn begin_lease(
        &self,
        state: &mut State,
        spec: AdapterSpec,
        requester: Requester,
    ) -> Result<PendingLease> {
        let (waiter, result) = oneshot::channel();
        let handle = state.acquire(spec, requester, waiter)?;
        let guard = self.on_drop(move |state| state.release(handle));
        Ok(PendingLease { handle, result, guard })
    }

    /// Leases a named adapter for a tenant. If the name is the operator's, errors are redacted.
    pub async fn acquire_for(
        &self,
        tenant: TenantId,
        priority: Priority,
        spec: AdapterSpec,
    ) -> Result<Lease> {
        if tenant == spec.tenant {
            return self.acquire_or_probe(tenant, priority, spec, false).await;
        }
        self.acquire_or_probe(tenant, priority, spec.clone(), false).await.map_err(|error| {
            warn!(cause = error.message, "A tenant could not use an adapter of the operator's");
            spec.redact_error(Viewer::Tenant(tenant), &error)
        })
    }

    /// Sets the tenants whose current directories every download lists as `private_dirs`.
    pub fn set_tenants(&self, tenants: Tenants) {
        self.send(Box::new(move |state| state.tenants = tenants));
    }

    /// Returns the newest version of a spec that some tier has.
    pub async fn cached_version(&self, spec: AdapterSpec) -> Result<Option<u64>> {
        self.query(move |state| state.scheduler.cached_version(&spec)).await
    }

    pub async fn encode_image(&self, request: ImageRequest) -> Result<EncodedImage> {
        self.call_shards(|shards| shards.encode_image(request)).await
    }

    /// Makes a call to the shards that does not involve the scheduler.
    async fn call_shards<T, Call>(
        &self,
        start: impl FnOnce(&mut ShardedClient) -> Call + Send + 'static,
    ) -> Result<T>
    where
        Call: Future<Output = Result<T>> + Send + 'static,
    {
        let call = self.query(|state| state.shards.as_mut().map(start)).await?;
        call.ok_or_else(|| ErrorKind::NotServing.error("the shards are restarting"))?.await
    }

    /// Makes the next lease on this spec read the adapter from its source again.
    pub fn invalidate(&self, spec: AdapterSpec) {
        self.send(Box::new(move |state| state.scheduler.invalidate(&spec)));
    }

    /// Adds a request to the scheduler.
    pub fn submit(&self, request: SchedulerRequest, sink: OutputSink) -> SubmittedRequest {
        let id = self.next_request_id.fetch_add(1, Relaxed);
        self.send(Box::new(move |state| state.submit(id, request, sink)));
        SubmittedRequest { id, _abort_on_drop: self.on_drop(move |state| state.abort(id)) }
    }

    /// Aborts requests, and then calls `on_aborted` in the driver task, with how far each had got
    /// through its prompt. By then their sinks have all the outputs that they will get.
    pub fn abort(
        &self,
        requests: HashMap<usize, SubmittedRequest>,
        on_aborted: impl FnOnce(HashMap<usize, PrefillProgress>) + Send + 'static,
    ) {
        self.send(Box::new(move |state| {
            let abort = |(index, request): (usize, SubmittedRequest)| {
                let progress = state.scheduler.prefill_progress(request.id);
                state.abort(request.id);
                (index, progress)
            };
            on_aborted(requests.into_iter().map(abort).collect());
        }));
    }

    pub async fn status(&self, viewer: Viewer) -> Result<TierStatus> {
        // The scheduler runs after every command, and then drops what has expired.
        self.query(|state| state.scheduler.expire_timeouts(Instant::now())).await?;
        self.query(move |state| state.scheduler.status(viewer)).await
    }

    pub async fn stats(&self, idle_adapters: usize, viewer: Viewer) -> Result<SchedulerStats> {
        self.query(move |state| state.scheduler.stats(idle_adapters, viewer)).await
    }

    /// Returns once the requests that a tenant's pause covers generate no further token.
    pub async fn wait_until_paused(&self, tenant: TenantId) -> Result<()> {
        while self.query(move |state| state.scheduler.is_pausing(tenant)).await? {
            tokio::time::sleep(PAUSE_POLL_INTERVAL).await;
        }
        Ok(())
    }

    /// Starts a pause or, without a mode, ends it.
    pub fn set_pause(&self, tenant: TenantId, mode: Option<PauseMode>) {
        self.send(Box::new(move |state| state.scheduler.pause(tenant, mode, Instant::now())));
    }

    pub async fn is_paused(&self, tenant: TenantId) -> Result<bool> {
        self.query(move |state| state.scheduler.is_paused(tenant)).await
    }

    fn send(&self, command: Command) {
        // If the task has ended, whoever waits for a result sees its channel close.
        _ = self.commands.send(command);
    }

    /// Runs a closure in the driver task, and returns its result.
    fn query<T, F>(&self, read: F) -> impl Future<Output = Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&mut State) -> T + Send + 'static,
    {
        let (sender, result) = oneshot::channel();
        self.send(Box::new(|state| _ = sender.send(read(state))));
        async { result.await.map_err(|_| Error::shutting_down()) }
    }

    fn on_drop(&self, command: impl FnOnce(&mut State) + Send + Sync + 'static) -> DropGuard {
        DropGuard { driver: self.clone(), command: Some(Box::new(command)) }
    }
}

/// A request in the scheduler. Dropping it aborts the request.
pub struct SubmittedRequest {
    id: RequestId,
    _abort_on_drop: DropGuard,
}

/// Sends the driver a clean-up command when it is dropped, so that it runs exactly once.
struct DropGuard {
    driver: Driver,
    command: Option<CleanUp>,
}

type CleanUp = Box<dyn FnOnce(&mut State) + Send + Sync>;

impl Drop for DropGuard {
    fn drop(&mut self) {
        if let Some(command) = self.command.take() {
            self.driver.send(command);
        }
    }
}

/// A lease on an adapter that may still be downloading.
struct PendingLease {
    handle: AdapterHandle,
    result: oneshot::Receiver<DownloadResult>,
    guard: DropGuard,
}

impl PendingLease {
    async fn downloaded(self) -> Result<Lease> {
        let info = self.result.await.map_err(|_| Error::shutting_down())??;
        let metadata: Arc<AdapterMetadata> =
            info.metadata.clone().downcast().expect("every download attaches this type");
        Ok(Lease {
            handle: self.handle,
            digest: info.digest.clone(),
            source: info.source.clone(),
            text_processor: metadata.text_processor.clone(),
            metadata,
            info,
            is_private: false,
            _guard: self.guard,
        })
    }
}

/// The facts about a downloaded adapter that the scheduler stores without reading them.
pub struct AdapterMetadata {
    pub text_processor: TextProcessor,
    pub tasks: Arc<Tasks>,
    /// When its source was last checked. Only adapters without a name are checked again.
    pub freshness: watch::Sender<Freshness>,
}

/// Keeps a downloaded adapter in some tier for as long as it lives.
pub struct Lease {
    pub handle: AdapterHandle,
    pub digest: Arc<str>,
    pub source: String,
    pub text_processor: TextProcessor,
    pub info: Arc<AdapterInfo>,
    pub metadata: Arc<AdapterMetadata>,
    /// Whether only a caller's own Hub token could read it, or one of its members.
    pub is_private: bool,
    _guard: DropGuard,
}
