//! Lists the notations in which models write a tool call's arguments.

use serde::{Deserialize, Serialize};

/// Whitespace is bounded, or a weak model could write it until it runs out of tokens.
const WHITESPACE: &str = r"(?:[ \t]{0,2}|(?:\r?\n){1,2}[ \t]{0,64})";
/// Structured output allows less whitespace, since no spelling is more correct there and it only
/// costs tokens.
pub(super) const OUTPUT_WHITESPACE: &str = r"(?:\x20?|\n[ \t]{0,32})";

pub const GEMMA_QUOTE: &str = r#"<|"|>"#;
/// The keys that Gemma's notation can write without quotes.
pub(super) const BARE_GEMMA_KEY: &str = r#"[^\s"'<}:\x00-\x1f][^:\x00-\x1f]*"#;

/// Outside JSON, values may also be Python's literals: `True`, `None` and `'text'`.
#[derive(Clone, Copy, Deserialize, PartialEq, Serialize)]
pub enum Notation {
    /// `{"city": "Rome", "days": [1, 2]}`
    Json,
    /// OLMo 3's, after the opening parenthesis: `city="Rome", days=[1, 2])`
    Pythonic,
    /// Gemma 4's, after the opening brace: `city:<|"|>Rome<|"|>,days:[1,2]}`
    Gemma,
    /// Qwen3-Coder's: `<parameter=city>`, the value and `</parameter>`, each on its own line.
    Xml,
}

/// Makes each space in a regex stand for optional whitespace.
pub fn spaced(regex: &str) -> String {
    regex.replace(' ', WHITESPACE)
}

/// Returns whether [`BARE_GEMMA_KEY`] matches the key.
pub fn is_bare_gemma_key(key: &str) -> bool {
    key.starts_with(|first: char| !first.is_whitespace() && !"\"'<}".contains(first))
        && !key.contains(|character| character == ':' || character < ' ')
}
