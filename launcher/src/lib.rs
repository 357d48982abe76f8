//! `lorabay serve`: starts the shards, runs the router beside them, and leaves nothing behind.

mod catalog;
mod flags;
mod foreign;
mod log;
mod scratch;
mod shard;
mod telemetry;

use anyhow::{Context, Result};
use clap::{Arg, CommandFactory, FromArgMatches};
use flags::Flags;
use lorabay_engine::ShardLauncher;
use lorabay_router::Listeners;
use shard::ShardProcesses;
use socket2::{SockRef, TcpKeepalive};
use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;
use telemetry::Telemetry;
use tokio::net::{TcpListener, TcpSocket};
use tokio::signal::unix::{SignalKind, signal};
use tracing::{Level, error, info};

/// Tokenising, grammars and files. More threads would only take cores from the shard.
const BLOCKING_THREADS: usize = 16;
const BACKLOG: u32 = 4096;
const DEAD_CLIENT: Duration = Duration::from_secs(600);

/// Returns the exit status. `python` will run the shard.
pub fn run(python: &Path, arguments: Vec<OsString>) -> i32 {
    let command = Flags::command().args(foreign::arguments()).mut_args(without_empty_variable);
    let arguments = arguments.into_iter().map(foreign::spell_out);
    let parsed = command
        .mut_args(foreign::with_underscores)
        .try_get_matches_from(["lorabay serve".into()].into_iter().chain(arguments))
        .and_then(|matches| Ok((Flags::from_arg_matches(&matches)?, matches)));
    let (flags, matches) = match parsed {
        Ok(parsed) => parsed,
        Err(error) => {
            _ = error.print();
            return error.exit_code();
        }
    };
    let work = async {
        let telemetry = Telemetry::start(flags.json_output, flags.otlp_endpoint.as_deref())?;
        foreign::check(&matches)?;
        let outcome = supervise(python, &flags).await;
        telemetry.stop().await;
        outcome
    };
    let runtime = tokio::runtime::Builder::new_current_thread()
        .max_blocking_threads(BLOCKING_THREADS)
        .thread_stack_size(lorabay_text::GRAMMAR_STACK_BYTES)
        .enable_all()
        .build();
    let outcome = runtime.map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(work);
        // A grammar that is still compiling must not hold up the exit.
        runtime.shutdown_background();
        outcome
    });
    match &outcome {
        Ok(()) => {}
        Err(error) if flags.json_output && tracing::enabled!(Level::ERROR) => error!("{error:#}"),
        Err(error) => log::print(format!("error: {error:#}\n").into()),
    }
    log::flush();
    outcome.is_err().into()
}

/// Compose files and Helm charts pass a setting that has no value as an empty variable.
fn without_empty_variable(flag: Arg) -> Arg {
    let is_empty = flag.get_env().and_then(std::env::var_os).is_some_and(|value| value.is_empty());
    if is_empty { flag.env(None) } else { flag }
}

async fn supervise(python: &Path, flags: &Flags) -> Result<()> {
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    // First, so that a port in use is reported before the model loads.
    let listeners = if flags.download_only { None } else { Some(listeners(flags).await?) };
    let address = listeners.as_ref().map(|own| own.http.local_addr()).transpose()?;
    let is_loopback = address.is_some_and(|address| address.ip().is_loopback());
    let storage = flags.storage(is_loopback)?;
    let config = flags.router_config(is_loopback, &storage)?;
    let mut shards = ShardProcesses::new(python, flags, &storage);
    let serving = async {
        let terminated = async { _ = terminate.recv().await };
        let model_id = config.engine.model_id.clone();
        info!("Loading {model_id:?}");
        if let Some(listeners) = listeners {
            return lorabay_router::serve(config, python, &mut shards, listeners, terminated).await;
        }
        tokio::select! {
            started = shards.start(None) => started.map(|_| info!("Downloaded {model_id:?}")),
            () = terminated => Ok(()),
        }
    };
    let outcome = tokio::select! {
        outcome = serving => outcome,
        _ = interrupt.recv() => Ok(()),
    };
    shards.stop().await;
    outcome
}

async fn listeners(flags: &Flags) -> Result<Listeners> {
    let host = &flags.hostname;
    let at = async |port| {
        listen(host, port).await.with_context(|| format!("cannot listen on {host}:{port}"))
    };
    let http = at(flags.port).await?;
    let grpc = if let Some(port) = flags.grpc_port { Some(at(port).await?) } else { None };
    Ok(Listeners { http, grpc })
}

async fn listen(host: &str, port: u16) -> Result<TcpListener> {
    let address =
        tokio::net::lookup_host((host, port)).await?.next().context("it has no address")?;
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    // Connections inherit these. A client that vanishes or never reads would hold its buffers.
    SockRef::from(&socket).set_tcp_keepalive(&TcpKeepalive::new().with_time(DEAD_CLIENT / 2))?;
    SockRef::from(&socket).set_tcp_user_timeout(Some(DEAD_CLIENT))?;
    socket.bind(address)?;
    Ok(socket.listen(BACKLOG)?)
}
