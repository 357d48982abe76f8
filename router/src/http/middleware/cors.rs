//! Configures which web pages of other origins may call the server.

use super::access::API_KEY_HEADER;
use crate::http::anthropic;
use anyhow::{Context, Result, ensure};
use axum::http::{HeaderName, HeaderValue, Method};
use std::str::FromStr;
use tower_http::cors::{AllowHeaders, AllowMethods, AllowOrigin, CorsLayer, ExposeHeaders};

/// The `--cors-*` flags.
#[derive(Default, PartialEq)]
pub struct CorsConfig {
    pub origins: Vec<String>,
    pub methods: Vec<String>,
    pub headers: Vec<String>,
    pub exposed_headers: Vec<String>,
    pub credentials: bool,
}

impl CorsConfig {
    /// Returns the origins that `--cors-allow-origin` lists explicitly. The flag's default of `*`
    /// does not open a keyless server.
    pub fn listed_origins(&self) -> Vec<String> {
        self.origins.iter().map(|origin| origin.trim().into()).collect()
    }

    /// Builds the layer, or returns `None` if no flag is set. The defaults are LoRAX's, plus the
    /// headers for keys and the one that Anthropic's API requires.
    pub fn layer(&self) -> Result<Option<CorsLayer>> {
        if *self == Self::default() {
            return Ok(None);
        }
        let origins =
            self.parse_list::<HeaderValue>("--cors-allow-origin", &self.origins, &["*"])?;
        let methods =
            self.parse_list::<Method>("--cors-allow-method", &self.methods, &["GET", "POST"])?;
        let default_headers =
            ["content-type", "authorization", API_KEY_HEADER, anthropic::VERSION_HEADER];
        let headers =
            self.parse_list::<HeaderName>("--cors-allow-header", &self.headers, &default_headers)?;
        let exposed =
            self.parse_list::<HeaderName>("--cors-expose-header", &self.exposed_headers, &[])?;
        let layer = CorsLayer::new()
            .allow_origin(origins.map_or_else(AllowOrigin::any, AllowOrigin::list))
            .allow_methods(methods.map_or_else(AllowMethods::any, AllowMethods::list))
            // To a browser, `*` does not include `Authorization`.
            .allow_headers(headers.map_or_else(AllowHeaders::mirror_request, AllowHeaders::list))
            .expose_headers(exposed.map_or_else(ExposeHeaders::any, ExposeHeaders::list))
            .allow_credentials(self.credentials);
        Ok(Some(layer))
    }

    /// Parses a flag's values. It returns `None` for `*`.
    fn parse_list<T>(
        &self,
        flag: &str,
        given: &[String],
        default: &[&str],
    ) -> Result<Option<Vec<T>>>
    where
        T: FromStr<Err: std::error::Error + Send + Sync + 'static>,
    {
        let given: Vec<_> = given.iter().map(|item| item.trim()).collect();
        let items = if given.is_empty() { default } else { &given };
        if items.contains(&"*") {
            ensure!(!self.credentials, "--cors-allow-credentials needs a {flag} other than *");
            return Ok(None);
        }
        let parse =
            |item: &&str| item.parse().with_context(|| format!("{flag} cannot be {item:?}"));
        items.iter().map(parse).collect::<Result<_>>().map(Some)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cors_is_off_by_default_and_errors_name_the_flag() {
        assert!(CorsConfig::default().layer().unwrap().is_none());
        let error_of = |cors: CorsConfig| cors.layer().unwrap_err().to_string();
        let credentials_for_any_origin = CorsConfig { credentials: true, ..CorsConfig::default() };
        assert!(error_of(credentials_for_any_origin).contains("--cors-allow-origin other than *"));
        let invalid_header = CorsConfig { headers: vec!["a b".into()], ..CorsConfig::default() };
        assert!(error_of(invalid_header).contains("--cors-allow-header"));
    }
}
