//! The one task that owns the scheduler, and the handle through which others reach it.

use crate::error::{Error, Result};
use crate::scheduler::{
    AdapterInfo, Generated, Handle, Limits, Order, Output, Request, RequestId, Scheduler, Status,
};
use crate::shard::{Event, Shard};
use crate::text::Vocabulary;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;

type Command = Box<dyn FnOnce(&mut State) + Send>;
type Outcome = Result<Arc<AdapterInfo>>;

struct State {
    scheduler: Scheduler,
    /// Who waits for a download.
    waiters: HashMap<Handle, Vec<oneshot::Sender<Outcome>>>,
    replies: HashMap<RequestId, UnboundedSender<Result<Generated>>>,
}

/// Commands take effect in the order of the calls, even where the answer is awaited later.
#[derive(Clone)]
pub struct Driver {
    commands: UnboundedSender<Command>,
    next_request: Arc<AtomicU64>,
}

impl Driver {
    /// The future does the work, and ends only if the shard fails.
    pub fn new(limits: Limits, shard: Shard) -> (Self, impl Future<Output = anyhow::Error>) {
        let (commands, inbox) = unbounded_channel();
        let state = State {
            scheduler: Scheduler::new(limits),
            waiters: HashMap::new(),
            replies: HashMap::new(),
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

    pub fn submit(&self, request: Request) -> Replies {
        let (id, (sender, receiver)) =
            (self.next_request.fetch_add(1, Relaxed), unbounded_channel());
        self.tell(Box::new(move |state| {
            state.replies.insert(id, sender);
            state.scheduler.submit(id, request, Instant::now());
        }));
        let cancel = move |state: &mut State| {
            state.replies.remove(&id);
            state.scheduler.cancel(id);
        };
        Replies { receiver, _guard: self.on_drop(cancel) }
    }

    pub async fn status(&self) -> Result<Status> {
        // Any command is followed by a plan, which drops what has expired.
        self.ask(|_| ()).await?;
        self.ask(|state| state.scheduler.status()).await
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
struct Guard {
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
    pub bytes: u64,
    pub vocabulary: Vocabulary,
    _guard: Guard,
}

/// A request's tokens. Dropping this cancels the request.
pub struct Replies {
    receiver: UnboundedReceiver<Result<Generated>>,
    _guard: Guard,
}

impl Replies {
    pub async fn next(&mut self) -> Result<Generated> {
        self.receiver.recv().await.ok_or_else(Error::stopping)?
    }
}

impl State {
    async fn run(
        mut self,
        mut commands: UnboundedReceiver<Command>,
        mut shard: Shard,
    ) -> anyhow::Error {
        loop {
            tokio::select! {
                Some(command) = commands.recv() => command(&mut self),
                event = shard.next_event() => match event {
                    Event::Stepped(result) => self.scheduler.stepped(result),
                    Event::Moved(moved) => self.scheduler.moved(moved, Instant::now()),
                    Event::Downloaded(handle, outcome) => {
                        self.scheduler.downloaded(handle, outcome, Instant::now());
                        self.notify(handle);
                    }
                    Event::Lost(error) => return error,
                },
            }
            while let Ok(command) = commands.try_recv() {
                command(&mut self);
            }
            for output in self.scheduler.plan(Instant::now()) {
                match output {
                    Output::Download(request) => shard.download(request),
                    Output::Move(order) => shard.send_move(order),
                    Output::Step(step) => shard.send_step(step),
                    Output::Reply(id, reply) => {
                        _ = self.replies.get(&id).map(|replies| replies.send(reply))
                    }
                }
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
