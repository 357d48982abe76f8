//! `/dashboard`: one page with its style and script inside it, so that it works under any prefix.

use axum::http::header;
use axum::response::{Html, IntoResponse};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use sha2::{Digest, Sha256};
use std::sync::LazyLock;

const STYLE: &str = include_str!("style.css");
/// The files are concatenated into one module, in which each uses only the files before it.
const SCRIPT: &str = concat!(
    include_str!("text.js"),
    include_str!("server.js"),
    include_str!("history.js"),
    include_str!("charts.js"),
    include_str!("pool.js"),
    include_str!("prompt.js"),
    include_str!("table.js"),
    include_str!("releases.js"),
    include_str!("usage.js"),
    include_str!("main.js"),
);

static PAGE: LazyLock<String> = LazyLock::new(|| {
    include_str!("page.html")
        .replace("<style></style>", &format!("<style>{STYLE}</style>"))
        .replace("<script></script>", &format!("<script type=\"module\">{SCRIPT}</script>"))
});

/// With Trusted Types, the browser refuses to parse any string as HTML, even if the script asks.
static POLICY: LazyLock<String> = LazyLock::new(|| {
    format!(
        "default-src 'none'; script-src 'sha256-{}'; style-src 'sha256-{}'; connect-src 'self'; \
         img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
         require-trusted-types-for 'script'; trusted-types 'none'",
        BASE64_STANDARD.encode(Sha256::digest(SCRIPT)),
        BASE64_STANDARD.encode(Sha256::digest(STYLE)),
    )
});

pub async fn page() -> impl IntoResponse {
    let headers =
        [(header::CONTENT_SECURITY_POLICY, POLICY.as_str()), (header::CACHE_CONTROL, "no-cache")];
    (headers, Html(PAGE.as_str()))
}
