//! How many tokens a request may have. Clients recognise these errors by OpenAI's first words.

use crate::error::{Error, Kind, Result};
use std::fmt::Display;

#[derive(Clone, Copy)]
pub struct Context {
    pub max_total: usize,
    /// Below `max_total`, unless nothing is generated.
    pub max_input: usize,
}

impl Context {
    pub fn long_prompt(self, count: impl Display) -> Error {
        let limit = self.max_input;
        self.exceeded(if limit == self.max_total {
            format!("the prompt has {count} tokens")
        } else if limit + 1 == self.max_total {
            format!("the prompt has {count} tokens, and the completion needs at least one")
        } else {
            format!("the prompt has {count} tokens, and may have {limit} (--max-input-length)")
        })
    }

    /// How many tokens may be generated.
    pub fn new_tokens(self, prompt: usize, wanted: usize, may_shrink: bool) -> Result<usize> {
        let room = self.max_total.saturating_sub(prompt);
        if wanted <= room || may_shrink {
            return Ok(wanted.min(room));
        }
        Err(self.exceeded(format!(
            "you requested {} tokens ({prompt} in the prompt, {wanted} in the completion)",
            prompt as u128 + wanted as u128
        )))
    }

    fn exceeded(self, cause: String) -> Error {
        let limit = self.max_total;
        Kind::Invalid.error(format!(
            "This model's maximum context length is {limit} tokens. However, {cause}."
        ))
    }
}
