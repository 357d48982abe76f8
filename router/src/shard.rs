//! The router's side of proto/shard.proto.

use crate::error::{Error, Kind, Result};
use crate::proto::{self, download_reply::Outcome, shard_client::ShardClient};
use crate::scheduler::{AdapterInfo, Handle};
use crate::text::Vocabularies;
use anyhow::{Context, anyhow};
use std::path::Path;
use std::sync::Arc;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::transport::Channel;

pub enum Event {
    Stepped(proto::StepResult),
    Moved(proto::Moved),
    Downloaded(Handle, Result<AdapterInfo>),
    Lost(anyhow::Error),
}

pub struct Shard {
    pub info: proto::ShardInfo,
    pub vocabularies: Arc<Vocabularies>,
    client: ShardClient<Channel>,
    steps: UnboundedSender<proto::Step>,
    moves: UnboundedSender<proto::Move>,
    events: (UnboundedSender<Event>, UnboundedReceiver<Event>),
}

impl Shard {
    pub async fn connect(socket: &Path) -> anyhow::Result<Self> {
        let client = ShardClient::connect(format!("unix://{}", socket.display())).await;
        let mut client =
            client.context("cannot reach the shard")?.max_decoding_message_size(usize::MAX);
        let mut info = client.info(proto::InfoRequest {}).await?.into_inner();
        let vocabularies = Vocabularies::new(info.vocabulary.take().unwrap_or_default())
            .context("cannot use the model's tokenizer")?;

        let events = unbounded_channel();
        let ((steps, step_stream), (moves, move_stream)) =
            (unbounded_channel(), unbounded_channel());
        let (mut runner, mut mover) = (client.clone(), client.clone());
        let run = async move { runner.run(UnboundedReceiverStream::new(step_stream)).await };
        let move_adapters =
            async move { mover.move_adapters(UnboundedReceiverStream::new(move_stream)).await };
        tokio::spawn(forward(run, Event::Stepped, events.0.clone()));
        tokio::spawn(forward(move_adapters, Event::Moved, events.0.clone()));
        Ok(Self { info, vocabularies: Arc::new(vocabularies), client, steps, moves, events })
    }

    pub async fn next_event(&mut self) -> Event {
        self.events.1.recv().await.expect("the shard holds a sender")
    }

    /// A failure to send shows as [`Event::Lost`].
    pub fn send_step(&self, step: proto::Step) {
        _ = self.steps.send(step);
    }

    pub fn send_move(&self, order: proto::Move) {
        _ = self.moves.send(order);
    }

    pub fn download(&self, request: proto::DownloadRequest) {
        let (mut client, moves, events) =
            (self.client.clone(), self.moves.clone(), self.events.0.clone());
        let (handle, vocabularies, pool_bytes) =
            (request.handle, self.vocabularies.clone(), self.info.pool_bytes);
        tokio::spawn(async move {
            let outcome = match client
                .download_adapter(request)
                .await
                .map(|reply| reply.into_inner().outcome)
            {
                Ok(Some(Outcome::Downloaded(cost))) => {
                    let described =
                        tokio::task::spawn_blocking(move || describe(cost, &vocabularies)).await;
                    let info = described.unwrap_or_else(|_| {
                        Err(Kind::AdapterUnusable.error("its tokenizer is malformed"))
                    });
                    info.inspect_err(|_| {
                        _ = moves
                            .send(proto::Move { handle, to: proto::r#move::Tier::Nowhere.into() })
                    })
                }
                Ok(Some(Outcome::NotFound(reason))) => Err(Kind::AdapterNotFound.error(reason)),
                Ok(Some(Outcome::Unusable(reason))) => Err(Kind::AdapterUnusable.error(reason)),
                Ok(Some(Outcome::Unavailable(reason))) => Err(Kind::Unavailable.error(reason)),
                Ok(Some(Outcome::TooLarge(bytes))) => Err(Error::too_large(bytes, pool_bytes, 0)),
                Ok(None) | Err(_) => Err(Kind::Internal.error("the shard did not answer")),
            };
            _ = events.send(Event::Downloaded(handle, outcome));
        });
    }
}

fn describe(cost: proto::AdapterCost, vocabularies: &Vocabularies) -> Result<AdapterInfo> {
    let vocabulary = vocabularies.for_adapter(cost.vocabulary.unwrap_or_default());
    Ok(AdapterInfo {
        digest: cost.digest.into(),
        source: cost.source,
        bytes: cost.bytes,
        memory_fraction: cost.memory_fraction,
        rank: cost.rank,
        vocabulary: vocabulary
            .map_err(|error| Kind::AdapterUnusable.error(format!("{error:#}")))?,
    })
}

async fn forward<T>(
    call: impl Future<Output = tonic::Result<tonic::Response<tonic::Streaming<T>>>>,
    event: fn(T) -> Event,
    events: UnboundedSender<Event>,
) {
    let ended: tonic::Result<()> = async {
        let mut replies = call.await?.into_inner();
        while let Some(reply) = replies.message().await? {
            _ = events.send(event(reply));
        }
        Ok(())
    }
    .await;
    let reason =
        ended.err().map_or("it closed its stream".into(), |status| status.message().to_owned());
    _ = events.send(Event::Lost(anyhow!("the shard failed: {reason}")));
}
