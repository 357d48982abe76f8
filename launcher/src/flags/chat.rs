//! The flags that say how chats are written and read.

use anyhow::{Context, Result};
use clap::Args;

#[derive(Args)]
pub struct ChatFlags {
    /// A Jinja file, or the template itself, in place of the model's
    #[arg(long, value_name = "FILE", value_parser = template, help_heading = "Chat")]
    pub chat_template: Option<String>,
    /// `none` leaves a model's thought in `content`. With any other value, as by default, the chat
    /// template decides
    #[arg(long, value_name = "NAME", help_heading = "Chat")]
    reasoning_parser: Option<String>,
}

impl ChatFlags {
    pub fn separates_reasoning(&self) -> bool {
        self.reasoning_parser.as_deref() != Some("none")
    }
}

/// As in vLLM, text with a brace or a line feed is a template if it names no file.
fn template(text: &str) -> Result<String> {
    match std::fs::read_to_string(text) {
        Err(_) if text.contains(['{', '}', '\n']) => Ok(text.into()),
        read => read.context("it is neither a readable UTF-8 file nor a template"),
    }
}
