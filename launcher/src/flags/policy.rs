//! The flags that say who may call, and how much one request may ask for.

use super::count;
use anyhow::Result;
use clap::Args;
use lorabay_router::Policy;

#[derive(Args)]
pub struct PolicyFlags {
    /// On LoRAX's routes
    #[arg(long, env, value_name = "N", default_value_t = 2, value_parser = count(128), help_heading = "Limits")]
    max_best_of: usize,
    /// On LoRAX's routes
    #[arg(long, env, value_name = "N", default_value_t = 4, help_heading = "Limits")]
    max_stop_sequences: usize,
}

impl PolicyFlags {
    pub fn policy(&self, is_loopback: bool) -> Result<Policy> {
        Ok(Policy {
            is_loopback,
            max_best_of: self.max_best_of,
            max_stop_sequences: self.max_stop_sequences,
        })
    }
}
