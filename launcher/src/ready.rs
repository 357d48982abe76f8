//! Tells a parent process that the server is ready, or why it could not start.
//!
//! `lorabay/client/embedded.py` passes a pipe, and names it in `LORABAY_READY_FD`. The launcher
//! writes at most one line of JSON to it: `{"url": ...}` or `{"error": ...}`.

use serde::Serialize;
use std::convert::Infallible;
use std::fs::File;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::os::fd::{FromRawFd, RawFd};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Message<'a> {
    Url(&'a str),
    Error(&'a str),
}

/// Holds the pipe until the message is sent. It is empty if no parent waits for one.
pub struct ReadyPipe(Option<File>);

impl ReadyPipe {
    pub fn from_environment() -> Self {
        let variable = std::env::var("LORABAY_READY_FD").unwrap_or_default();
        let Ok(fd) = variable.parse::<RawFd>() else {
            return Self(None);
        };
        // SAFETY: the call only sets a flag, so that no shard inherits the pipe. It fails if the
        // descriptor is not open.
        let is_open = unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) } == 0;
        // SAFETY: the descriptor is open, and the parent passed it for this use alone.
        Self(is_open.then(|| unsafe { File::from_raw_fd(fd) }))
    }

    /// Sends the server's URL once it accepts connections, and then waits forever.
    pub async fn send_when_ready(&mut self, address: Option<SocketAddr>) -> Infallible {
        if self.0.is_some()
            && let Some(address) = address
            && wait_until_accepted(address).await.is_ok()
        {
            self.send(Message::Url(&format!("http://{address}")));
        }
        std::future::pending().await
    }

    /// Sends the reason for a failed start, and returns whether a parent was waiting for it.
    pub fn send_error(&mut self, message: &str) -> bool {
        self.send(Message::Error(message))
    }

    /// Sends the error of a bad command line without its usage text, like [`Self::send_error`].
    /// The output of `--help` and `--version` is not sent.
    pub fn send_usage_error(&mut self, error: &clap::Error) -> bool {
        let text = error.to_string();
        let message = text.split("Usage:").next().unwrap_or_default();
        error.use_stderr() && self.send_error(message.trim_start_matches("error: ").trim())
    }

    fn send(&mut self, message: Message) -> bool {
        let Some(mut pipe) = self.0.take() else {
            return false;
        };
        writeln!(pipe, "{}", serde_json::json!(message)).is_ok()
    }
}

/// Waits until the router accepts connections, which it does once the preloaded adapters are in the
/// pool. An empty connection stays in the backlog until then, and is closed when it is accepted.
async fn wait_until_accepted(address: SocketAddr) -> io::Result<()> {
    let mut connection = TcpStream::connect(address).await?;
    connection.shutdown().await?;
    connection.read_to_end(&mut Vec::new()).await?;
    Ok(())
}
