//! Implements the router's side of proto/shard.proto.
//!
//! All shards get the same calls, and their responses are combined, so the rest of the router sees
//! one shard. A shard holds nothing that the router cannot make again: after a restart, the router
//! connects a new [`ShardedClient`] and replays its requests.

mod calls;
mod responses;
mod watchdog;

pub use watchdog::ShardTimeouts;

use anyhow::{Context, anyhow};
use lorabay_scheduler::{AdapterHandle, AdapterInfo, SchedulerConfig};
use lorabay_text::TextProcessorCache;
use lorabay_types::fair::{Capacity, Demand, FairQueue};
use lorabay_types::proto::image_response::Outcome;
use lorabay_types::proto::move_request::Tier;
use lorabay_types::proto::step_message::Message;
use lorabay_types::{ErrorKind, Requester, Result, proto};
use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::task::JoinSet;
use tonic::transport::{Channel, Endpoint};
use watchdog::Watchdog;

/// Limits the checks for each kind of source, so that a source that is down blocks no other.
const CONCURRENT_CHECKS: Capacity = Capacity::jobs(24);
/// Limits the time of a source check, including its wait for a permit.
const CHECK_TIMEOUT: Duration = Duration::from_secs(30);

/// Reports something that the shards have done, or that they are lost.
pub enum ShardEvent {
    Stepped(proto::StepResult),
    Moved(proto::MoveResult),
    Downloaded(AdapterHandle, Result<AdapterInfo>),
    /// A download has ended long after it was reported as failed.
    Abandoned(AdapterHandle),
    Pinged,
    Lost(anyhow::Error),
}

/// Talks to all tensor-parallel shards as if they were one.
pub struct ShardedClient {
    pub info: proto::ShardInfo,
    pub text_processors: Arc<TextProcessorCache>,
    channels: Vec<Channel>,
    steps: Vec<UnboundedSender<proto::StepMessage>>,
    moves: Vec<UnboundedSender<proto::MoveRequest>>,
    /// Receives the events that calls send while they are still running.
    events: UnboundedReceiver<ShardEvent>,
    event_sender: UnboundedSender<ShardEvent>,
    /// Dropping the client aborts these calls, so no event arrives from shards that were replaced.
    calls: JoinSet<ShardEvent>,
    /// Limits the concurrent checks of each kind of source.
    check_queues: HashMap<String, FairQueue>,
    timeouts: ShardTimeouts,
    watchdog: Watchdog,
}

impl ShardedClient {
    /// Connects to the shards, whose sockets are in rank order. `load_tokenizer` gets the base
    /// model's tokenizer files.
    pub async fn connect(
        sockets: &[PathBuf],
        timeouts: ShardTimeouts,
        load_tokenizer: impl FnOnce(proto::TokenizerFiles) -> anyhow::Result<Arc<TextProcessorCache>>,
    ) -> anyhow::Result<Self> {
        let mut channels = Vec::new();
        let mut infos = Vec::new();
        for socket in sockets {
            let endpoint = Endpoint::new(format!("unix://{}", socket.display()))?;
            let channel = endpoint.connect().await.context("cannot reach the shard")?;
            infos.push(calls::client(&channel).info(proto::InfoRequest {}).await?.into_inner());
            channels.push(channel);
        }
        let mut info =
            infos.into_iter().reduce(responses::combine_infos).context("there is no shard")?;
        let files = info.tokenizer_files.take().unwrap_or_default();
        let text_processors = load_tokenizer(files).context("cannot use the model's tokenizer")?;

        let (steps, step_calls) = calls::open_streams(&channels, async |mut client, steps| {
            client.execute_steps(steps).await
        });
        let (moves, move_calls) = calls::open_streams(&channels, async |mut client, moves| {
            client.move_adapters(moves).await
        });
        let (event_sender, events) = unbounded_channel();
        let mut calls = JoinSet::new();
        calls.spawn(calls::forward(
            step_calls,
            |first, _| first,
            ShardEvent::Stepped,
            event_sender.clone(),
        ));
        calls.spawn(calls::forward(
            move_calls,
            responses::combine_moves,
            ShardEvent::Moved,
            event_sender.clone(),
        ));
        calls.spawn(calls::next_ping(channels.clone()));
        let watchdog = Watchdog::default();
        Ok(Self {
            info,
            text_processors,
            channels,
            steps,
            moves,
            events,
            event_sender,
            calls,
            check_queues: HashMap::new(),
            timeouts,
            watchdog,
        })
    }

    /// Lowers the scheduler's limits to the capacity of these shards.
    pub fn clamp_config(&self, config: SchedulerConfig) -> SchedulerConfig {
        let info = &self.info;
        let max_num_batched_tokens = info.max_num_batched_tokens as usize;
        SchedulerConfig {
            pool_bytes: config.pool_bytes.min(info.pool_bytes),
            host_bytes: config.host_bytes.min(info.host_bytes),
            kv_cache: config.kv_cache.clamp_to(&info.into()),
            max_num_batched_tokens: config.max_num_batched_tokens.min(max_num_batched_tokens),
            steps_in_flight: config.steps_in_flight.min(info.steps_in_flight as usize),
            ..config
        }
    }

