//! From a conversation to a prompt, and from the output to a thought, an answer and tool calls.

mod conversation;
mod fitting;
mod harmony;
mod message;
mod output_format;
mod output_parser;
mod python_json;
mod reasoning;
mod reasoning_format;
mod renderer;
mod rewrites;
mod tags;
mod template;
mod tool_calls;
mod tools;

pub use conversation::{Conversation, TemplateFormat};
pub use message::{ChatMessage, IMAGE_PLACEHOLDER, REASONING_KEYS};
pub use output_format::{OutputFormat, marker_tokens};
pub use output_parser::{OutputParser, ParsedDelta};
pub use reasoning_format::ReasoningFormat;
pub use renderer::{ChatRenderer, render_chat};
pub use tool_calls::ToolCallDelta;
pub use tools::{ToolConfig, ToolFunction};
