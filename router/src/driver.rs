//! The one task that owns the scheduler, and the handle through which others reach it.

use crate::error::{Error, Result};
use crate::grammar::Guide;
use crate::metrics::Loads;
use crate::scheduler::{
    AdapterInfo, Generated, Handle, Limits, Load, Order, Output, Request, RequestId, Scheduler,
    Status,
};
use crate::shard::{Event, Shards};
use crate::text::Vocabulary;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;
use tokio::task::JoinSet;

/// How long a step waits for masks. Most take less, and a slower one only makes its row miss steps.
const MASK_PATIENCE: Duration = Duration::from_millis(2);

type Command = Box<dyn FnOnce(&mut State) + Send>;
type Outcome = Result<Arc<AdapterInfo>>;
type Followed = (RequestId, Result<(Guide, Vec<u8>)>);

/// Where a request's tokens go, each with `index`.
pub struct Listener {
    pub index: usize,
    pub sender: UnboundedSender<(usize, Result<Generated>)>,
    pub guide: Option<Guide>,
}

struct State {
    scheduler: Scheduler,
    /// Who waits for a download.
    waiters: HashMap<Handle, Vec<oneshot::Sender<Outcome>>>,
    listeners: HashMap<RequestId, Listener>,
    /// Guides that are working out their next masks.
    masks: JoinSet<Followed>,
    loads: Loads,
}

/// Commands take effect in the order of the calls, even where the answer is awaited later.
#[derive(Clone)]
pub struct Driver {
    commands: UnboundedSender<Command>,
    next_request: Arc<AtomicU64>,
}

impl Driver {
    /// The future does the work, and ends only if the shard fails.
    pub fn new(
        limits: Limits,
        shard: Shards,
        loads: Loads,
    ) -> (Self, impl Future<Output = anyhow::Error>) {
        let (commands, inbox) = unbounded_channel();
        let state = State {
            scheduler: Scheduler::new(limits),
            waiters: HashMap::new(),
            listeners: HashMap::new(),
            masks: JoinSet::new(),
            loads,
        };
        (Self { commands, next_request: Arc::default() }, state.run(inbox, shard))
    }

    pub fn is_alive(&self) -> bool {
        !self.commands.is_closed()
    }

    pub fn acquire(&self, order: Order) -> impl Future<Output = Result<Lease>> + use<> {
        let (driver, (sender, outcome)) = (self.clone(), oneshot::channel());
        let acquired = self.ask(move |state| {
            let handle = state.scheduler.acquire(order, Instant::now());
            state.waiters.entry(handle).or_default().push(sender);
            state.notify(handle);
            (handle, driver.on_drop(move |state| state.release(handle)))
        });
        async move {
            let (handle, _guard) = acquired.await?;
            let info = outcome.await.map_err(|_| Error::stopping())??;
            Ok(Lease {
                handle,
                digest: info.digest.clone(),
                source: info.source.clone(),
                bytes: info.bytes,
                vocabulary: info.vocabulary.clone(),
                _guard,
            })
        }
    }

    pub async fn knows(&self, order: Order) -> Result<bool> {
        self.ask(move |state| state.scheduler.knows(&order)).await
    }

    pub fn forget(&self, order: Order) {
        self.tell(Box::new(move |state| state.scheduler.forget(&order)));
    }

    /// Dropping the guard cancels the request.
    pub fn submit(&self, request: Request, listener: Listener) -> Guard {
        let id = self.next_request.fetch_add(1, Relaxed);
        self.tell(Box::new(move |state| {
            state.listeners.insert(id, listener);
            state.scheduler.submit(id, request, Instant::now());
        }));
        self.on_drop(move |state| {
            state.listeners.remove(&id);
            state.scheduler.cancel(id);
        })
    }

    pub async fn status(&self) -> Result<Status> {
        // Any command is followed by a plan, which drops what has expired.
        self.ask(|_| ()).await?;
        self.ask(|state| state.scheduler.status()).await
    }

    pub async fn load(&self, idle_adapters: usize) -> Result<Load> {
        self.ask(move |state| state.scheduler.load(idle_adapters)).await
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
        async { answer.await.map_err(|_| Error::stopping()) }
    }

