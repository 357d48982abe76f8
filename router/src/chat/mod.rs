//! From a conversation to a prompt, and from the output to a thought, an answer and tool calls.

mod calls;
mod conversation;
mod fitting;
mod format;
mod message;
mod python_json;
mod renderer;
mod rewrites;
mod template;
mod thought;
mod tools;

pub use calls::CallPart;
pub use conversation::{Conversation, Style};
pub use format::{Format, Parts, Reader, markers};
pub use message::Message;
pub use renderer::{Renderer, render_chat};
pub use tools::{Function, Tools};
