//! The one task that owns the scheduler: it feeds it events, and carries out its plans.

use super::{Command, Outcome, OutputSink};
use crate::metrics::Loads;
use crate::policy::Tenants;
use crate::shard::{ShardEvent, ShardedClient};
use lorabay_scheduler::{
    Action, AdapterHandle, AdapterSpec, RequestId, Scheduler, SchedulerConfig, SchedulerRequest,
    TokenOutput,
};
use lorabay_text::GrammarMatcher;
use lorabay_types::proto::download_request::Origin;
use lorabay_types::{Draft, Error, ErrorKind, Result};
use std::collections::HashMap;
use std::time::{Duration, Instant};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::{Interval, MissedTickBehavior};

/// How long a step waits for masks. Most take less, and a slower one only makes its row miss steps.
const MASK_TIMEOUT: Duration = Duration::from_millis(2);
/// How often time limits are checked.
const TICK: Duration = Duration::from_millis(250);
/// Shards that work for this long have started well, even if no request came.
const SOUND_START: Duration = Duration::from_secs(60);

type Followed = (RequestId, Result<(GrammarMatcher, Vec<u8>, Draft)>);

pub struct State {
    pub scheduler: Scheduler,
    /// `None` while they restart.
    pub shards: Option<ShardedClient>,
    pub tenants: Tenants,
    /// Whether a request has finished on these shards.
    has_served: bool,
    commands: UnboundedReceiver<Command>,
    ticks: Interval,
    /// Who waits for a download.
    waiters: HashMap<AdapterHandle, Vec<oneshot::Sender<Outcome>>>,
    listeners: HashMap<RequestId, OutputSink>,
    /// Guides that are working out their next masks.
    masks: JoinSet<Followed>,
    loads: Loads,
}

impl State {
    pub fn new(
        limits: SchedulerConfig,
        shards: ShardedClient,
        commands: UnboundedReceiver<Command>,
        loads: Loads,
    ) -> Self {
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self {
            scheduler: Scheduler::new(limits),
            shards: Some(shards),
            tenants: Tenants::default(),
            has_served: false,
            commands,
            ticks,
            waiters: HashMap::new(),
            listeners: HashMap::new(),
            masks: JoinSet::new(),
            loads,
        }
    }

    /// Ends only if there are shards, and they fail. Nothing is lost if it is dropped before.
    pub async fn work(&mut self) -> anyhow::Error {
        loop {
            while let Ok(command) = self.commands.try_recv() {
                command(self);
            }
            let outputs = self.scheduler.schedule(Instant::now());
            self.carry_out(outputs);
            self.tell_waiters();
            if let Err(cause) = self.take_event().await {
                return cause;
            }
        }
    }

    /// Returns whether they had been working well.
    pub fn lose_shards(&mut self) -> bool {
        self.scheduler.on_shards_lost(Instant::now());
        self.loads.interrupt();
        let has_lasted = self.shards.take().is_some_and(|shards| shards.worked() >= SOUND_START);
        std::mem::take(&mut self.has_served) || has_lasted
    }

    pub fn resume(&mut self, limits: SchedulerConfig, shards: ShardedClient) {
        self.scheduler.on_shards_restarted(limits);
        self.shards = Some(shards);
    }

    pub fn health(&self) -> Result<()> {
        let trouble =
            self.shards.as_ref().map_or(Some("the shards are restarting"), ShardedClient::worry);
        trouble.map_or(Ok(()), |trouble| Err(ErrorKind::NotServing.error(trouble)))
    }

    pub fn acquire(
        &mut self,
        spec: AdapterSpec,
        waiter: oneshot::Sender<Outcome>,
    ) -> Result<AdapterHandle> {
        let handle = self.scheduler.acquire_adapter(spec, Instant::now())?;
        self.waiters.entry(handle).or_default().push(waiter);
        Ok(handle)
    }

    pub fn release(&mut self, handle: AdapterHandle) {
        if self.scheduler.release_adapter(handle) == 0 {
            self.waiters.remove(&handle);
        }
    }

    pub fn submit(&mut self, id: RequestId, request: SchedulerRequest, listener: OutputSink) {
        // A generation is let in or refused whole, by its first output.
        let verdict = if listener.index == 0 {
            self.scheduler.check_queue_capacity(request.queue_key())
        } else {
            Ok(())
        };
        self.listeners.insert(id, listener);
        match verdict {
            Ok(()) => self.scheduler.add_request(id, request, Instant::now()),
            Err(error) => self.reply(id, Err(error)),
        }
    }

