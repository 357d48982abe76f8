//! Defines the flags that say how chats are rendered and parsed.

use anyhow::{Context, Result};
use clap::Args;

#[derive(Args, Clone)]
pub struct ChatFlags {
    /// A chat template that replaces the model's: a Jinja file, or the template itself
    #[arg(long, value_name = "FILE", value_parser = template)]
    pub chat_template: Option<String>,
    /// `none` leaves the model's reasoning in `content`. With any other value, as by default, the
    /// chat template decides
    #[arg(long, value_name = "NAME")]
    reasoning_parser: Option<String>,
}

impl ChatFlags {
    pub fn separates_reasoning(&self) -> bool {
        self.reasoning_parser.as_deref() != Some("none")
    }
}

/// Reads a template file. As in vLLM, a value that names no file is itself the template, if it has
/// a brace or a line feed.
fn template(text: &str) -> Result<String> {
    match std::fs::read_to_string(text) {
        Err(_) if text.contains(['{', '}', '\n']) => Ok(text.into()),
        contents => contents.context("it is neither a readable UTF-8 file nor a template"),
    }
}
