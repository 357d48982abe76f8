//! The handle through which requests reach the scheduler.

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
    AdapterHandle, AdapterInfo, AdapterSpec, PauseMode, SchedulerConfig, SchedulerRequest,
    SchedulerStats, TierStatus, TokenOutput,
};
use lorabay_text::{GrammarMatcher, TextProcessor};
use lorabay_types::proto::{EncodedImage, ImageRequest, Tasks};
use lorabay_types::{Error, ErrorKind, Result, TenantId, Viewer};
use state::State;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;
use tokio::sync::watch;
use tracing::warn;

const PAUSE_POLL: Duration = Duration::from_millis(5);

type Command = Box<dyn FnOnce(&mut State) + Send>;
type Outcome = Result<Arc<AdapterInfo>>;

/// Where a request's tokens go, each with `index`.
pub struct OutputSink {
    pub index: usize,
    pub sender: UnboundedSender<(usize, Result<TokenOutput>)>,
    pub grammar_matcher: Option<GrammarMatcher>,
}

/// Commands take effect in the order of the calls, even where the answer is awaited later.
#[derive(Clone)]
pub struct Driver {
    commands: UnboundedSender<Command>,
    next_request: Arc<AtomicU64>,
}

impl Driver {
    /// The future does the work, and ends only if the shards fail for good.
    pub fn new<'a, P: ShardLauncher>(
        limits: SchedulerConfig,
        shards: ShardedClient,
        restarts: Supervisor<'a, P>,
        metrics: &Metrics,
    ) -> (Self, impl Future<Output = anyhow::Error> + use<'a, P>) {
        let (commands, inbox) = unbounded_channel();
        let state = State::new(limits.clone(), shards, inbox, metrics.loads.clone());
        let driving = restarts.drive(state, limits, metrics.restarts.clone());
        (Self { commands, next_request: Arc::default() }, driving)
    }

    /// Why nothing can be served now.
    pub async fn health(&self) -> Result<()> {
        self.ask(|state| state.health()).await?
    }

    pub fn acquire(&self, spec: AdapterSpec) -> impl Future<Output = Result<Lease>> + use<> {
        self.acquire_or_probe(spec, false)
    }

    /// A probe's id may be that of a private repository, so other callers see it only on success.
    pub fn acquire_or_probe(
        &self,
        spec: AdapterSpec,
        is_probe: bool,
    ) -> impl Future<Output = Result<Lease>> + use<> {
        let driver = self.clone();
        let pending = self.ask(move |state| {
            let pending = driver.begin_lease(state, spec)?;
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
        let cached = self.ask(move |state| {
            let version = state.scheduler.cached_version(&spec)?;
            Some((version, driver.begin_lease(state, AdapterSpec { version, ..spec })))
        });
        let Some((version, pending)) = cached.await? else { return Ok(None) };
        Ok(Some((version, pending?.downloaded().await?)))
    }

    fn begin_lease(&self, state: &mut State, spec: AdapterSpec) -> Result<PendingLease> {
        let (waiter, outcome) = oneshot::channel();
        let handle = state.acquire(spec, waiter)?;
        let guard = self.on_drop(move |state| state.release(handle));
        Ok(PendingLease { handle, outcome, guard })
    }

    /// Acquires a name for a tenant that may not own it, and so may not see why it fails.
    pub async fn acquire_for(&self, tenant: TenantId, spec: AdapterSpec) -> Result<Lease> {
        if tenant == spec.tenant {
            return self.acquire(spec).await;
        }
        self.acquire(spec.clone()).await.map_err(|error| {
            warn!(cause = error.message, "A tenant could not use an adapter of the operator's");
            spec.redact_error(Viewer::Tenant(tenant), &error)
        })
    }

    /// Has the shards keep requests out of these tenants' directories, as they are at each call.
    pub fn protect_dirs_of(&self, tenants: Tenants) {
        self.tell(Box::new(move |state| state.tenants = tenants));
    }

    /// Of all versions of a spec, the newest that some tier has.
    pub async fn cached_version(&self, spec: AdapterSpec) -> Result<Option<u64>> {
        self.ask(move |state| state.scheduler.cached_version(&spec)).await
    }

    pub async fn encode_image(&self, request: ImageRequest) -> Result<EncodedImage> {
        self.call(|shards| shards.encode_image(request)).await
    }

    /// For a call that the scheduler has no part in.
    async fn call<T, Call>(
        &self,
        start: impl FnOnce(&mut ShardedClient) -> Call + Send + 'static,
    ) -> Result<T>
    where
        Call: Future<Output = Result<T>> + Send + 'static,
    {
        let call = self.ask(|state| state.shards.as_mut().map(start)).await?;
        call.ok_or_else(|| ErrorKind::NotServing.error("the shards are restarting"))?.await
    }

    pub fn invalidate(&self, spec: AdapterSpec) {
        self.tell(Box::new(move |state| state.scheduler.invalidate(&spec)));
    }

    /// Dropping the guard cancels the request.
    pub fn submit(&self, request: SchedulerRequest, listener: OutputSink) -> DropGuard {
        let id = self.next_request.fetch_add(1, Relaxed);
        self.tell(Box::new(move |state| state.submit(id, request, listener)));
        self.on_drop(move |state| state.cancel(id))
    }

    pub async fn status(&self, viewer: Viewer) -> Result<TierStatus> {
        // Any command is followed by a plan, which drops what has expired.
        self.ask(|state| state.scheduler.expire_timeouts(Instant::now())).await?;
        self.ask(move |state| state.scheduler.status(viewer)).await
    }

    pub async fn stats(&self, idle_adapters: usize, viewer: Viewer) -> Result<SchedulerStats> {
        self.ask(move |state| state.scheduler.stats(idle_adapters, viewer)).await
    }

    /// Returns once no token will come until the pause ends.
    pub async fn pause(&self, by: TenantId, mode: PauseMode) -> Result<()> {
        self.tell(Box::new(move |state| state.scheduler.pause(by, Some(mode), Instant::now())));
        while self.ask(move |state| state.scheduler.is_pausing(by)).await? {
            tokio::time::sleep(PAUSE_POLL).await;
        }
        Ok(())
    }

    pub fn resume(&self, by: TenantId) {
        self.tell(Box::new(move |state| state.scheduler.pause(by, None, Instant::now())));
    }

    pub async fn is_paused(&self, tenant: TenantId) -> Result<bool> {
        self.ask(move |state| state.scheduler.is_paused(tenant)).await
    }

    fn tell(&self, command: Command) {
        // Once the task has ended, whoever waits for an answer sees its channel close.
        _ = self.commands.send(command);
    }

    fn ask<T, F>(&self, question: F) -> impl Future<Output = Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&mut State) -> T + Send + 'static,
    {
        let (sender, answer) = oneshot::channel();
        self.tell(Box::new(|state| _ = sender.send(question(state))));
        async { answer.await.map_err(|_| Error::shutting_down()) }
    }

    fn on_drop(&self, command: impl FnOnce(&mut State) + Send + Sync + 'static) -> DropGuard {
        DropGuard { driver: self.clone(), command: Some(Box::new(command)) }
    }
}

