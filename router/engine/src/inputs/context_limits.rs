//! Enforces the context length. Clients recognise these errors by OpenAI's opening words.

use lorabay_types::{Error, ErrorKind, Result};
use std::fmt::Display;

const OPENING_WORDS: &str = "This model's maximum context length is";

pub fn is_context_length_error(error: &Error) -> bool {
    error.message.starts_with(OPENING_WORDS)
}

#[derive(Clone, Copy)]
pub struct ContextLimits {
    pub max_total_tokens: usize,
    /// This is below `max_total_tokens`, unless the request generates nothing.
    pub max_input_tokens: usize,
}

impl ContextLimits {
    pub fn prompt_too_long(self, num_tokens: impl Display) -> Error {
        let limit = self.max_input_tokens;
        self.exceeded(if limit == self.max_total_tokens {
            format!("the prompt has {num_tokens} tokens")
        } else if limit + 1 == self.max_total_tokens {
            format!("the prompt has {num_tokens} tokens, and the completion needs at least one")
        } else {
            format!("the prompt has {num_tokens} tokens, and may have {limit} (--max-input-length)")
        })
    }

    /// Returns how many tokens a sequence may generate. If `requested` does not fit, `clamp`
    /// lowers it instead of failing.
    pub fn max_new_tokens(self, prompt_len: usize, requested: usize, clamp: bool) -> Result<usize> {
        let available = self.max_total_tokens.saturating_sub(prompt_len);
        if requested <= available || clamp {
            return Ok(requested.min(available));
        }
        Err(self.exceeded(format!(
            "you requested {} tokens ({prompt_len} in the prompt, {requested} in the completion)",
            prompt_len as u128 + requested as u128
        )))
    }

    fn exceeded(self, cause: String) -> Error {
        let limit = self.max_total_tokens;
        ErrorKind::InvalidRequest
            .error(format!("{OPENING_WORDS} {limit} tokens. However, {cause}."))
    }
}
