//! Converts an error into a gRPC status.

use crate::error::{Error, ErrorKind, truncate_middle};
use std::sync::Arc;
use tonic::{Code, Status};

impl From<Error> for Status {
    fn from(cause: Error) -> Self {
        let code = match cause.kind {
            ErrorKind::InvalidRequest | ErrorKind::PayloadTooLarge => Code::InvalidArgument,
            ErrorKind::Unauthorized => Code::Unauthenticated,
            ErrorKind::Forbidden => Code::PermissionDenied,
            ErrorKind::RouteNotFound => Code::Unimplemented,
            ErrorKind::Overloaded => Code::ResourceExhausted,
            ErrorKind::AdapterNotFound => Code::NotFound,
            ErrorKind::AdapterUnusable | ErrorKind::HalfWritten => Code::FailedPrecondition,
            ErrorKind::Unavailable | ErrorKind::DiskFull | ErrorKind::NotServing => {
                Code::Unavailable
            }
            ErrorKind::Internal => Code::Internal,
        };
        // The message travels in a header, at up to three times its size, and clients accept 8 KiB
        // of headers.
        let mut status = Status::new(code, truncate_middle(cause.message.clone(), 2048));
        if let Some(seconds) = cause.retry_after_s {
            status.metadata_mut().insert("retry-after", seconds.into());
        }
        status.set_source(Arc::new(cause));
        status
    }
}
