//! Runs the server: it starts the engine, opens the ports, and shuts down gracefully.

use crate::{grpc, http};
use axum::serve::ListenerExt;
use lorabay_engine::config::EngineConfig;
use lorabay_engine::{Engine, ShardLauncher};
use std::future::pending;
use std::path::Path;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;
use tokio::net::TcpListener;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tower_http::cors::CorsLayer;
use tracing::{info, warn};

/// The Python API and `LOG_LEVEL` settings select these lines by their target.
const LOG_TARGET: &str = "lorabay_router::serving";
/// How long the errors of aborted requests get to reach their clients.
const FINAL_FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

pub struct ServerConfig {
    pub engine: EngineConfig,
    /// This is `None` if no `--cors-*` flag is set.
    pub cors: Option<CorsLayer>,
}

pub struct Listeners {
    pub http: TcpListener,
    pub grpc: Option<TcpListener>,
}

/// Starts the shards, and serves until `stop` or `interrupt`, or until they fail for good. Only
/// `stop` lets the open requests finish. The caller then ends the shards' processes. `python` runs
/// the sandboxes.
pub async fn serve(
    config: ServerConfig,
    python: &Path,
    launcher: &mut impl ShardLauncher,
    listeners: Listeners,
    stop: impl Future<Output = ()>,
    interrupt: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    let mut stop = pin!(stop);
    let mut interrupt = pin!(interrupt);
    let (engine, scheduler_loop) = tokio::select! {
        started = Engine::start(config.engine, python, launcher) => started?,
        () = &mut stop => return Ok(()),
        () = &mut interrupt => return Ok(()),
    };
    let mut server = Server { cors: config.cors, ..Server::default() };
    let result = tokio::select! {
        error = scheduler_loop => Err(error),
        result = server.run(engine.clone(), listeners, stop) => result,
        () = interrupt => Ok(()),
        never = engine.store_usage_periodically() => match never {},
    };
    server.finish().await;
    engine.store_remaining_usage().await;
    result
}

#[derive(Default)]
struct Server {
    cors: Option<CorsLayer>,
    tasks: JoinSet<std::io::Result<()>>,
    closing: Arc<Notify>,
}

impl Server {
    /// Serves until `stop`, and then until the open requests have ended or their time is up.
    async fn run(
        &mut self,
        engine: Arc<Engine>,
        listeners: Listeners,
        stop: impl Future<Output = ()>,
    ) -> anyhow::Result<()> {
        let serving = async {
            let deferred_loads = engine.prepare_to_serve().await?;
            self.open(&engine, listeners)?;
            engine.run_background_tasks(deferred_loads).await;
            pending().await
        };
        tokio::select! {
            failure = serving => return failure,
            () = stop => info!(target: LOG_TARGET, "Stopping once the open requests have ended"),
        }
        // The port stays open meanwhile, so that probes and new requests get a 503.
        let draining = async {
            engine.drain().await;
            self.close().await;
        };
        if timeout(engine.config().faults.shutdown_timeout_s, draining).await.is_err() {
            warn!(target: LOG_TARGET, "Cutting short what is still open after --shutdown-timeout-s");
        }
        Ok(())
    }

    /// Call this once the driver has ended.
    async fn finish(mut self) {
        _ = timeout(FINAL_FLUSH_TIMEOUT, self.close()).await;
    }

    fn open(&mut self, engine: &Arc<Engine>, listeners: Listeners) -> anyhow::Result<()> {
        let shard = &engine.info().shard;
        info!(target: LOG_TARGET,
            "Serving {:?} in {} on {} ({}, {} threads), with {} for adapters and {} tokens of KV cache",
            engine.config().model_id,
            shard.dtype,
            shard.device,
            shard.kernels,
            shard.threads,
            bytesize::ByteSize(shard.pool_bytes),
            engine.info().kv_cache.capacity_tokens(),
        );
        if let Some(listener) = listeners.grpc {
            info!(target: LOG_TARGET, "JetStream's gRPC services are at {}", listener.local_addr()?);
            self.listen(listener, grpc::routes(engine.clone()));
        }
        info!(target: LOG_TARGET, "Ready at http://{}", listeners.http.local_addr()?);
        self.listen(listeners.http, http::routes(engine.clone(), self.cors.clone()));
        Ok(())
    }

    fn listen(&mut self, listener: TcpListener, routes: axum::Router) {
        // Tokens are small, and must not wait for a packet to fill.
        let listener = listener.tap_io(|stream| _ = stream.set_nodelay(true));
        let closing = self.closing.clone().notified_owned();
        let server = axum::serve(listener, routes).with_graceful_shutdown(closing);
        self.tasks.spawn(server.into_future());
    }

    /// Closes the ports, and waits until every response has been written.
    async fn close(&mut self) {
        self.closing.notify_waiters();
        while self.tasks.join_next().await.is_some() {}
    }
}
