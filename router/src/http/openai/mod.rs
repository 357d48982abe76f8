//! OpenAI's completions and chat, with vLLM's and LoRAX's extensions.

pub mod chat;
pub mod completions;
mod envelope;
mod logprobs;
mod messages;
mod options;
mod structured;
mod tools;

pub use messages::Chat;
pub use options::Target;
