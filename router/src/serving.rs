//! The server's life: from the first adapters to the last reply.

use crate::{App, http};
use axum::serve::ListenerExt;
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;
use tokio::net::TcpListener;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

const DRAIN_POLL: Duration = Duration::from_millis(20);
/// For the errors of the requests that were cut short to reach their clients.
const LAST_WORDS: Duration = Duration::from_secs(1);

pub struct Listeners {
    pub http: TcpListener,
    pub grpc: Option<TcpListener>,
}

#[derive(Default)]
pub struct Server {
    tasks: JoinSet<std::io::Result<()>>,
    closing: Arc<Notify>,
}

impl Server {
    /// Serves until `stop`, and then until the open requests have ended or their time is up.
    pub async fn run(
        &mut self,
        app: Arc<App>,
        listeners: Listeners,
        stop: impl Future<Output = ()>,
    ) -> anyhow::Result<()> {
        let serving = async {
            app.names.preload(&app.config.naming, app.shard.host_bytes).await?;
            self.open(&app, listeners)?;
            let tenants = &app.config.policy.access.tenants;
            // Nobody else could end the pause of a tenant that has no key.
            let tenants = tenants.follow_file(|removed| app.driver.resume(removed));
            tokio::join!(app.names.follow_registry(), app.names.sweep(), tenants);
            pending().await
        };
        tokio::select! {
            failure = serving => return failure,
            () = stop => info!("Stopping once the open requests have ended"),
        }
        // The port stays open meanwhile, so that probes and new requests get a 503.
        app.places.close();
        let draining = async {
            while !app.places.is_empty() {
                sleep(DRAIN_POLL).await;
            }
            self.close().await;
        };
        if timeout(app.config.shutdown_timeout, draining).await.is_err() {
            warn!("Cutting short what is still open after --shutdown-timeout-s");
        }
        Ok(())
    }

    /// Call this once the driver has ended.
    pub async fn finish(mut self) {
        _ = timeout(LAST_WORDS, self.close()).await;
    }

    fn open(&mut self, app: &Arc<App>, listeners: Listeners) -> anyhow::Result<()> {
        let shard = &app.shard;
        info!(
            "Serving {:?} in {} on {} ({}, {} threads), with {} for adapters and {} tokens of KV cache",
            app.config.model_id,
            shard.dtype,
            shard.device,
            shard.kernels,
            shard.threads,
            bytesize::ByteSize(shard.pool_bytes),
            app.cache.tokens(),
        );
        if let Some(listener) = listeners.grpc {
            info!("JetStream's gRPC services are at {}", listener.local_addr()?);
            self.listen(listener, http::grpc_routes(app.clone()));
        }
        info!("Ready at http://{}", listeners.http.local_addr()?);
        self.listen(listeners.http, http::routes(app.clone()));
        Ok(())
    }

    fn listen(&mut self, listener: TcpListener, routes: axum::Router) {
        // Tokens are small, and must not wait for a packet to fill.
        let listener = listener.tap_io(|stream| _ = stream.set_nodelay(true));
        let closing = self.closing.clone().notified_owned();
        let server = axum::serve(listener, routes).with_graceful_shutdown(closing);
        self.tasks.spawn(server.into_future());
    }

    /// Closes the ports, and waits until every reply has been written.
    async fn close(&mut self) {
        self.closing.notify_waiters();
        while self.tasks.join_next().await.is_some() {}
    }
}
