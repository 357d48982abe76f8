//! Reads a multipart form into an upload, in bounded memory.

use axum::extract::Request;
use axum::http::header;
use futures_util::{StreamExt, stream};
use lorabay_registry::IncomingUpload;
use lorabay_types::{Error, ErrorKind, Result, require};
use multer::Multipart;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

const TIMEOUT: Duration = Duration::from_secs(60);
/// The parser holds all that comes before the first boundary, or in a part's headers.
const MAX_UNPARSED_BYTES: usize = 4 << 20;
const MAX_PARTS: usize = 1024;

pub async fn read(request: Request, files: &mut IncomingUpload) -> Result<()> {
    let (parts, body) = request.into_parts();
    let header = |name| parts.headers.get(name)?.to_str().ok();
    let boundary = header(header::CONTENT_TYPE).and_then(|kind| multer::parse_boundary(kind).ok());
    let not_a_form = "an upload must be multipart/form-data, with a part for each of its files";
    let boundary = boundary.ok_or_else(|| ErrorKind::InvalidRequest.error(not_a_form))?;
    let content_length = header(header::CONTENT_LENGTH);
    let max_size = files.max_size();
    if content_length.and_then(|length| length.parse().ok())
        > Some(max_size.saturating_add(MAX_UNPARSED_BYTES as u64))
    {
        return Err(ErrorKind::PayloadTooLarge.error(
            "the upload is longer than --max-adapter-size and --max-adapter-config-size allow",
        ));
    }

    let unparsed = Arc::new(AtomicUsize::new(0));
    let chunks = stream::unfold(
        (body.into_data_stream(), unparsed.clone()),
        async |(mut chunks, unparsed)| {
            // The parser would take all that is ready before it returns any, and can overlook a first
            // boundary that comes together with the end.
            tokio::task::yield_now().await;
            let chunk =
                chunks.next().await?.map_err(|error| ErrorKind::InvalidRequest.error(error));
            let chunk = chunk.and_then(|bytes| {
                require!(
                    unparsed.fetch_add(bytes.len(), Relaxed) <= MAX_UNPARSED_BYTES,
                    "{MAX_UNPARSED_BYTES} bytes of it are in no part"
                );
                Ok(bytes)
            });
            Some((chunk, (chunks, unparsed)))
        },
    );
    let mut form = Multipart::new(chunks, boundary);
    for _ in 0..=MAX_PARTS {
        let Some(mut part) = with_timeout(form.next_field()).await? else { return Ok(()) };
        unparsed.store(0, Relaxed);
        // curl leaves the directories out of a file name, so a part's own name wins if it is a path.
        let path = part.name().filter(|name| name.contains(['.', '/']));
        let Some(name) = path.or(part.file_name()).map(str::to_owned) else {
            let field = part.name().unwrap_or_default();
            return Err(ErrorKind::InvalidRequest
                .error(format!("`{field}` is unknown; an upload's form has only files")));
        };
        files.begin_file(&name).await?;
        while let Some(bytes) = with_timeout(part.chunk()).await? {
            unparsed.store(0, Relaxed);
            files.write(&bytes).await?;
        }
    }
    Err(ErrorKind::PayloadTooLarge.error(format!("the upload has more than {MAX_PARTS} parts")))
}

/// Waits for the parser's next item, and reports a stall or a malformed form as bad input.
async fn with_timeout<T>(next: impl Future<Output = multer::Result<T>>) -> Result<T> {
    let malformed = |cause: &dyn std::fmt::Display| -> Error {
        ErrorKind::InvalidRequest.error(format!("the upload is cut off or malformed: {cause}"))
    };
    match tokio::time::timeout(TIMEOUT, next).await {
        Err(_) => Err(malformed(&format_args!("nothing came for {} s", TIMEOUT.as_secs()))),
        Ok(Err(multer::Error::StreamReadFailed(cause))) => Err(malformed(&cause)),
        Ok(result) => result.map_err(|cause| malformed(&cause)),
    }
}
