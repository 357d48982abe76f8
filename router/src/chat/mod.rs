//! From a conversation to a prompt, and from the output to a thought, an answer and tool calls.

mod calls;
mod channels;
mod conversation;
mod fitting;
mod format;
mod layout;
mod message;
mod python_json;
mod reader;
mod renderer;
mod rewrites;
mod tags;
mod template;
mod thought;
mod tools;

pub use calls::CallPart;
pub use conversation::{Conversation, Style};
pub use format::{Format, markers};
pub use layout::Layout;
pub use message::{IMAGE, Message, THOUGHT_KEYS};
pub use reader::{Parts, Reader};
pub use renderer::{Renderer, render_chat};
pub use tools::{Function, Tools};
