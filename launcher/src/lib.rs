//! Implements `lorabay serve`: parses the flags, starts the shards and runs the router.
//!
//! The router runs inside the launcher's process, and neither imports torch. A process of its own
//! would cost the router a second Python interpreter and gain nothing, as neither can serve without
//! the other. Each shard is a child process.
//!
//! The launcher handles signals for its whole process, so `lorabay.LLM` runs it as a child too.

mod flags;
mod listeners;
mod log;
mod ready;
mod scratch;
mod shard;
mod telemetry;

use anyhow::{Context, Result};
use clap::ArgMatches;
use flags::Flags;
use log::LogQueue;
use lorabay_engine::ShardLauncher;
use ready::ReadyPipe;
use scratch::ScratchDir;
use shard::ShardProcesses;
use std::ffi::OsString;
use std::io::Write;
use std::path::Path;
use telemetry::Telemetry;
use tokio::signal::unix::{SignalKind, signal};
use tracing::{Level, error, info};

/// Runs the server to its end, and returns the exit status. `python` runs the shards.
pub fn run(python: &Path, arguments: Vec<OsString>) -> i32 {
    let mut ready_pipe = ReadyPipe::from_environment();
    let (flags, matches) = match Flags::parse_arguments(arguments) {
        Ok(parsed) => parsed,
        Err(error) => {
            if !ready_pipe.send_usage_error(&error) {
                _ = error.print();
            }
            return error.exit_code();
        }
    };
    let log_queue = LogQueue::start();
    let outcome = block_on(launch(python, &flags, &matches, &log_queue, &mut ready_pipe));
    if let Err(error) = &outcome {
        let message = format!("{error:#}");
        if !ready_pipe.send_error(&message) {
            log_fatal_error(&message, flags.telemetry.json_output, &log_queue);
        }
    }
    log_queue.flush();
    outcome.is_err().into()
}

/// Runs the server on the calling thread. The shards rely on that: see [`shard`].
fn block_on(server: impl Future<Output = Result<()>>) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        // This applies only to the blocking threads, whose number `Work` bounds.
        .on_thread_start(lorabay_types::fair::lower_thread_priority)
        .thread_stack_size(lorabay_text::GRAMMAR_STACK_BYTES)
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(server);
    // A grammar that is still compiling must not hold up the exit.
    runtime.shutdown_background();
    outcome
}

async fn launch(
    python: &Path,
    flags: &Flags,
    matches: &ArgMatches,
    log_queue: &LogQueue,
    ready_pipe: &mut ReadyPipe,
) -> Result<()> {
    let telemetry = Telemetry::start(&flags.telemetry, log_queue.writer())?;
    flags::compat::check(matches)?;
    let outcome = serve(python, flags, ready_pipe).await;
    telemetry.stop().await;
    outcome
}

/// Serves until a signal or a fatal error, and then stops the shards. SIGTERM lets the open
/// requests finish, and SIGINT does not.
async fn serve(python: &Path, flags: &Flags, ready_pipe: &mut ReadyPipe) -> Result<()> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    // This comes first, so that a port in use is reported before the model loads.
    let listeners = match flags.model.download_only {
        true => None,
        false => Some(listeners::bind(&flags.network).await?),
    };
    let address = listeners.as_ref().map(|listeners| listeners.http.local_addr()).transpose()?;
    let is_loopback = address.is_some_and(|address| address.ip().is_loopback());
    let scratch = ScratchDir::create().context("cannot make a temporary directory")?;
    let storage = flags.storage(is_loopback, &scratch.data_dir())?;
    let config = flags.router_config(is_loopback, &storage)?;
    let mut shards = ShardProcesses::new(python, flags, &storage, scratch);

    let serving = async {
        let terminated = async { _ = terminate.recv().await };
        let interrupted = async { _ = interrupt.recv().await };
        let model_id = flags.model.id();
        info!("Loading {model_id:?}");
        if let Some(listeners) = listeners {
            return lorabay_router::serve(
                config,
                python,
                &mut shards,
                listeners,
                terminated,
                interrupted,
            )
            .await;
        }
        tokio::select! {
            started = shards.start(None) => started.map(|_| info!("Downloaded {model_id:?}")),
            () = terminated => Ok(()),
            () = interrupted => Ok(()),
        }
    };
    let outcome = tokio::select! {
        outcome = serving => outcome,
        never = ready_pipe.send_when_ready(address) => match never {},
    };
    shards.stop().await;
    outcome
}

fn log_fatal_error(message: &str, is_json: bool, log_queue: &LogQueue) {
    if is_json && tracing::enabled!(Level::ERROR) {
        error!("{message}");
    } else {
        _ = log_queue.writer().write_all(format!("error: {message}\n").as_bytes());
    }
}
