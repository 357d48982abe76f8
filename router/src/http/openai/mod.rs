//! OpenAI's completions, chat and responses, with vLLM's and LoRAX's extensions.

pub mod chat;
pub mod completions;
mod envelope;
mod logprobs;
mod messages;
mod options;
pub mod responses;
mod structured;
pub mod tokens;
mod tools;

pub use messages::Chat;
pub use options::Target;

fn new_id(prefix: &str) -> String {
    format!("{prefix}_{:024x}", fastrand::u128(..) >> 32)
}
