//! Describes S3's errors without the endpoint, the bucket or the key, which tenants must not learn.

use object_store::client::{HttpError, HttpErrorKind};
use std::error::Error;

pub fn describe(error: &(dyn Error + 'static)) -> anyhow::Error {
    anyhow::Error::msg(cause(error))
}

/// Returns whether the object is missing, and not the whole bucket.
pub fn is_missing_object(error: &object_store::Error) -> bool {
    matches!(error, object_store::Error::NotFound { .. })
        && !error.to_string().contains("<Code>NoSuchBucket<")
}

fn cause(error: &(dyn Error + 'static)) -> String {
    let chain = || std::iter::successors(Some(error), |error| (*error).source());
    if let Some(http) = chain().find_map(|error| error.downcast_ref::<HttpError>()) {
        let is_untrusted = chain().any(|error| error.to_string().contains("peer certificate"));
        return match http.kind() {
            _ if is_untrusted => "S3's certificate is not trusted; see AWS_CA_BUNDLE",
            HttpErrorKind::Timeout => "S3 does not answer",
            HttpErrorKind::Connect => "S3 cannot be reached",
            _ => "the connection to S3 broke",
        }
        .into();
    }
    // object_store gives the status and the body only as text.
    let text = error.to_string();
    let word_after = |marker: &str| {
        let (_, rest) = text.split_once(marker)?;
        rest.split(|character: char| !character.is_ascii_alphanumeric()).next()
    };
    match word_after("<Code>").or_else(|| word_after("status code: ")) {
        Some(code) if code != "AuthorizationHeaderMalformed" => format!("S3 answered {code}"),
        _ if text.contains("region") => {
            "the bucket is in another region; set AWS_DEFAULT_REGION".into()
        }
        _ => "S3's answer cannot be read".into(),
    }
}
