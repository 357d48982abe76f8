//! The router's side of proto/shard.proto. All shards get the same calls, and answer as one.

mod calls;
mod responses;
mod watchdog;

pub use watchdog::ShardTimeouts;

use anyhow::{Context, anyhow};
use lorabay_scheduler::{AdapterHandle, AdapterInfo, SchedulerConfig};
use lorabay_text::TextProcessorCache;
use lorabay_types::proto::image_response::Outcome;
use lorabay_types::proto::move_request::Tier;
use lorabay_types::{ErrorKind, Result, proto};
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

pub enum ShardEvent {
    Stepped(proto::StepResult),
    Moved(proto::MoveResult),
    Downloaded(AdapterHandle, Result<AdapterInfo>),
    /// A download has ended long after it was reported as failed.
    Abandoned(AdapterHandle),
    Pinged,
    Lost(anyhow::Error),
}

pub struct ShardedClient {
    pub info: proto::ShardInfo,
    pub text_processors: Arc<TextProcessorCache>,
    channels: Vec<Channel>,
    steps: Vec<UnboundedSender<proto::Step>>,
    moves: Vec<UnboundedSender<proto::MoveRequest>>,
    /// What calls report before they end.
    answers: UnboundedReceiver<ShardEvent>,
    reporter: UnboundedSender<ShardEvent>,
    /// Dropped with the rest, so that nothing is heard of shards that have been given up.
    calls: JoinSet<ShardEvent>,
    /// The turns to check a source, by its kind.
    check_turns: HashMap<String, Arc<Semaphore>>,
    timeouts: ShardTimeouts,
    watchdog: Watchdog,
}

impl ShardedClient {
    /// The sockets are in the order of the ranks. `read` gets the model's tokenizer files.
    pub async fn connect(
        sockets: &[PathBuf],
        timeouts: ShardTimeouts,
        read: impl FnOnce(proto::TokenizerFiles) -> anyhow::Result<Arc<TextProcessorCache>>,
    ) -> anyhow::Result<Self> {
        let (mut channels, mut infos) = (Vec::new(), Vec::new());
        for socket in sockets {
            let endpoint = Endpoint::new(format!("unix://{}", socket.display()))?;
            let channel = endpoint.connect().await.context("cannot reach the shard")?;
            infos.push(calls::client(&channel).info(proto::InfoRequest {}).await?.into_inner());
            channels.push(channel);
        }
        let mut info =
            infos.into_iter().reduce(responses::smallest).context("there is no shard")?;
        let files = info.tokenizer_files.take().unwrap_or_default();
        let vocabularies = read(files).context("cannot use the model's tokenizer")?;

        let (steps, runs) =
            calls::open(&channels, async |mut client, steps| client.execute_steps(steps).await);
        let (moves, movers) =
            calls::open(&channels, async |mut client, moves| client.move_adapters(moves).await);
        let (mut calls, (reporter, answers)) = (JoinSet::new(), unbounded_channel());
        calls.spawn(calls::forward(runs, |first, _| first, ShardEvent::Stepped, reporter.clone()));
        calls.spawn(calls::forward(movers, responses::moved, ShardEvent::Moved, reporter.clone()));
        calls.spawn(calls::next_ping(channels.clone()));
        let watchdog = Watchdog::default();
        Ok(Self {
            info,
            text_processors: vocabularies,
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
    pub fn narrow(&self, limits: SchedulerConfig) -> SchedulerConfig {
        let info = &self.info;
        SchedulerConfig {
            pool_bytes: limits.pool_bytes.min(info.pool_bytes),
            host_bytes: limits.host_bytes.min(info.host_bytes),
            kv_cache: limits.kv_cache.clamp_to(&info.into()),
            max_num_batched_tokens: limits
                .max_num_batched_tokens
                .min(info.max_num_batched_tokens as usize),
            steps_in_flight: limits.steps_in_flight.min(info.steps_in_flight as usize),
            ..limits
        }
    }

    pub async fn next_event(&mut self) -> ShardEvent {
        let mut event = tokio::select! {
            biased;
            Some(event) = self.answers.recv() => event,
            Some(ended) = self.calls.join_next() => {
                ended.unwrap_or_else(|panic| ShardEvent::Lost(panic.into()))
            }
            else => ShardEvent::Lost(anyhow!("a shard failed")),
        };
        match &mut event {
            ShardEvent::Stepped(_) => self.watchdog.steps.answered(),
            ShardEvent::Moved(moved) => {
                self.watchdog.moves.answered();
                if moved.request.is_some_and(|order| order.to() == Tier::Nowhere) {
                    moved.error = None;
                }
            }
            ShardEvent::Abandoned(handle) => {
                self.send_move(proto::MoveRequest { handle: *handle, to: Tier::Nowhere.into() })
            }
            ShardEvent::Pinged => _ = self.calls.spawn(calls::next_ping(self.channels.clone())),
            ShardEvent::Downloaded(..) => {}
            ShardEvent::Lost(_) => return event,
        }
        self.watchdog.heard();
        event
    }

    /// A failure to send shows as [`ShardEvent::Lost`].
    pub fn send_step(&mut self, step: proto::Step) {
        self.watchdog.steps.asked();
        broadcast(&self.steps, step);
    }

    pub fn send_move(&mut self, order: proto::MoveRequest) {
        self.watchdog.moves.asked();
        broadcast(&self.moves, order);
    }

    pub fn download(&mut self, request: proto::DownloadRequest) {
        let (channels, vocabularies) = (self.channels.clone(), self.text_processors.clone());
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
            let reply =
                reply.map_err(|_| ErrorKind::Unavailable.error("the shard did not answer"))?;
            responses::source_version(reply.into_inner())
        };
        async {
            let answer = tokio::time::timeout(CHECK_TIMEOUT, call).await;
            answer.map_err(|_| ErrorKind::Unavailable.error("its source did not answer in time"))?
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
                Ok(Some(Outcome::Invalid(reason))) => Err(ErrorKind::InvalidRequest.error(reason)),
                Ok(Some(Outcome::Unavailable(reason))) => Err(ErrorKind::Unavailable.error(reason)),
                _ => {
                    Err(ErrorKind::NotServing.error("the shard failed while it encoded the image"))
                }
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
