//! How many tokens a request may have. Clients recognise these errors by OpenAI's first words.

use lorabay_types::{Error, ErrorKind, Result};
use std::fmt::Display;

#[derive(Clone, Copy)]
pub struct ContextLimits {
    pub max_total_tokens: usize,
    /// Below `max_total`, unless nothing is generated.
    pub max_input_tokens: usize,
}

impl ContextLimits {
    pub fn long_prompt(self, count: impl Display) -> Error {
        let limit = self.max_input_tokens;
        self.exceeded(if limit == self.max_total_tokens {
            format!("the prompt has {count} tokens")
        } else if limit + 1 == self.max_total_tokens {
            format!("the prompt has {count} tokens, and the completion needs at least one")
        } else {
            format!("the prompt has {count} tokens, and may have {limit} (--max-input-length)")
        })
    }

    /// How many tokens may be generated.
    pub fn new_tokens(self, prompt: usize, wanted: usize, may_shrink: bool) -> Result<usize> {
        let room = self.max_total_tokens.saturating_sub(prompt);
        if wanted <= room || may_shrink {
            return Ok(wanted.min(room));
        }
        Err(self.exceeded(format!(
            "you requested {} tokens ({prompt} in the prompt, {wanted} in the completion)",
            prompt as u128 + wanted as u128
        )))
    }

    fn exceeded(self, cause: String) -> Error {
        let limit = self.max_total_tokens;
        ErrorKind::InvalidRequest.error(format!(
            "This model's maximum context length is {limit} tokens. However, {cause}."
        ))
    }
}
