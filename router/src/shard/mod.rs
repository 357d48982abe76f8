//! The router's side of proto/shard.proto. All shards get the same calls, and answer as one.

mod answers;

use crate::error::{Kind, Result};
use crate::proto::{self, r#move::Tier, shard_client::ShardClient};
use crate::scheduler::{AdapterInfo, Handle};
use crate::text::Vocabularies;
use anyhow::{Context, anyhow};
use futures_util::future::{join_all, try_join_all};
use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::task::JoinSet;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::transport::Channel;
use tonic::{Response, Status, Streaming};

pub enum Event {
    Stepped(proto::StepResult),
    Moved(proto::Moved),
    Downloaded(Handle, Result<AdapterInfo>),
    Lost(anyhow::Error),
}

pub struct Shards {
    pub info: proto::ShardInfo,
    pub vocabularies: Arc<Vocabularies>,
    clients: Vec<ShardClient<Channel>>,
    steps: Vec<UnboundedSender<proto::Step>>,
    moves: Vec<UnboundedSender<proto::Move>>,
    /// Of steps and moves.
    answers: UnboundedReceiver<Event>,
    /// Each ends with an event, or when the shards are dropped.
    calls: JoinSet<Event>,
}

impl Shards {
    /// The sockets are in the order of the ranks.
    pub async fn connect(sockets: &[PathBuf]) -> anyhow::Result<Self> {
        let (mut clients, mut infos) = (Vec::new(), Vec::new());
        for socket in sockets {
            let client = ShardClient::connect(format!("unix://{}", socket.display())).await;
            let mut client =
                client.context("cannot reach the shard")?.max_decoding_message_size(usize::MAX);
            infos.push(client.info(proto::InfoRequest {}).await?.into_inner());
            clients.push(client);
        }
        let mut info = infos.into_iter().reduce(answers::smallest).context("there is no shard")?;
        let vocabularies = Vocabularies::new(info.vocabulary.take().unwrap_or_default())
            .context("cannot use the model's tokenizer")?;

        let (steps, runs) = open(&clients, async |mut client, steps| client.run(steps).await);
        let (moves, movers) =
            open(&clients, async |mut client, moves| client.move_adapters(moves).await);
        let (mut calls, (sender, answers)) = (JoinSet::new(), unbounded_channel());
        calls.spawn(forward(runs, |first, _| first, Event::Stepped, sender.clone()));
        calls.spawn(forward(movers, answers::moved, Event::Moved, sender));
        let vocabularies = Arc::new(vocabularies);
        Ok(Self { info, vocabularies, clients, steps, moves, answers, calls })
    }

    pub async fn next_event(&mut self) -> Event {
        let mut event = tokio::select! {
            biased;
            Some(event) = self.answers.recv() => event,
            Some(ended) = self.calls.join_next() => ended.unwrap_or_else(|panic| Event::Lost(panic.into())),
            else => Event::Lost(anyhow!("the shard failed")),
        };
        // What failed on one shard may have worked on the others.
        match &mut event {
            Event::Moved(proto::Moved { r#move: Some(order), error }) => match order.to() {
                Tier::Nowhere => *error = None,
                _ if error.is_some() => self.discard(order.handle),
                _ => {}
            },
            Event::Downloaded(handle, Err(_)) => self.discard(*handle),
            _ => {}
        }
        event
    }

    /// A failure to send shows as [`Event::Lost`].
    pub fn send_step(&self, step: proto::Step) {
        broadcast(&self.steps, step);
    }

    pub fn send_move(&self, order: proto::Move) {
        broadcast(&self.moves, order);
    }

    pub fn download(&mut self, request: proto::DownloadRequest) {
        let (mut clients, vocabularies) = (self.clients.clone(), self.vocabularies.clone());
        let (handle, pool_bytes) = (request.handle, self.info.pool_bytes);
        self.calls.spawn(async move {
            let calls = clients.iter_mut().map(|client| client.download_adapter(request.clone()));
            let replies = join_all(calls).await.into_iter();
            let outcomes = replies.map(|reply| reply.ok()?.into_inner().outcome);
            let outcome = match answers::cost(outcomes, pool_bytes) {
                Ok(cost) => describe(cost, vocabularies).await,
                Err(error) => Err(error),
            };
            Event::Downloaded(handle, outcome)
        });
    }

    fn discard(&self, handle: Handle) {
        self.send_move(proto::Move { handle, to: Tier::Nowhere.into() });
    }
}

async fn describe(cost: proto::AdapterCost, known: Arc<Vocabularies>) -> Result<AdapterInfo> {
    let files = cost.vocabulary.unwrap_or_default();
    let vocabulary = tokio::task::spawn_blocking(move || known.for_adapter(files)).await;
    Ok(AdapterInfo {
        digest: cost.digest.into(),
        source: cost.source,
        bytes: cost.bytes,
        memory_fraction: cost.memory_fraction,
        rank: cost.rank,
        vocabulary: vocabulary
            .unwrap_or_else(|_| Err(anyhow!("its tokenizer is malformed")))
            .map_err(|error| Kind::AdapterUnusable.error(format!("{error:#}")))?,
    })
}

/// A two-way stream to each shard.
fn open<T, Call>(
    clients: &[ShardClient<Channel>],
    call: impl Fn(ShardClient<Channel>, UnboundedReceiverStream<T>) -> Call,
) -> (Vec<UnboundedSender<T>>, Vec<Call>) {
    let open = |client: &ShardClient<Channel>| {
        let (sender, receiver) = unbounded_channel();
        (sender, call(client.clone(), receiver.into()))
    };
    clients.iter().map(open).unzip()
}

fn broadcast<T: Clone>(senders: &[UnboundedSender<T>], message: T) {
    for (sender, message) in senders.iter().zip(std::iter::repeat_n(message, senders.len())) {
        _ = sender.send(message);
    }
}

/// Passes on each answer once all shards have given it, until one of them fails.
async fn forward<T>(
    calls: Vec<impl Future<Output = tonic::Result<Response<Streaming<T>>>>>,
    combine: fn(T, T) -> T,
    event: fn(T) -> Event,
    answers: UnboundedSender<Event>,
) -> Event {
    let Err(status): tonic::Result<Infallible> = async {
        let mut streams = try_join_all(calls).await?;
        loop {
            let next = streams.iter_mut().map(|stream| async {
                let reply = stream.get_mut().message().await?;
                reply.ok_or_else(|| Status::aborted("it closed its stream"))
            });
            if let Some(reply) = try_join_all(next).await?.into_iter().reduce(combine) {
                _ = answers.send(event(reply));
            }
        }
    }
    .await;
    Event::Lost(anyhow!("the shard failed: {}", status.message()))
}
