//! Turns a conversation into a prompt, and the model's output into reasoning, content and tool
//! calls.
//!
//! `conversation` renders the prompt, after `template_probe` has found the rewrites of the messages
//! that the template needs. `renderer` decides whether that runs in a sandbox.
//!
//! The template also decides the format of the response: its `reasoning_format`, and an entry of
//! the syntaxes in `tool_calls`. From these, `output_format` builds both the grammar that
//! constrains the response and the `output_parser` that splits it.

mod conversation;
mod harmony;
mod message;
mod message_rewrites;
mod output_format;
mod output_parser;
mod python_json;
mod reasoning;
mod reasoning_format;
mod renderer;
mod tag_scanner;
mod template;
mod template_probe;
mod tool_calls;
mod tools;

pub use conversation::{ChatImage, Conversation, TemplateFormat};
pub use message::{ChatMessage, IMAGE_PLACEHOLDER, REASONING_KEYS};
pub use output_format::{OutputFormat, marker_tokens};
pub use output_parser::{OutputParser, ParsedDelta};
pub use reasoning_format::ReasoningFormat;
pub use renderer::{ChatRenderer, render_chat};
pub use tool_calls::ToolCallDelta;
pub use tools::{ToolConfig, ToolFunction};
