//! The driver's event loop. It feeds events to the scheduler, and executes the scheduler's actions.

use super::{Command, DownloadResult, OutputSink};
use crate::metrics::AdapterLoadMetrics;
use crate::policy::Tenants;
use crate::shard::{ShardEvent, ShardedClient};
use lorabay_scheduler::{
    Action, AdapterHandle, AdapterSpec, RequestId, Scheduler, SchedulerConfig, SchedulerRequest,
    TokenOutput,
};
use lorabay_text::GrammarMatcher;
use lorabay_types::proto::download_request::Origin;
use lorabay_types::{Draft, Error, ErrorKind, Requester, Result, TenantId, TenantShare};
use std::collections::HashMap;
use std::time::{Duration, Instant};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::{Interval, MissedTickBehavior};

/// How long a step, or the sampling of one that is already in flight, waits for grammar bitmasks.
/// Most are faster, and a slower one only makes its own request miss steps.
const BITMASK_TIMEOUT: Duration = Duration::from_millis(2);
/// How often time limits are checked.
const TICK_INTERVAL: Duration = Duration::from_millis(250);
/// A restart counts as a success once the shards have run for this long, even without a request.
const STABLE_UPTIME: Duration = Duration::from_secs(60);

/// The outcome of advancing one request's grammar.
struct BitmaskResult {
    id: RequestId,
    /// The matcher, the next token's bitmask, and the draft as far as the grammar allows it.
    advanced: Result<(GrammarMatcher, Vec<u8>, Draft)>,
}

pub struct State {
    pub scheduler: Scheduler,
    /// This is `None` while the shards restart.
    pub shards: Option<ShardedClient>,
    pub tenants: Tenants,
    /// Whether a request has finished on these shards.
    has_finished_request: bool,
    commands: UnboundedReceiver<Command>,
    ticks: Interval,
    /// The callers that wait for each adapter's download.
    download_waiters: HashMap<AdapterHandle, Vec<oneshot::Sender<DownloadResult>>>,
    sinks: HashMap<RequestId, OutputSink>,
    /// The grammar matchers that are computing their next bitmasks.
    bitmask_tasks: JoinSet<BitmaskResult>,
    load_metrics: AdapterLoadMetrics,
}

