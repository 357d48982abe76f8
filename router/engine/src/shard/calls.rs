//! The calls that go to all shards at once. Each ends with an event.

use super::{ShardEvent, responses};
use crate::driver::AdapterMetadata;
use crate::driver::Freshness;
use anyhow::anyhow;
use futures_util::future::{join_all, try_join_all};
use lorabay_scheduler::{AdapterHandle, AdapterInfo};
use lorabay_text::TextProcessorCache;
use lorabay_types::proto::InfoRequest;
use lorabay_types::proto::shard_client::ShardClient;
use lorabay_types::{ErrorKind, Result, proto};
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
    event: fn(T) -> ShardEvent,
    answers: UnboundedSender<ShardEvent>,
) -> ShardEvent {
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
    vocabularies: Arc<TextProcessorCache>,
    began: Instant,
) -> ShardEvent {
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
    let outcome = match responses::cost(replies, pool_bytes) {
        Ok(cost) => describe(cost, vocabularies, began).await,
        Err(error) => Err(error),
    };
    ShardEvent::Downloaded(request.handle, outcome)
}

/// A shard's thread cannot be stopped, so an overdue download goes on and is then thrown away.
pub async fn within(
    limit: Duration,
    handle: AdapterHandle,
    download: impl Future<Output = ShardEvent>,
    reporter: UnboundedSender<ShardEvent>,
) -> ShardEvent {
    let mut download = pin!(download);
    if let Ok(event) = tokio::time::timeout(limit, &mut download).await {
        return event;
    }
    let error = ErrorKind::Unavailable.error("reading it took longer than --download-timeout-s");
    _ = reporter.send(ShardEvent::Downloaded(handle, Err(error)));
    match download.await {
        ShardEvent::Downloaded(..) => ShardEvent::Abandoned(handle),
        lost => lost,
    }
}

/// A ping that fails counts as silence. A death shows in the streams.
pub async fn next_ping(channels: Vec<Channel>) -> ShardEvent {
    loop {
        tokio::time::sleep(PING_PAUSE).await;
        if ping(&channels).await.is_ok() {
            return ShardEvent::Pinged;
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
    known: Arc<TextProcessorCache>,
    began: Instant,
) -> Result<AdapterInfo> {
    let files = cost.tokenizer_files.unwrap_or_default();
    let vocabulary = tokio::task::spawn_blocking(move || known.for_adapter(files)).await?;
    let metadata = AdapterMetadata {
        text_processor: vocabulary
            .map_err(|error| ErrorKind::AdapterUnusable.error(format!("{error:#}")))?,
        tasks: cost.tasks.unwrap_or_default().into(),
        freshness: watch::Sender::new(Freshness::new(
            cost.source_version.unwrap_or_default(),
            began,
        )),
    };
    Ok(AdapterInfo {
        digest: cost.digest.into(),
        fingerprint: cost.fingerprint,
        source: cost.source,
        bytes: cost.bytes,
        memory_fraction: cost.memory_fraction,
        rank: cost.rank,
        metadata: Arc::new(metadata),
    })
}

fn lost(status: Status) -> ShardEvent {
    ShardEvent::Lost(anyhow!("a shard failed: {}", status.message()))
}
