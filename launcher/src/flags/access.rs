//! Defines the flags that say who may call the server: keys, tenants and CORS.

use anyhow::Result;
use clap::Args;
use clap::builder::BoolishValueParser;
use lorabay_engine::AccessControl;
use lorabay_router::CorsConfig;
use std::path::PathBuf;

#[derive(Args)]
pub struct AccessFlags {
    /// A key that every route needs, except probes, the totals in /metrics and static pages. Clients
    /// send it as a bearer token or as x-api-key. Can be repeated [env: LORABAY_API_KEY]
    #[arg(long, allow_hyphen_values = true, value_name = "KEY")]
    api_key: Vec<String>,
    /// A key for changing adapters and for pausing. Can be repeated [default: --api-key]
    /// [env: LORABAY_ADMIN_KEY]
    #[arg(long, allow_hyphen_values = true, value_name = "KEY")]
    admin_key: Vec<String>,
    // `lorabay/client/launcher.py` moves the keys' environment variables into these two flags, so
    // that no child process inherits them.
    #[arg(long, hide = true, overrides_with = "default_api_key")]
    default_api_key: Option<String>,
    #[arg(long, hide = true)]
    default_admin_key: Option<String>,
    /// A JSON file that lists the tenants, with their keys and quotas. It is reloaded when it
    /// changes
    #[arg(long, value_name = "FILE")]
    tenants: Option<PathBuf>,
    /// Shows the names of the operator's adapters on /metrics even to callers without a key
    #[arg(long)]
    public_metrics: bool,
    /// An origin whose pages may call the server, or *. Can be repeated [default: none without any
    /// --cors flag, else *]
    #[arg(long, env, value_name = "ORIGIN", value_delimiter = ',')]
    cors_allow_origin: Vec<String>,
    /// A method that pages may use. Can be repeated [default: GET, POST]
    #[arg(long, env, value_name = "METHOD", value_delimiter = ',')]
    cors_allow_method: Vec<String>,
    /// A header that pages may send. Can be repeated [default: content-type, authorization,
    /// x-api-key, anthropic-version]
    #[arg(long, env, value_name = "HEADER", value_delimiter = ',')]
    cors_allow_header: Vec<String>,
    /// A header that pages may read. Can be repeated
    #[arg(long, env, value_name = "HEADER", value_delimiter = ',')]
    cors_expose_header: Vec<String>,
    /// Whether pages may send cookies
    #[arg(long, env, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true", value_parser = BoolishValueParser::new())]
    cors_allow_credentials: Option<bool>,
}

impl AccessFlags {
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

    pub fn access_control(&self, is_loopback: bool) -> Result<AccessControl> {
        AccessControl::new(
            keys_or_default(&self.api_key, &self.default_api_key),
            keys_or_default(&self.admin_key, &self.default_admin_key),
            self.tenants.clone(),
            is_loopback,
            self.cors().listed_origins(),
            self.public_metrics,
        )
    }
}

fn keys_or_default<'a>(keys: &'a [String], default: &'a Option<String>) -> &'a [String] {
    if keys.is_empty() { default.as_slice() } else { keys }
}
