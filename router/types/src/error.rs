//! The errors with which a request can fail. Each API maps their kinds to its own statuses.

use std::fmt;
use tokio::task::JoinError;

/// Limits a message, which may quote a request or a file, and goes to logs and to every waiting
/// request.
const MAX_MESSAGE_BYTES: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ErrorKind {
    InvalidRequest,
    PayloadTooLarge,
    /// The request has no key, or an unknown one.
    Unauthorized,
    Forbidden,
    RouteNotFound,
    Overloaded,
    AdapterNotFound,
    AdapterUnusable,
    /// The adapter is unusable, but perhaps only because its directory is being written.
    HalfWritten,
    /// A source or the registry failed, and may work later.
    Unavailable,
    /// A download found no room on the disk, and may work later.
    DiskFull,
    /// The server is stopping, or its shards are down.
    NotServing,
    Internal,
}

impl ErrorKind {
    pub fn error(self, message: impl fmt::Display) -> Error {
        let message = truncate_middle(message.to_string(), MAX_MESSAGE_BYTES);
        Error { kind: self, message, retry_after_s: None }
    }
}

/// Shortens a message to about `bytes`. It keeps both ends, since the cause may come before or
/// after a quotation.
pub fn truncate_middle(message: String, bytes: usize) -> String {
    if message.len() <= bytes {
        return message;
    }
    let start = message.floor_char_boundary(bytes / 2);
    let end = message.ceil_char_boundary(message.len() - bytes / 4);
    format!("{}…{}", &message[..start], &message[end..])
}

#[derive(Clone, Debug, PartialEq)]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
    /// The seconds after which a retry may succeed.
    pub retry_after_s: Option<u32>,
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// Returns the message to log. One about bad input is left out, since it may quote that input.
    pub fn for_log(&self) -> &str {
        if self.kind == ErrorKind::InvalidRequest { "bad input" } else { &self.message }
    }

    pub fn shutting_down() -> Self {
        ErrorKind::NotServing.error("the server is stopping")
    }

    /// Returns the error for a panic, which is a bug in the server whatever the input. The panic's
    /// message may quote a request, so the response leaves it out.
    pub fn panicked() -> Self {
        ErrorKind::Internal.error("the server failed on this request; its log has the cause")
    }

    /// Returns this error with a message that names the adapter.
    pub fn about_adapter(self, id: &str) -> Self {
        self.with_message(match self.kind {
            ErrorKind::AdapterNotFound => format!("No adapter found for '{id}': {self}"),
            _ => format!("Adapter '{id}' cannot be served: {self}"),
        })
    }

    pub fn with_message(&self, message: String) -> Self {
        Self { retry_after_s: self.retry_after_s, ..self.kind.error(message) }
    }

    pub fn adapter_too_large(bytes: u64, pool: u64, pinned: u64) -> Self {
        let pinned =
            if pinned > 0 { format!(", of which {pinned} are pinned") } else { String::new() };
        ErrorKind::AdapterUnusable.error(format!(
            "it takes {bytes} bytes, but the adapter pool has {pool} bytes{pinned}; raise --adapter-memory-fraction"
        ))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// A background task ends without a result if it panics, or if the runtime shuts down.
impl From<JoinError> for Error {
    fn from(error: JoinError) -> Self {
        if error.is_panic() { Self::panicked() } else { Self::shutting_down() }
    }
}

/// Returns an `InvalidRequest` error from the enclosing function unless the condition holds.
#[macro_export]
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        match $condition {
            true => {}
            false => return Err($crate::ErrorKind::InvalidRequest.error(format!($($message)+)).into()),
        }
    };
}