impl State {
    pub fn new(
        config: SchedulerConfig,
        shards: ShardedClient,
        commands: UnboundedReceiver<Command>,
        load_metrics: AdapterLoadMetrics,
    ) -> Self {
        let mut ticks = tokio::time::interval(TICK_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self {
            scheduler: Scheduler::new(config),
            shards: Some(shards),
            tenants: Tenants::default(),
            has_finished_request: false,
            commands,
            ticks,
            download_waiters: HashMap::new(),
            sinks: HashMap::new(),
            bitmask_tasks: JoinSet::new(),
            load_metrics,
        }
    }

    /// Runs the event loop, and returns only when the shards fail. It is safe to cancel.
    pub async fn run(&mut self) -> anyhow::Error {
        loop {
            while let Ok(command) = self.commands.try_recv() {
                command(self);
            }
            let actions = self.scheduler.schedule(Instant::now());
            self.execute(actions);
            self.notify_download_waiters();
            if let Err(cause) = self.handle_next_event().await {
                return cause;
            }
        }
    }

    /// Drops the failed shards, and returns whether they had been working well.
    pub fn on_shards_lost(&mut self) -> bool {
        self.scheduler.on_shards_lost(Instant::now());
        self.load_metrics.on_shards_lost();
        let was_stable =
            self.shards.take().is_some_and(|shards| shards.healthy_time() >= STABLE_UPTIME);
        std::mem::take(&mut self.has_finished_request) || was_stable
    }

    pub fn on_shards_restarted(&mut self, config: SchedulerConfig, shards: ShardedClient) {
        self.scheduler.on_shards_restarted(config);
        self.shards = Some(shards);
    }

    pub fn health(&self) -> Result<()> {
        let unhealthy_reason = match &self.shards {
            Some(shards) => shards.unhealthy_reason(),
            None => Some("the shards are restarting"),
        };
        unhealthy_reason.map_or(Ok(()), |reason| Err(ErrorKind::NotServing.error(reason)))
    }

    pub fn share_of(&self, tenant: TenantId) -> TenantShare {
        let unlisted = TenantShare { tenant, ..TenantShare::default() };
        self.tenants.get(tenant).map_or(unlisted, |listed| (&*listed).into())
    }

    pub fn acquire(
        &mut self,
        spec: AdapterSpec,
        requester: Requester,
        waiter: oneshot::Sender<DownloadResult>,
    ) -> Result<AdapterHandle> {
        let handle = self.scheduler.acquire_adapter(spec, requester, Instant::now())?;
        self.download_waiters.entry(handle).or_default().push(waiter);
        Ok(handle)
    }

    pub fn release(&mut self, handle: AdapterHandle) {
        if self.scheduler.release_adapter(handle) == 0 {
            self.download_waiters.remove(&handle);
        }
    }

    pub fn submit(&mut self, id: RequestId, request: SchedulerRequest, sink: OutputSink) {
        // A request's first sequence decides whether the queue admits all of its sequences.
        let admission = if sink.index == 0 {
            self.scheduler.check_queue_capacity(request.queue_key())
        } else {
            Ok(())
        };
        self.sinks.insert(id, sink);
        match admission {
            Ok(()) => self.scheduler.add_request(id, request, Instant::now()),
            Err(error) => self.send_output(id, Err(error)),
        }
    }

    pub fn abort(&mut self, id: RequestId) {
        self.sinks.remove(&id);
        self.scheduler.abort_request(id);
    }

    async fn handle_next_event(&mut self) -> anyhow::Result<()> {
        let shard_event = async { Some(self.shards.as_mut()?.next_event().await) };
        tokio::select! {
            Some(command) = self.commands.recv() => command(self),
            Some(Ok(result)) = self.bitmask_tasks.join_next() => self.apply_bitmask(result),
            _ = self.ticks.tick() => {
                self.scheduler.expire_timeouts(Instant::now());
                if let Some(shards) = &mut self.shards {
                    shards.tick(TICK_INTERVAL)?;
                }
            }
            Some(event) = shard_event => match event {
                ShardEvent::Stepped(result) => {
                    let actions = self.scheduler.update_from_output(result, Instant::now());
                    self.execute(actions);
                    self.wait_for_bitmasks().await;
                }
                ShardEvent::Moved(moved) => {
                    self.load_metrics.on_move_finished(&moved);
                    self.scheduler.on_move_finished(moved, Instant::now());
                }
                ShardEvent::Downloaded(handle, result) => {
                    self.load_metrics.on_load_finished(handle, result.is_ok());
                    self.scheduler.on_download_finished(handle, result, Instant::now());
                }
                ShardEvent::Abandoned(_) | ShardEvent::Pinged => {}
                ShardEvent::Lost(cause) => return Err(cause),
            },
        }
        Ok(())
    }

    fn execute(&mut self, actions: Vec<Action>) {
        for action in actions {
            match (action, &mut self.shards) {
                (Action::Output(id, output), _) => self.send_output(id, output),
                (Action::AdvanceGrammar { id, token_ids, draft }, _) => {
                    self.advance_grammar(id, token_ids, draft)
                }
                (Action::Download(mut request), Some(shards)) => {
                    if let Some(Origin::Adapter(adapter)) = &mut request.origin {
                        adapter.private_dirs = self.tenants.adapter_dirs();
                    }
                    self.load_metrics.on_download_started(request.handle);
                    shards.download(request);
                }
                (Action::Move { request, from }, Some(shards)) => {
                    self.load_metrics.on_move_started(&request, from);
                    shards.send_move(request);
                }
                (Action::Step(step), Some(shards)) => shards.send_step(step),
                (Action::GrammarBitmasks(bitmasks), Some(shards)) => shards.send_bitmasks(bitmasks),
                (_, None) => debug_assert!(false, "the scheduler knows that there are no shards"),
            }
        }
    }

    fn send_output(&mut self, id: RequestId, output: Result<TokenOutput>) {
        self.has_finished_request |= matches!(output, Ok(TokenOutput { is_last: true, .. }));
        if let Some(sink) = self.sinks.get(&id) {
            _ = sink.sender.send((sink.index, output));
        }
    }

    fn advance_grammar(&mut self, id: RequestId, token_ids: Vec<u32>, draft: Draft) {
        if let Some(sink) = self.sinks.get_mut(&id)
            && let Some(matcher) = sink.grammar_matcher.take()
        {
            let sender = sink.sender.clone();
            self.bitmask_tasks.spawn(async move {
                let advanced = tokio::select! {
                    advanced = matcher.advance(token_ids, draft) => advanced,
                    () = sender.closed() => Err(Error::shutting_down()),
                };
                BitmaskResult { id, advanced }
            });
        }
    }

    async fn wait_for_bitmasks(&mut self) {
        let deadline = tokio::time::Instant::now() + BITMASK_TIMEOUT;
        while let Ok(Some(Ok(result))) =
            tokio::time::timeout_at(deadline, self.bitmask_tasks.join_next()).await
        {
            self.apply_bitmask(result);
        }
    }

    fn apply_bitmask(&mut self, BitmaskResult { id, advanced }: BitmaskResult) {
        match advanced {
            Ok((matcher, bitmask, draft)) => {
                if let Some(sink) = self.sinks.get_mut(&id) {
                    sink.grammar_matcher = Some(matcher);
                }
                self.scheduler.set_grammar_bitmask(id, bitmask, draft);
            }
            Err(error) => {
                self.send_output(id, Err(error));
                self.scheduler.abort_request(id);
            }
        }
    }

    fn notify_download_waiters(&mut self) {
        self.download_waiters.retain(|handle, waiters| {
            let Some(result) = self.scheduler.download_result(*handle) else { return true };
            for waiter in waiters.drain(..) {
                _ = waiter.send(result.clone());
            }
            false
        });
    }
}

impl Drop for State {
    fn drop(&mut self) {
        for sink in self.sinks.values() {
            _ = sink.sender.send((sink.index, Err(Error::shutting_down())));
        }
    }
}