    fn on_drop(&self, command: impl FnOnce(&mut State) + Send + Sync + 'static) -> Guard {
        Guard { driver: self.clone(), command: Some(Box::new(command)) }
    }
}

/// Undoes something exactly once, however its owner ends.
pub struct Guard {
    driver: Driver,
    command: Option<Undo>,
}

type Undo = Box<dyn FnOnce(&mut State) + Send + Sync>;

impl Drop for Guard {
    fn drop(&mut self) {
        if let Some(command) = self.command.take() {
            self.driver.tell(command);
        }
    }
}

/// A downloaded adapter, which stays in some tier while this lives.
pub struct Lease {
    pub handle: Handle,
    pub digest: Arc<str>,
    pub source: String,
    pub bytes: u64,
    pub vocabulary: Vocabulary,
    _guard: Guard,
}

impl State {
    async fn run(
        mut self,
        mut commands: UnboundedReceiver<Command>,
        mut shard: Shards,
    ) -> anyhow::Error {
        loop {
            tokio::select! {
                Some(command) = commands.recv() => command(&mut self),
                Some(Ok(followed)) = self.masks.join_next() => self.allow(followed),
                event = shard.next_event() => match event {
                    Event::Stepped(result) => {
                        let replies = self.scheduler.stepped(result);
                        self.carry_out(replies, &mut shard);
                        self.await_masks().await;
                    }
                    Event::Moved(moved) => {
                        self.loads.moved(&moved);
                        self.scheduler.moved(moved, Instant::now());
                    }
                    Event::Downloaded(handle, outcome) => {
                        self.loads.downloaded(handle, outcome.is_ok());
                        self.scheduler.downloaded(handle, outcome, Instant::now());
                        self.notify(handle);
                    }
                    Event::Lost(error) => return error,
                },
            }
            while let Ok(command) = commands.try_recv() {
                command(&mut self);
            }
            let outputs = self.scheduler.plan(Instant::now());
            self.carry_out(outputs, &mut shard);
        }
    }

    fn carry_out(&mut self, outputs: Vec<Output>, shard: &mut Shards) {
        for output in outputs {
            match output {
                Output::Download(request) => {
                    self.loads.downloading(request.handle);
                    shard.download(request);
                }
                Output::Move { order, from } => {
                    self.loads.moving(&order, from);
                    shard.send_move(order);
                }
                Output::Step(step) => shard.send_step(step),
                Output::Reply(id, reply) => self.reply(id, reply),
            }
        }
    }

    fn reply(&mut self, id: RequestId, reply: Result<Generated>) {
        let Some(listener) = self.listeners.get_mut(&id) else { return };
        if let Ok(Generated { token, is_last: false, .. }) = &reply
            && let Some(guide) = listener.guide.take()
        {
            let (token, reader) = (token.id, listener.sender.clone());
            self.masks.spawn(async move {
                tokio::select! {
                    followed = guide.follow(token) => (id, followed),
                    () = reader.closed() => (id, Err(Error::stopping())),
                }
            });
        }
        _ = listener.sender.send((listener.index, reply));
    }

    async fn await_masks(&mut self) {
        let deadline = tokio::time::Instant::now() + MASK_PATIENCE;
        while let Ok(Some(Ok(followed))) =
            tokio::time::timeout_at(deadline, self.masks.join_next()).await
        {
            self.allow(followed);
        }
    }

    fn allow(&mut self, (id, outcome): Followed) {
        match outcome {
            Ok((guide, mask)) => {
                self.listeners.entry(id).and_modify(|listener| listener.guide = Some(guide));
                self.scheduler.allow(id, mask);
            }
            Err(error) => {
                self.reply(id, Err(error));
                self.scheduler.cancel(id);
            }
        }
    }

    fn notify(&mut self, handle: Handle) {
        let Some(outcome) = self.scheduler.outcome(handle) else { return };
        for waiter in self.waiters.remove(&handle).unwrap_or_default() {
            _ = waiter.send(outcome.clone());
        }
    }

    fn release(&mut self, handle: Handle) {
        if self.scheduler.release(handle) == 0 {
            self.waiters.remove(&handle);
        }
    }
}
