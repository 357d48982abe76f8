//! Loads and validates tokenizers, and converts text to tokens and back.

mod control_tokens;
mod detokenizer;
mod generation_config;
mod json;
mod long_text;
mod processor;
mod shared_model;
mod stop;
mod templates;
mod token_bytes;
mod validation;

pub use control_tokens::encode_chat;
pub use detokenizer::Detokenizer;
pub use generation_config::GenerationConfig;
pub use json::parse_json;
#[cfg(test)]
pub(crate) use json::tests::any_json;
pub use long_text::probe_lengths;
pub use processor::{TextProcessor, TextProcessorCache, validate_adapter_tokenizer};
pub use shared_model::Tokenizer;
pub use stop::StopStrings;
pub use templates::ChatTemplates;
pub use token_bytes::TokenBytes;