/// Undoes something exactly once, however its owner ends.
pub struct DropGuard {
    driver: Driver,
    command: Option<Undo>,
}

type Undo = Box<dyn FnOnce(&mut State) + Send + Sync>;

impl Drop for DropGuard {
    fn drop(&mut self) {
        if let Some(command) = self.command.take() {
            self.driver.tell(command);
        }
    }
}

/// A lease on an adapter that may still be downloading.
struct PendingLease {
    handle: AdapterHandle,
    outcome: oneshot::Receiver<Outcome>,
    guard: DropGuard,
}

impl PendingLease {
    async fn downloaded(self) -> Result<Lease> {
        let info = self.outcome.await.map_err(|_| Error::shutting_down())??;
        let metadata: Arc<AdapterMetadata> =
            info.metadata.clone().downcast().expect("every download attaches this type");
        Ok(Lease {
            handle: self.handle,
            digest: info.digest.clone(),
            source: info.source.clone(),
            text_processor: metadata.text_processor.clone(),
            metadata,
            info,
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

/// A downloaded adapter, which stays in some tier while this lives.
pub struct Lease {
    pub handle: AdapterHandle,
    pub digest: Arc<str>,
    pub source: String,
    pub text_processor: TextProcessor,
    pub info: Arc<AdapterInfo>,
    pub metadata: Arc<AdapterMetadata>,
    _guard: DropGuard,
}
