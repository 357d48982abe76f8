//! From text to tokens and back.

mod controls;
mod detokenizer;
mod generation_config;
mod json;
mod parts;
mod screening;
mod spelling;
mod stop;
mod templates;
mod vocabulary;

pub use controls::encode_chat;
pub use detokenizer::Detokenizer;
pub use generation_config::GenerationConfig;
pub use json::parse_json;
#[cfg(test)]
pub(crate) use json::tests::any_json;
pub use parts::growing_parts;
pub use spelling::Spelling;
pub use stop::Stops;
pub use templates::Templates;
pub use vocabulary::{Vocabularies, Vocabulary, check_vocabulary};

/// Editors on Windows begin a file with a byte order mark, which JSON does not allow.
pub fn without_bom(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)
}
