//! The calls that go to all shards at once. Each ends with an event.

use super::{Event, answers};
use crate::error::{Kind, Result};
use crate::proto::{self, InfoRequest, shard_client::ShardClient};
use crate::scheduler::{AdapterInfo, Freshness, Handle};
use crate::text::Vocabularies;
use anyhow::anyhow;
use futures_util::future::{join_all, try_join_all};
use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::sync::watch;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::codegen::http::uri::PathAndQuery;
use tonic::transport::Channel;
use tonic::{Code, Request, Response, Status, Streaming};
use tonic_prost::ProstCodec;

const PING_PAUSE: Duration = Duration::from_millis(250);

pub fn client(channel: &Channel) -> ShardClient<Channel> {
    ShardClient::new(channel.clone()).max_decoding_message_size(usize::MAX)
}

/// A two-way stream to each shard.
pub fn open<T, Call>(
    channels: &[Channel],
    call: impl Fn(ShardClient<Channel>, UnboundedReceiverStream<T>) -> Call,
) -> (Vec<UnboundedSender<T>>, Vec<Call>) {
    let open = |channel| {
        let (sender, receiver) = unbounded_channel();
        (sender, call(client(channel), receiver.into()))
    };
    channels.iter().map(open).unzip()
}

/// Passes on each answer once all shards have given it, until one of them fails.
pub async fn forward<T>(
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
    lost(status)
}

pub async fn download(
    channels: Vec<Channel>,
    request: proto::DownloadRequest,
    pool_bytes: u64,
    vocabularies: Arc<Vocabularies>,
    began: Instant,
) -> Event {
    let call = async |channel| client(channel).download_adapter(request.clone()).await;
    let replies = join_all(channels.iter().map(call)).await;
    // A shard's death is not the adapter's failure.
    if replies.iter().any(tonic::Result::is_err)
        && let Err(status) = ping(&channels).await
    {
        return lost(status);
    }
    let replies =
        replies.into_iter().map(|reply| reply.map(Response::into_inner).unwrap_or_default());
    let outcome = match answers::cost(replies, pool_bytes) {
        Ok(cost) => describe(cost, vocabularies, began).await,
        Err(error) => Err(error),
    };
    Event::Downloaded(request.handle, outcome)
}

/// A shard's thread cannot be stopped, so an overdue download goes on and is then thrown away.
pub async fn within(
    limit: Duration,
    handle: Handle,
    download: impl Future<Output = Event>,
    reporter: UnboundedSender<Event>,
) -> Event {
    let mut download = pin!(download);
    if let Ok(event) = tokio::time::timeout(limit, &mut download).await {
        return event;
    }
    let error = Kind::Unavailable.error("reading it took longer than --download-timeout-s");
    _ = reporter.send(Event::Downloaded(handle, Err(error)));
    match download.await {
        Event::Downloaded(..) => Event::Abandoned(handle),
        lost => lost,
    }
}

/// A ping that fails counts as silence. A death shows in the streams.
pub async fn next_ping(channels: Vec<Channel>) -> Event {
    loop {
        tokio::time::sleep(PING_PAUSE).await;
        if ping(&channels).await.is_ok() {
            return Event::Pinged;
        }
    }
}

/// gRPC's standard health check. A refusal comes from the shard's interpreter too, so it will do.
async fn ping(channels: &[Channel]) -> tonic::Result<()> {
    let ping = async |channel: &Channel| {
        let mut grpc = tonic::client::Grpc::new(channel.clone());
        grpc.ready().await.map_err(|error| Status::unavailable(error.to_string()))?;
        let path = PathAndQuery::from_static("/grpc.health.v1.Health/Check");
        let empty = ProstCodec::<InfoRequest, InfoRequest>::default();
        match grpc.unary(Request::new(InfoRequest {}), path, empty).await {
            Err(status) if status.code() != Code::Unimplemented => Err(status),
            _ => Ok(()),
        }
    };
    try_join_all(channels.iter().map(ping)).await.map(drop)
}

async fn describe(
    cost: proto::AdapterCost,
    known: Arc<Vocabularies>,
    began: Instant,
) -> Result<AdapterInfo> {
    let files = cost.vocabulary.unwrap_or_default();
    let vocabulary = tokio::task::spawn_blocking(move || known.for_adapter(files)).await?;
    Ok(AdapterInfo {
        digest: cost.digest.into(),
        fingerprint: cost.fingerprint,
        freshness: watch::Sender::new(Freshness::new(
            cost.source_version.unwrap_or_default(),
            began,
        )),
        source: cost.source,
        bytes: cost.bytes,
        memory_fraction: cost.memory_fraction,
        rank: cost.rank,
        tasks: cost.tasks.unwrap_or_default().into(),
        vocabulary: vocabulary
            .map_err(|error| Kind::AdapterUnusable.error(format!("{error:#}")))?,
    })
}

fn lost(status: Status) -> Event {
    Event::Lost(anyhow!("a shard failed: {}", status.message()))
}
