//! The `signature` of a thinking block, which clients send back unread.
//!
//! Nothing is signed or verified. If the client does not want to see the reasoning, the signature
//! carries it, since a model continues from its reasoning after a tool call.

use base64::prelude::{BASE64_STANDARD, Engine as _};

/// Tells these signatures from Claude's. Clients drop a block whose signature is empty.
const PREFIX: &str = "lorabay:";

pub fn encode(omitted_reasoning: &str) -> String {
    format!("{PREFIX}{}", BASE64_STANDARD.encode(omitted_reasoning))
}

/// Returns the omitted reasoning, or `None` if the signature is not from `encode`.
pub fn decode(signature: &str) -> Option<String> {
    let bytes = BASE64_STANDARD.decode(signature.strip_prefix(PREFIX)?).ok()?;
    String::from_utf8(bytes).ok()
}
