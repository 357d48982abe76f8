//! Reads a multipart form into an upload, in bounded memory.

use axum::body::{Body, Bytes};
use axum::extract::Request;
use axum::http::header;
use futures_util::{Stream, StreamExt, stream};
use lorabay_registry::IncomingUpload;
use lorabay_types::{Error, ErrorKind, Result, require};
use multer::Multipart;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

const TIMEOUT: Duration = Duration::from_secs(60);
/// Limits what the parser buffers: the bytes before the first boundary, and each part's headers.
const MAX_UNPARSED_BYTES: usize = 4 << 20;
const MAX_PARTS: usize = 1024;

/// Writes each part of the request's form to `files`.
pub async fn read(request: Request, files: &mut IncomingUpload) -> Result<()> {
    let (parts, body) = request.into_parts();
    let header = |name| parts.headers.get(name)?.to_str().ok();
    let boundary = header(header::CONTENT_TYPE).and_then(|kind| multer::parse_boundary(kind).ok());
    let not_a_form = "an upload must be multipart/form-data, with a part for each of its files";
    let boundary = boundary.ok_or_else(|| ErrorKind::InvalidRequest.error(not_a_form))?;
    let content_length = header(header::CONTENT_LENGTH).and_then(|text| text.parse::<u64>().ok());
    let max_length = files.max_size().saturating_add(MAX_UNPARSED_BYTES as u64);
    if content_length.is_some_and(|length| length > max_length) {
        return Err(ErrorKind::PayloadTooLarge.error(
            "the upload is longer than --max-adapter-size and --max-adapter-config-size allow",
        ));
    }

    let unparsed = Arc::new(AtomicUsize::new(0));
    let mut form = Multipart::new(bounded_chunks(body, unparsed.clone()), boundary);
    for _ in 0..=MAX_PARTS {
        let Some(mut part) = with_timeout(form.next_field()).await? else { return Ok(()) };
        unparsed.store(0, Relaxed);
        // curl strips directories from `filename`, so prefer the field's name if it looks like a
        // path.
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

/// Streams a body, and fails once `unparsed` exceeds [`MAX_UNPARSED_BYTES`]. Each chunk adds to
/// that counter, and the caller resets it whenever the parser returns something.
fn bounded_chunks(body: Body, unparsed: Arc<AtomicUsize>) -> impl Stream<Item = Result<Bytes>> {
    let chunks = stream::unfold(body.into_data_stream(), async |mut chunks| {
        // Otherwise the parser would buffer every chunk that is ready before it returns anything,
        // and could miss a first boundary that arrives together with the end of the body.
        tokio::task::yield_now().await;
        Some((chunks.next().await?, chunks))
    });
    chunks.map(move |chunk| {
        let bytes = chunk.map_err(|error| ErrorKind::InvalidRequest.error(error))?;
        require!(
            unparsed.fetch_add(bytes.len(), Relaxed) <= MAX_UNPARSED_BYTES,
            "{MAX_UNPARSED_BYTES} bytes of it are in no part"
        );
        Ok(bytes)
    })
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
