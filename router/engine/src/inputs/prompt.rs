//! The three stages of a prompt: as the API gives it, rendered, and tokenized.

use super::ContextLimits;
use super::images::EncodedImages;
use crate::memory::{BYTES_PER_TOKENIZED_BYTE, MemoryReservation};
use lorabay_text::{Conversation, TextProcessor, encode_chat, probe_lengths};
use lorabay_types::proto::Image;
use lorabay_types::{ErrorKind, Result};
use std::sync::Arc;

pub enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
    Chat(Arc<Conversation>),
}

#[derive(Clone, Copy, Default)]
pub struct TokenizeOptions {
    pub add_special_tokens: bool,
    /// Keeps only this many of the prompt's last tokens.
    pub truncate: Option<usize>,
}

/// A prompt after the chat template has been applied.
pub enum RenderedPrompt {
    Text(String),
    /// The special tokens that users wrote are escaped in this text.
    Chat(String, Option<EncodedImages>),
    Tokens(Vec<u32>),
}

#[derive(Default)]
pub struct TokenizedPrompt {
    pub token_ids: Vec<u32>,
    /// The prompt's text, if it had one and was not truncated.
    pub text: Option<String>,
    pub images: Vec<Image>,
    _feature_memory: Option<MemoryReservation>,
}

impl From<Vec<u32>> for TokenizedPrompt {
    fn from(token_ids: Vec<u32>) -> Self {
        Self { token_ids, ..Self::default() }
    }
}

impl RenderedPrompt {
    pub fn has_images(&self) -> bool {
        matches!(self, Self::Chat(_, Some(_)))
    }

    pub fn num_bytes(&self) -> usize {
        match self {
            Self::Text(text) | Self::Chat(text, _) => text.len(),
            Self::Tokens(ids) => ids.len(),
        }
    }

    /// Returns the most memory that tokenizing the whole prompt can take.
    pub fn tokenizer_memory(&self) -> usize {
        match self {
            Self::Text(text) | Self::Chat(text, _) => {
                text.len().saturating_mul(BYTES_PER_TOKENIZED_BYTE)
            }
            Self::Tokens(_) => 0,
        }
    }

    /// Tokenizes and truncates the prompt. A long text is slow, so call this on a blocking thread.
    pub fn tokenize(
        self,
        options: TokenizeOptions,
        limits: ContextLimits,
        text_processor: &TextProcessor,
    ) -> Result<TokenizedPrompt> {
        let TokenizeOptions { add_special_tokens, truncate } = options;
        let tokenizer = &text_processor.tokenizer;
        let (mut token_ids, text, images) = match self {
            Self::Tokens(ids) => (ids, None, None),
            Self::Text(text) => {
                let encode = |text: &str| ids_of(tokenizer.encode_fast(text, add_special_tokens));
                (tokenize_within_limit(&text, truncate, limits, encode)?, Some(text), None)
            }
            Self::Chat(text, images) => {
                let encode = |text: &str| ids_of(encode_chat(tokenizer, text, add_special_tokens));
                (tokenize_within_limit(&text, truncate, limits, encode)?, Some(text), images)
            }
        };
        let num_truncated = truncate.map_or(0, |kept| token_ids.len().saturating_sub(kept));
        token_ids.drain(..num_truncated);
        if token_ids.len() > limits.max_input_tokens {
            return Err(limits.prompt_too_long(token_ids.len()));
        }
        let located_images = images.map(|images| images.locate(&token_ids)).transpose()?;
        let (images, feature_memory) = located_images.unzip();
        Ok(TokenizedPrompt {
            token_ids,
            text: text.filter(|_| num_truncated == 0),
            images: images.unwrap_or_default(),
            _feature_memory: feature_memory,
        })
    }
}

fn ids_of(encoding: tokenizers::Result<tokenizers::Encoding>) -> Result<Vec<u32>> {
    let encoding = encoding.map_err(|error| {
        ErrorKind::InvalidRequest.error(format!("cannot tokenize the prompt: {error}"))
    })?;
    Ok(encoding.get_ids().to_vec())
}

/// Avoids tokenizing all of a huge text. It tries ever longer suffixes, until one exceeds the limit
/// or has all the tokens that truncation keeps.
fn tokenize_within_limit(
    text: &str,
    truncate: Option<usize>,
    limits: ContextLimits,
    encode: impl Fn(&str) -> Result<Vec<u32>>,
) -> Result<Vec<u32>> {
    let truncate = truncate.filter(|kept| *kept <= limits.max_input_tokens);
    let (threshold, lengths) = probe_lengths(text, truncate.unwrap_or(limits.max_input_tokens));
    for num_bytes in lengths {
        let ids = encode(&text[text.floor_char_boundary(text.len() - num_bytes)..])?;
        if ids.len() > threshold {
            return match truncate {
                Some(_) => Ok(ids),
                None => Err(limits.prompt_too_long(format_args!("over {threshold}"))),
            };
        }
    }
    encode(text)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::cell::Cell;

    /// Tokenizes with one token for each word, and also returns how many bytes were read.
    fn read(text: &str, truncate: Option<usize>) -> (Result<Vec<u32>>, usize) {
        let bytes = Cell::new(0);
        let ids = tokenize_within_limit(
            text,
            truncate,
            ContextLimits { max_total_tokens: 200, max_input_tokens: 100 },
            |text| {
                bytes.update(|bytes| bytes + text.len());
                Ok(text.split_whitespace().map(|word| word.parse().unwrap_or(0)).collect())
            },
        );
        (ids, bytes.get())
    }

    #[test]
    fn only_the_end_of_a_huge_prompt_is_read() {
        let text: String = (0..1_000_000).map(|number| format!("{number}\u{3000}")).collect();
        for truncate in [None, Some(101)] {
            let (ids, bytes) = read(&text, truncate);
            assert!(ids.unwrap_err().message.contains("--max-input-length"));
            assert!(bytes < text.len() / 100);
        }
        let (ids, bytes) = read(&text, Some(100));
        assert!(ids.unwrap().ends_with(&Vec::from_iter(999_900..1_000_000)));
        assert!(bytes < text.len() / 100);
    }

    #[test]
    fn a_long_text_with_few_tokens_is_read_whole() {
        let text = format!("1{}2", " ".repeat(1_000_000));
        assert_eq!(read(&text, None).0.unwrap(), [1, 2]);
    }
}
