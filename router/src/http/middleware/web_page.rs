//! Tells which web page sent a request, and whether it may call a keyless server on loopback.
//!
//! By DNS rebinding, a page can point its own host name at loopback. The browser then takes the
//! server for the page's own origin, so CORS does not apply. `Host` alone cannot decide, because a
//! local proxy, or a client that knows this machine by another name, also sends a foreign one.

use axum::http::{HeaderMap, HeaderValue, Method, Request, Uri, header};
use lorabay_types::{ErrorKind, Result};
use std::net::IpAddr;

pub enum WebPage {
    /// The `Origin` header. A browser sends it with all but a GET or HEAD to the page's own origin.
    Origin(String),
    /// The `Host` header of such a GET or HEAD, which is the page's own host.
    Host(String),
}

impl WebPage {
    /// Returns the sending page, or `None` if the request does not come from a browser.
    pub fn from_request<B>(request: &Request<B>) -> Option<Self> {
        let headers = request.headers();
        let text = |value: &HeaderValue| String::from_utf8_lossy(value.as_bytes()).into_owned();
        if let Some(origin) = headers.get(header::ORIGIN) {
            return Some(Self::Origin(text(origin)));
        }
        if ![Method::GET, Method::HEAD].contains(request.method()) || !is_browser(headers) {
            return None;
        }
        // Over HTTP/2, which a proxy may speak, the host is part of the URI.
        let authority = || request.uri().authority().map(ToString::to_string);
        headers.get(header::HOST).map(text).or_else(authority).map(Self::Host)
    }

    /// Refuses a page that is neither on this machine nor among `allowed_origins`.
    pub fn check(&self, allowed_origins: &[String]) -> Result<()> {
        let is_listed = |allowed: &String| allowed == "*" || self.belongs_to(allowed);
        if self.is_local() || allowed_origins.iter().any(is_listed) {
            return Ok(());
        }
        let (Self::Origin(name) | Self::Host(name)) = self;
        Err(ErrorKind::Forbidden.error(format!(
            "a web page at {name:?} cannot call a server that has no API key; list its origin in --cors-allow-origin, or set --api-key"
        )))
    }

    fn is_local(&self) -> bool {
        let (Self::Origin(name) | Self::Host(name)) = self;
        let Some(host) = host_of(name) else { return false };
        match host.trim_matches(['[', ']']).parse::<IpAddr>() {
            // An address cannot be rebound, so a page that has it as its host is the server's own.
            Ok(address) => address.is_loopback() || matches!(self, Self::Host(_)),
            Err(_) => host == "localhost" || host.ends_with(".localhost"),
        }
    }

    fn belongs_to(&self, origin: &str) -> bool {
        match self {
            Self::Origin(page_origin) => page_origin == origin,
            // `Host` has no scheme, and proxies often drop its port.
            Self::Host(name) => host_of(name).is_some_and(|host| Some(host) == host_of(origin)),
        }
    }
}

/// Returns the host of an origin or of a `Host` header, in lower case.
fn host_of(name: &str) -> Option<String> {
    Some(name.parse::<Uri>().ok()?.host()?.to_ascii_lowercase())
}

/// Returns whether a browser sent the request. No single header is enough to tell.
///
/// A browser sends `Sec-Fetch-*` only over HTTPS or to localhost, and a script can drop `Referer`
/// and in Firefox replace `User-Agent`. It can change `Accept-Language` too, but not remove it.
fn is_browser(headers: &HeaderMap) -> bool {
    let user_agent = headers.get(header::USER_AGENT);
    // Node's `fetch` sends `Accept-Language` and this header, which no script in a page can add.
    let is_node = headers.contains_key("sec-fetch-mode");
    headers.contains_key("sec-fetch-site")
        || headers.contains_key(header::REFERER)
        || user_agent.is_some_and(|agent| agent.as_bytes().starts_with(b"Mozilla/"))
        || (headers.contains_key(header::ACCEPT_LANGUAGE) && !is_node)
}

#[cfg(test)]
mod tests {
    use super::*;

    const BROWSER: (&str, &str) = ("accept-language", "en");

    fn is_allowed(method: Method, headers: &[(&str, &str)]) -> bool {
        let request = Request::builder().method(method);
        let request =
            headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        let page = WebPage::from_request(&request.body(()).unwrap());
        page.is_none_or(|page| page.check(&["https://app.example:8443".into()]).is_ok())
    }

    #[test]
    fn an_origin_must_be_local_or_listed() {
        let allows = |origin| is_allowed(Method::POST, &[("origin", origin)]);
        for origin in [
            "http://localhost:3000",
            "http://ui.localhost",
            "http://127.0.0.2",
            "http://[::1]:80",
            "https://app.example:8443",
        ] {
            assert!(allows(origin), "{origin}");
        }
        for origin in [
            "http://rebound.example:3000",
            "http://localhost.example",
            "http://127.0.0.1.example",
            "http://192.0.2.1",
            "http://app.example:8443",
            "null",
            "",
        ] {
            assert!(!allows(origin), "{origin}");
        }
    }

    #[test]
    fn a_browsers_get_without_an_origin_goes_by_its_host() {
        let allows = |host| is_allowed(Method::GET, &[("host", host), BROWSER]);
        for host in ["LOCALHOST:3000", "127.0.0.1:3000", "[::1]:3000", "0.0.0.0", "app.example"] {
            assert!(allows(host), "{host}");
        }
        for host in ["rebound.example:3000", "localhost.example", "127.0.0.1.example", ""] {
            assert!(!allows(host), "{host}");
        }
    }

    #[test]
    fn only_a_browser_is_refused_for_a_foreign_host() {
        let host = ("host", "rebound.example:3000");
        let user_agent = ("user-agent", "Mozilla/5.0");
        for browser_header in
            [BROWSER, user_agent, ("referer", "/"), ("sec-fetch-site", "same-origin")]
        {
            assert!(!is_allowed(Method::GET, &[host, browser_header]), "{browser_header:?}");
        }
        let node = [host, ("accept-language", "*"), ("sec-fetch-mode", "cors")];
        assert!(is_allowed(Method::GET, &node));
        assert!(is_allowed(Method::GET, &[host, ("user-agent", "curl/8")]));
        assert!(is_allowed(Method::POST, &[host, user_agent]));
    }
}