    /// Waits for the next event, and tells the watchdog of it.
    pub async fn next_event(&mut self) -> ShardEvent {
        let mut event = tokio::select! {
            biased;
            Some(event) = self.events.recv() => event,
            Some(ended) = self.calls.join_next() => {
                ended.unwrap_or_else(|panic| ShardEvent::Lost(panic.into()))
            }
            else => ShardEvent::Lost(anyhow!("a shard failed")),
        };
        match &mut event {
            ShardEvent::Stepped(_) => self.watchdog.steps.record_response(),
            ShardEvent::Moved(moved) => {
                self.watchdog.moves.record_response();
                // An adapter that the shards fail to drop is gone all the same.
                if moved.request.is_some_and(|request| request.to() == Tier::Nowhere) {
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
        self.watchdog.record_activity();
        event
    }

    /// Sends a step to every shard. A failure to send shows as [`ShardEvent::Lost`].
    pub fn send_step(&mut self, step: proto::Step) {
        self.watchdog.steps.record_request();
        broadcast(&self.steps, proto::StepMessage { message: Some(Message::Step(step)) });
    }

    /// Sends every shard the bitmasks that its last step awaits. The watchdog counts none of that
    /// wait: its clock restarts with the result before, and does not tick between the two.
    pub fn send_bitmasks(&self, bitmasks: proto::GrammarBitmasks) {
        let message = Some(Message::GrammarBitmasks(bitmasks));
        broadcast(&self.steps, proto::StepMessage { message });
    }

    /// Has every shard move an adapter to another tier.
    pub fn send_move(&mut self, request: proto::MoveRequest) {
        self.watchdog.moves.record_request();
        broadcast(&self.moves, request);
    }

    /// Starts a download, which ends with [`ShardEvent::Downloaded`].
    pub fn download(&mut self, request: proto::DownloadRequest) {
        let channels = self.channels.clone();
        let text_processors = self.text_processors.clone();
        let handle = request.handle;
        let event_sender = self.event_sender.clone();
        let download = calls::download(
            channels,
            request,
            self.info.pool_bytes,
            text_processors,
            Instant::now(),
        );
        self.calls.spawn(calls::with_download_timeout(
            self.timeouts.download,
            handle,
            download,
            event_sender,
        ));
    }

    /// Asks what a cached adapter's source holds now. One shard can answer for all.
    pub fn check_source(
        &mut self,
        requester: Requester,
        check: proto::SourceCheck,
    ) -> impl Future<Output = Result<proto::SourceVersion>> + use<> {
        let mut client = calls::client(&self.channels[0]);
        let source = check.adapter.as_ref().map_or("", |adapter| adapter.source());
        let queue = self.check_queues.entry(source.into());
        let queue = queue.or_insert_with(|| FairQueue::new(CONCURRENT_CHECKS));
        let ticket = queue.acquire(requester, Demand::ONE_JOB);
        let call = async move {
            let _permit = ticket.await;
            let response = client.check_source(check).await;
            let response =
                response.map_err(|_| ErrorKind::Unavailable.error("the shard did not answer"))?;
            responses::source_version(response.into_inner())
        };
        async {
            let result = tokio::time::timeout(CHECK_TIMEOUT, call).await;
            result.map_err(|_| ErrorKind::Unavailable.error("its source did not answer in time"))?
        }
    }

    /// Has the first shard encode an image. The features return to the router, so that the request
    /// can be replayed after a restart.
    pub fn encode_image(
        &self,
        request: proto::ImageRequest,
    ) -> impl Future<Output = Result<proto::EncodedImage>> + use<> {
        let mut client = calls::client(&self.channels[0]);
        async move {
            match client.encode_image(request).await.map(|response| response.into_inner().outcome) {
                Ok(Some(Outcome::Encoded(image))) => Ok(image),
                Ok(Some(Outcome::Invalid(reason))) => Err(ErrorKind::InvalidRequest.error(reason)),
                Ok(Some(Outcome::Unavailable(reason))) => Err(ErrorKind::Unavailable.error(reason)),
                _ => {
                    Err(ErrorKind::NotServing.error("the shard failed while it encoded the image"))
                }
            }
        }
    }

    /// Advances the watchdog's clock, and fails if the shards are stuck.
    pub fn tick(&mut self, elapsed: Duration) -> anyhow::Result<()> {
        self.watchdog.tick(elapsed, self.timeouts)
    }

    /// Returns why /health should fail, if it should.
    pub fn unhealthy_reason(&self) -> Option<&'static str> {
        self.watchdog.unhealthy_reason(self.timeouts)
    }

    /// Returns how long the shards ran, up to their last sign of progress.
    pub fn healthy_time(&self) -> Duration {
        self.watchdog.healthy_time()
    }
}

fn broadcast<T: Clone>(senders: &[UnboundedSender<T>], message: T) {
    for (sender, message) in senders.iter().zip(std::iter::repeat_n(message, senders.len())) {
        _ = sender.send(message);
    }
}