    pub fn cancel(&mut self, id: RequestId) {
        self.listeners.remove(&id);
        self.scheduler.abort_request(id);
    }

    async fn take_event(&mut self) -> anyhow::Result<()> {
        let answer = async { Some(self.shards.as_mut()?.next_event().await) };
        tokio::select! {
            Some(command) = self.commands.recv() => command(self),
            Some(Ok(followed)) = self.masks.join_next() => self.allow(followed),
            _ = self.ticks.tick() => {
                self.scheduler.expire_timeouts(Instant::now());
                self.shards.as_mut().map(|shards| shards.tick(TICK)).transpose()?;
            }
            Some(event) = answer => match event {
                ShardEvent::Stepped(result) => {
                    let replies = self.scheduler.update_from_output(result);
                    self.carry_out(replies);
                    self.await_masks().await;
                }
                ShardEvent::Moved(moved) => {
                    self.loads.moved(&moved);
                    self.scheduler.on_move_finished(moved, Instant::now());
                }
                ShardEvent::Downloaded(handle, outcome) => {
                    self.loads.downloaded(handle, outcome.is_ok());
                    self.scheduler.on_download_finished(handle, outcome, Instant::now());
                }
                ShardEvent::Abandoned(_) | ShardEvent::Pinged => {}
                ShardEvent::Lost(cause) => return Err(cause),
            },
        }
        Ok(())
    }

    fn carry_out(&mut self, outputs: Vec<Action>) {
        for output in outputs {
            match (output, &mut self.shards) {
                (Action::Output(id, reply), _) => self.reply(id, reply),
                (Action::AdvanceGrammar(id, tokens, draft), _) => self.follow(id, tokens, draft),
                (Action::Download(mut request), Some(shards)) => {
                    if let Some(Origin::Adapter(adapter)) = &mut request.origin {
                        adapter.private_dirs = self.tenants.adapter_dirs();
                    }
                    self.loads.downloading(request.handle);
                    shards.download(request);
                }
                (Action::Move { order, from }, Some(shards)) => {
                    self.loads.moving(&order, from);
                    shards.send_move(order);
                }
                (Action::Step(step), Some(shards)) => shards.send_step(step),
                (_, None) => debug_assert!(false, "the scheduler knows that there are no shards"),
            }
        }
    }

    fn reply(&mut self, id: RequestId, reply: Result<TokenOutput>) {
        self.has_served |= matches!(reply, Ok(TokenOutput { is_last: true, .. }));
        if let Some(listener) = self.listeners.get(&id) {
            _ = listener.sender.send((listener.index, reply));
        }
    }

    fn follow(&mut self, id: RequestId, tokens: Vec<u32>, draft: Draft) {
        if let Some(listener) = self.listeners.get_mut(&id)
            && let Some(guide) = listener.grammar_matcher.take()
        {
            let reader = listener.sender.clone();
            self.masks.spawn(async move {
                tokio::select! {
                    followed = guide.advance(tokens, draft) => (id, followed),
                    () = reader.closed() => (id, Err(Error::shutting_down())),
                }
            });
        }
    }

    async fn await_masks(&mut self) {
        let deadline = tokio::time::Instant::now() + MASK_TIMEOUT;
        while let Ok(Some(Ok(followed))) =
            tokio::time::timeout_at(deadline, self.masks.join_next()).await
        {
            self.allow(followed);
        }
    }

    fn allow(&mut self, (id, outcome): Followed) {
        match outcome {
            Ok((guide, mask, draft)) => {
                self.listeners
                    .entry(id)
                    .and_modify(|listener| listener.grammar_matcher = Some(guide));
                self.scheduler.set_grammar_bitmask(id, mask, draft);
            }
            Err(error) => {
                self.reply(id, Err(error));
                self.scheduler.abort_request(id);
            }
        }
    }

    fn tell_waiters(&mut self) {
        self.waiters.retain(|handle, waiters| {
            let Some(outcome) = self.scheduler.download_result(*handle) else { return true };
            waiters.drain(..).for_each(|waiter| _ = waiter.send(outcome.clone()));
            false
        });
    }
}

impl Drop for State {
    fn drop(&mut self) {
        for listener in self.listeners.values() {
            _ = listener.sender.send((listener.index, Err(Error::shutting_down())));
        }
    }
}
