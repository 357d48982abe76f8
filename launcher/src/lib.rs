//! `lorabay serve`: starts the shard, runs the router beside it, and leaves nothing behind.

mod catalog;
mod flags;
mod shard;

use anyhow::{Context, Result};
use clap::Parser;
use flags::Flags;
use shard::Shard;
use std::ffi::OsString;
use std::io::IsTerminal;
use std::path::Path;
use tokio::net::{TcpListener, TcpSocket};
use tokio::signal::unix::{SignalKind, signal};
use tracing::info;

/// Tokenising and the registry. More threads would only take cores from the shard.
const BLOCKING_THREADS: usize = 8;
const BACKLOG: u32 = 4096;

/// Returns the exit status. `python` will run the shard.
pub fn run(python: &Path, arguments: Vec<OsString>) -> i32 {
    let flags = match Flags::try_parse_from(["lorabay serve".into()].into_iter().chain(arguments)) {
        Ok(flags) => flags,
        Err(error) => {
            _ = error.print();
            return error.exit_code();
        }
    };
    _ = tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        .try_init();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .max_blocking_threads(BLOCKING_THREADS)
        .enable_all()
        .build();
    match runtime.map_err(Into::into).and_then(|runtime| runtime.block_on(supervise(python, flags)))
    {
        Ok(()) => 0,
        Err(error) => {
            eprintln!("error: {error:#}");
            1
        }
    }
}

async fn supervise(python: &Path, flags: Flags) -> Result<()> {
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    // First, so that a port in use is reported before the model loads.
    let listener = listen(&flags)
        .await
        .with_context(|| format!("cannot listen on {}:{}", flags.hostname, flags.port))?;
    let config = flags.router_config(listener.local_addr()?.ip().is_loopback())?;
    let scratch = tempfile::Builder::new()
        .prefix("lorabay-")
        .permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700))
        .tempdir();
    let scratch = scratch.context("cannot make a temporary folder")?;
    let mut shard = Shard::spawn(python, &flags.shard_settings(scratch.path()))?;

    let serving = async {
        info!("Loading {:?}", config.model_id);
        shard.ready().await?;
        let socket = scratch.path().join(shard::SOCKET);
        tokio::select! {
            error = shard.exited() => Err(error),
            Err(error) = lorabay_router::serve(config, &socket, listener) => Err(error),
        }
    };
    let outcome = tokio::select! {
        failure = serving => failure,
        _ = interrupt.recv() => Ok(()),
        _ = terminate.recv() => Ok(()),
    };
    shard.stop().await;
    outcome
}

async fn listen(flags: &Flags) -> Result<TcpListener> {
    let address = tokio::net::lookup_host((&*flags.hostname, flags.port))
        .await?
        .next()
        .context("it has no address")?;
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    Ok(socket.listen(BACKLOG)?)
}
