//! The flags that say who may call, and how much one request may ask for.

use super::count;
use anyhow::Result;
use bytesize::ByteSize;
use clap::Args;
use clap::builder::BoolishValueParser;
use lorabay_engine::{AccessControl, Policy};
use lorabay_router::CorsConfig;
use std::path::PathBuf;

#[derive(Args)]
pub struct PolicyFlags {
    /// A request's body
    #[arg(long, value_name = "SIZE", default_value = "2MiB", help_heading = "Limits")]
    max_body_size: ByteSize,
    /// The nesting of a body, and of a schema that is sent as text
    // serde_json stops at 128, and a schema gains a few levels on its way to llguidance.
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = count(120), help_heading = "Limits")]
    max_json_depth: usize,
    /// `n` and `best_of` under /v1
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = count(1 << 16), help_heading = "Limits")]
    max_n: usize,
    /// `best_of` on LoRAX's routes
    #[arg(long, env, value_name = "N", default_value_t = 2, value_parser = count(128), help_heading = "Limits")]
    max_best_of: usize,
    /// The strings in `stop` [default: 4 on LoRAX's routes, 256 under /v1]
    #[arg(long, env, value_name = "N", help_heading = "Limits")]
    max_stop_sequences: Option<usize>,
    /// The adapters in one merge
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = count(1024), help_heading = "Limits")]
    max_merged_adapters: usize,
    /// How far a client may fall behind its stream, which then ends with an error
    #[arg(long, value_name = "SIZE", default_value = "16MiB", help_heading = "Limits")]
    max_unread_size: ByteSize,
    /// What all requests together may hold for tokenising and for log-probabilities
    #[arg(long, value_name = "SIZE", default_value = "2GiB", help_heading = "Limits")]
    max_reply_memory: ByteSize,

    /// A bearer key for every route but probes, the totals in /metrics and static pages. Repeats
    /// [env: LORABAY_API_KEY]
    #[arg(long, allow_hyphen_values = true, value_name = "KEY", help_heading = "Access")]
    api_key: Vec<String>,
    /// A bearer key for changing adapters and for pausing. Repeats [default: --api-key] [env:
    /// LORABAY_ADMIN_KEY]
    #[arg(long, allow_hyphen_values = true, value_name = "KEY", help_heading = "Access")]
    admin_key: Vec<String>,
    /// A JSON list of tenants, with their keys and quotas. It is read again when it changes
    #[arg(long, value_name = "FILE", help_heading = "Access")]
    tenants: Option<PathBuf>,
    /// On a server with keys, shows the names of the operator's adapters on /metrics without one
    #[arg(long, help_heading = "Access")]
    public_metrics: bool,
    /// `lorabay/cli/serve.py` moves the variables into these, so that no child inherits them.
    #[arg(long, hide = true, overrides_with = "default_api_key")]
    default_api_key: Option<String>,
    #[arg(long, hide = true)]
    default_admin_key: Option<String>,
    /// An origin whose pages may call the server, or *. Repeats [default: none without any
    /// --cors flag, else *]
    #[arg(long, env, value_name = "ORIGIN", value_delimiter = ',', help_heading = "Access")]
    cors_allow_origin: Vec<String>,
    /// Repeats [default: GET, POST]
    #[arg(long, env, value_name = "METHOD", value_delimiter = ',', help_heading = "Access")]
    cors_allow_method: Vec<String>,
    /// A header that pages may send. Repeats [default: content-type, authorization]
    #[arg(long, env, value_name = "HEADER", value_delimiter = ',', help_heading = "Access")]
    cors_allow_header: Vec<String>,
    /// A header that pages may read. Repeats
    #[arg(long, env, value_name = "HEADER", value_delimiter = ',', help_heading = "Access")]
    cors_expose_header: Vec<String>,
    /// Whether pages may send cookies
    #[arg(long, env, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true", value_parser = BoolishValueParser::new(), help_heading = "Access")]
    cors_allow_credentials: Option<bool>,
}

impl PolicyFlags {
    pub fn has_tenants(&self) -> bool {
        self.tenants.is_some()
    }

    pub fn cors(&self) -> CorsConfig {
        CorsConfig {
            origins: self.cors_allow_origin.clone(),
            methods: self.cors_allow_method.iter().map(|method| method.to_uppercase()).collect(),
            headers: self.cors_allow_header.clone(),
            exposed_headers: self.cors_expose_header.clone(),
            credentials: self.cors_allow_credentials == Some(true),
        }
    }

    pub fn policy(&self, is_loopback: bool) -> Result<Policy> {
        let [api_keys, admin_keys] =
            [(&self.api_key, &self.default_api_key), (&self.admin_key, &self.default_admin_key)]
                .map(|(keys, default)| if keys.is_empty() { default.as_slice() } else { keys });
        Ok(Policy {
            access: AccessControl::new(
                api_keys,
                admin_keys,
                self.tenants.clone(),
                is_loopback,
                self.cors().listed_origins(),
                self.public_metrics,
            )?,
            max_body_size: self.max_body_size.as_u64().try_into()?,
            max_json_depth: self.max_json_depth,
            max_merged_adapters: self.max_merged_adapters,
            max_unread_size: self.max_unread_size.as_u64().try_into()?,
            max_response_memory: self.max_reply_memory.as_u64().try_into()?,
            max_best_of: self.max_best_of,
            max_stop_sequences: self.max_stop_sequences.unwrap_or(4),
            max_n: self.max_n,
            max_openai_stop_sequences: self.max_stop_sequences.unwrap_or(256),
        })
    }
}
