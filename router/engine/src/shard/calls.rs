//! Makes the calls that go to all shards at once. Each call ends with a [`ShardEvent`].

use super::{ShardEvent, responses};
use crate::driver::{AdapterMetadata, Freshness};
use anyhow::anyhow;
use futures_util::future::{join_all, try_join_all};
use lorabay_scheduler::{AdapterHandle, AdapterInfo, Allocation};
use lorabay_text::TextProcessorCache;
use lorabay_types::proto::shard_client::ShardClient;
use lorabay_types::{ErrorKind, Requester, Result, Work, proto};
use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::sync::watch;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::transport::Channel;
use tonic::{Response, Status, Streaming};

const PING_INTERVAL: Duration = Duration::from_millis(250);

pub fn client(channel: &Channel) -> ShardClient<Channel> {
    ShardClient::new(channel.clone()).max_decoding_message_size(usize::MAX)
}

/// Opens a bidirectional stream to each shard, and returns the senders and the pending calls.
pub fn open_streams<T, Call>(
    channels: &[Channel],
    call: impl Fn(ShardClient<Channel>, UnboundedReceiverStream<T>) -> Call,
) -> (Vec<UnboundedSender<T>>, Vec<Call>) {
    let open = |channel| {
        let (sender, receiver) = unbounded_channel();
        (sender, call(client(channel), receiver.into()))
    };
    channels.iter().map(open).unzip()
}

/// Forwards each response once all shards have sent it, until one of them fails.
pub async fn forward<T>(
    calls: Vec<impl Future<Output = tonic::Result<Response<Streaming<T>>>>>,
    combine: fn(T, T) -> T,
    event: fn(T) -> ShardEvent,
    events: UnboundedSender<ShardEvent>,
) -> ShardEvent {
    let Err(status): tonic::Result<Infallible> = async {
        let mut streams = try_join_all(calls).await?;
        loop {
            let next = streams.iter_mut().map(|stream| async {
                let response = stream.get_mut().message().await?;
                response.ok_or_else(|| Status::aborted("it closed its stream"))
            });
            if let Some(response) = try_join_all(next).await?.into_iter().reduce(combine) {
                _ = events.send(event(response));
            }
        }
    }
    .await;
    lost(status)
}

/// Has every shard download an adapter, and combines their reports.
pub async fn download(
    channels: Vec<Channel>,
    request: proto::DownloadRequest,
    pool_bytes: u64,
    text_processors: Arc<TextProcessorCache>,
    started_at: Instant,
) -> ShardEvent {
    let call = async |channel| client(channel).download_adapter(request.clone()).await;
    let shard_responses = join_all(channels.iter().map(call)).await;
    // A shard's crash is not the adapter's failure.
    if shard_responses.iter().any(tonic::Result::is_err)
        && let Err(status) = ping(&channels).await
    {
        return lost(status);
    }
    let shard_responses = shard_responses
        .into_iter()
        .map(|response| response.map(Response::into_inner).unwrap_or_default());
    let requester = request.requester.clone().unwrap_or_default().into();
    let outcome = match responses::combine_costs(shard_responses, pool_bytes) {
        Ok(cost) => adapter_info(requester, cost, text_processors, started_at).await,
        Err(error) => Err(error),
    };
    ShardEvent::Downloaded(request.handle, outcome)
}

/// Reports a download as failed once it exceeds `limit`. A shard's thread cannot be stopped, so the
/// download goes on, and its result is discarded.
pub async fn with_download_timeout(
    limit: Duration,
    handle: AdapterHandle,
    download: impl Future<Output = ShardEvent>,
    events: UnboundedSender<ShardEvent>,
) -> ShardEvent {
    let mut download = pin!(download);
    if let Ok(event) = tokio::time::timeout(limit, &mut download).await {
        return event;
    }
    let error = ErrorKind::Unavailable.error("reading it took longer than --download-timeout-s");
    _ = events.send(ShardEvent::Downloaded(handle, Err(error)));
    match download.await {
        ShardEvent::Downloaded(..) => ShardEvent::Abandoned(handle),
        event => event,
    }
}

/// Waits until all shards answer a ping. A failed ping counts as silence, since a crash shows in
/// the streams.
pub async fn next_ping(channels: Vec<Channel>) -> ShardEvent {
    loop {
        tokio::time::sleep(PING_INTERVAL).await;
        if ping(&channels).await.is_ok() {
            return ShardEvent::Pinged;
        }
    }
}

async fn ping(channels: &[Channel]) -> tonic::Result<()> {
    let ping = async |channel| client(channel).ping(proto::PingRequest {}).await;
    try_join_all(channels.iter().map(ping)).await?;
    Ok(())
}

/// Turns the shards' report on an adapter into what the scheduler keeps, and parses its tokenizer.
async fn adapter_info(
    requester: Requester,
    cost: proto::AdapterCost,
    text_processors: Arc<TextProcessorCache>,
    started_at: Instant,
) -> Result<AdapterInfo> {
    let files = cost.tokenizer_files.unwrap_or_default();
    let work = Work::for_input(files.tokenizer.len() + files.tokenizer_config.len());
    let parse = move || {
        let text_processor = (text_processors.for_adapter(files))
            .map_err(|error| ErrorKind::AdapterUnusable.error(format!("{error:#}")))?;
        let parts = text_processor.allocations(&text_processors.base).into_iter();
        let allocations = parts.map(|(address, bytes)| Allocation { address, bytes }).collect();
        Ok((text_processor, allocations))
    };
    let (text_processor, allocations) = work.run(requester, parse).await?;
    let freshness = Freshness::new(cost.source_version.unwrap_or_default(), started_at);
    let metadata = AdapterMetadata {
        text_processor,
        tasks: cost.tasks.unwrap_or_default().into(),
        freshness: watch::Sender::new(freshness),
    };
    Ok(AdapterInfo {
        digest: cost.digest.into(),
        fingerprint: cost.fingerprint,
        source: cost.source,
        bytes: cost.bytes,
        memory_fraction: cost.memory_fraction,
        rank: cost.rank,
        allocations,
        metadata: Arc::new(metadata),
    })
}

fn lost(status: Status) -> ShardEvent {
    ShardEvent::Lost(anyhow!("a shard failed: {}", status.message()))
}
