//! The router's side of proto/shard.proto. All shards get the same calls, and answer as one.

mod answers;
mod calls;
mod watchdog;

pub use watchdog::Timeouts;

use crate::error::{Kind, Result};
use crate::proto::{self, image_reply::Outcome, r#move::Tier};
use crate::scheduler::{AdapterInfo, Handle, Limits};
use crate::text::Vocabularies;
use anyhow::{Context, anyhow};
use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::Semaphore;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::task::JoinSet;
use tonic::transport::{Channel, Endpoint};
use watchdog::Watchdog;

/// For each kind of source, so that one which is down holds up no other's.
const CHECKS_AT_ONCE: usize = 24;
/// With the wait for a turn.
const CHECK_TIMEOUT: Duration = Duration::from_secs(30);

pub enum Event {
    Stepped(proto::StepResult),
    Moved(proto::Moved),
    Downloaded(Handle, Result<AdapterInfo>),
    /// A download has ended long after it was reported as failed.
    Abandoned(Handle),
    Pinged,
    Lost(anyhow::Error),
}

pub struct Shards {
    pub info: proto::ShardInfo,
    pub vocabularies: Arc<Vocabularies>,
    channels: Vec<Channel>,
    steps: Vec<UnboundedSender<proto::Step>>,
    moves: Vec<UnboundedSender<proto::Move>>,
    /// What calls report before they end.
    answers: UnboundedReceiver<Event>,
    reporter: UnboundedSender<Event>,
    /// Dropped with the rest, so that nothing is heard of shards that have been given up.
    calls: JoinSet<Event>,
    /// The turns to check a source, by its kind.
    check_turns: HashMap<String, Arc<Semaphore>>,
    timeouts: Timeouts,
    watchdog: Watchdog,
}

impl Shards {
    /// The sockets are in the order of the ranks. `read` gets the model's tokenizer files.
    pub async fn connect(
        sockets: &[PathBuf],
        timeouts: Timeouts,
        read: impl FnOnce(proto::Vocabulary) -> anyhow::Result<Arc<Vocabularies>>,
    ) -> anyhow::Result<Self> {
        let (mut channels, mut infos) = (Vec::new(), Vec::new());
        for socket in sockets {
            let endpoint = Endpoint::new(format!("unix://{}", socket.display()))?;
            let channel = endpoint.connect().await.context("cannot reach the shard")?;
            infos.push(calls::client(&channel).info(proto::InfoRequest {}).await?.into_inner());
            channels.push(channel);
        }
        let mut info = infos.into_iter().reduce(answers::smallest).context("there is no shard")?;
        let files = info.vocabulary.take().unwrap_or_default();
        let vocabularies = read(files).context("cannot use the model's tokenizer")?;

        let (steps, runs) =
            calls::open(&channels, async |mut client, steps| client.run(steps).await);
        let (moves, movers) =
            calls::open(&channels, async |mut client, moves| client.move_adapters(moves).await);
        let (mut calls, (reporter, answers)) = (JoinSet::new(), unbounded_channel());
        calls.spawn(calls::forward(runs, |first, _| first, Event::Stepped, reporter.clone()));
        calls.spawn(calls::forward(movers, answers::moved, Event::Moved, reporter.clone()));
        calls.spawn(calls::next_ping(channels.clone()));
        let watchdog = Watchdog::default();
        Ok(Self {
            info,
            vocabularies,
            channels,
            steps,
            moves,
            answers,
            reporter,
            calls,
            check_turns: HashMap::new(),
            timeouts,
            watchdog,
        })
    }

    /// As much of the limits as these shards can keep to.
    pub fn narrow(&self, limits: Limits) -> Limits {
        let info = &self.info;
        Limits {
            pool_bytes: limits.pool_bytes.min(info.pool_bytes),
            host_bytes: limits.host_bytes.min(info.host_bytes),
            cache: limits.cache.narrow(&info.into()),
            step_tokens: limits.step_tokens.min(info.step_tokens as usize),
            steps_in_flight: limits.steps_in_flight.min(info.steps_in_flight as usize),
            ..limits
        }
    }

    pub async fn next_event(&mut self) -> Event {
        let mut event = tokio::select! {
            biased;
            Some(event) = self.answers.recv() => event,
            Some(ended) = self.calls.join_next() => {
                ended.unwrap_or_else(|panic| Event::Lost(panic.into()))
            }
            else => Event::Lost(anyhow!("a shard failed")),
        };
        match &mut event {
            Event::Stepped(_) => self.watchdog.steps.answered(),
            Event::Moved(moved) => {
                self.watchdog.moves.answered();
                if moved.r#move.is_some_and(|order| order.to() == Tier::Nowhere) {
                    moved.error = None;
                }
            }
            Event::Abandoned(handle) => {
                self.send_move(proto::Move { handle: *handle, to: Tier::Nowhere.into() })
            }
            Event::Pinged => _ = self.calls.spawn(calls::next_ping(self.channels.clone())),
            Event::Downloaded(..) => {}
            Event::Lost(_) => return event,
        }
        self.watchdog.heard();
        event
    }

    /// A failure to send shows as [`Event::Lost`].
    pub fn send_step(&mut self, step: proto::Step) {
        self.watchdog.steps.asked();
        broadcast(&self.steps, step);
    }

    pub fn send_move(&mut self, order: proto::Move) {
        self.watchdog.moves.asked();
        broadcast(&self.moves, order);
    }

    pub fn download(&mut self, request: proto::DownloadRequest) {
        let (channels, vocabularies) = (self.channels.clone(), self.vocabularies.clone());
        let (handle, reporter) = (request.handle, self.reporter.clone());
        let download =
            calls::download(channels, request, self.info.pool_bytes, vocabularies, Instant::now());
        self.calls.spawn(calls::within(self.timeouts.download, handle, download, reporter));
    }

    /// Asks what a cached adapter's source holds now. One shard can answer for all.
    pub fn check_source(
        &mut self,
        check: proto::SourceCheck,
    ) -> impl Future<Output = Result<proto::SourceVersion>> + use<> {
        let mut client = calls::client(&self.channels[0]);
        let source = check.adapter.as_ref().map_or("", |adapter| adapter.source());
        let turns = self.check_turns.entry(source.into());
        let turns = turns.or_insert_with(|| Semaphore::new(CHECKS_AT_ONCE).into()).clone();
        let call = async move {
            let _turn = turns.acquire().await;
            let reply = client.check_source(check).await;
            let reply = reply.map_err(|_| Kind::Unavailable.error("the shard did not answer"))?;
            answers::source_version(reply.into_inner())
        };
        async {
            let answer = tokio::time::timeout(CHECK_TIMEOUT, call).await;
            answer.map_err(|_| Kind::Unavailable.error("its source did not answer in time"))?
        }
    }

    /// The features come back to the router, so that any shard can compute the request again.
    pub fn encode_image(
        &self,
        request: proto::ImageRequest,
    ) -> impl Future<Output = Result<proto::EncodedImage>> + use<> {
        let mut client = calls::client(&self.channels[0]);
        async move {
            match client.encode_image(request).await.map(|reply| reply.into_inner().outcome) {
                Ok(Some(Outcome::Encoded(image))) => Ok(image),
                Ok(Some(Outcome::Invalid(reason))) => Err(Kind::Invalid.error(reason)),
                Ok(Some(Outcome::Unavailable(reason))) => Err(Kind::Unavailable.error(reason)),
                _ => Err(Kind::NotServing.error("the shard failed while it encoded the image")),
            }
        }
    }

    /// Fails if they are stuck.
    pub fn tick(&mut self, length: Duration) -> anyhow::Result<()> {
        self.watchdog.tick(length, self.timeouts)
    }

    pub fn worry(&self) -> Option<&'static str> {
        self.watchdog.worry(self.timeouts)
    }

    pub fn worked(&self) -> Duration {
        self.watchdog.worked()
    }
}

fn broadcast<T: Clone>(senders: &[UnboundedSender<T>], message: T) {
    for (sender, message) in senders.iter().zip(std::iter::repeat_n(message, senders.len())) {
        _ = sender.send(message);
    }
}
