//! Structured output: computes which tokens a grammar allows next. llguidance does the parsing.
//!
//! `schema` normalizes a JSON schema, and `lark` writes it as a Lark grammar. A new grammar first
//! passes `compile_check` in a sandbox. `matcher` then compiles it for the request's tokenizer,
//! and computes a token bitmask for each step.

mod compile_check;
mod draft_matcher;
mod escapes;
mod factory;
mod lark;
mod matcher;
mod schema;
#[cfg(test)]
mod tests;

pub use compile_check::try_grammar;
pub use factory::ANY_TOKENS;
pub use lark::{GEMMA_QUOTE, Notation, XML_CLOSE, XML_END, XML_OPEN, is_bare_gemma_key, spaced};
pub use matcher::{GrammarCompiler, GrammarMatcher};
pub use schema::{Object, ROOT, Schema, Shape, Shapes};
#[cfg(test)]
pub use tests::{allows, byte_matcher};

use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use llguidance::toktrie::SimpleVob;
use llguidance::{Matcher, ParserFactory};
use lorabay_types::{Error, ErrorKind, Result, require};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::sync::Arc;

/// The stack size of threads that run grammars. llguidance recurses along references.
pub const GRAMMAR_STACK_BYTES: usize = 32 << 20;
/// llguidance's errors may quote the whole grammar, so they are cut to this length.
const MAX_ERROR_CHARS: usize = 500;
/// llguidance's errors and anyhow's put one of these before a backtrace.
const BACKTRACE_HEADINGS: [&str; 2] = ["\n<backtrace>", "\n\nStack backtrace:"];

#[derive(Clone, Deserialize, Serialize)]
pub enum Grammar {
    Json(Value),
    Regex(String),
    Lark(String),
    /// A Lark grammar whose rules refer to other grammars as `@name`.
    Composite(String, Vec<(String, Grammar)>),
    /// A Lark grammar whose rules refer to each schema's arguments as `arguments0` and so on.
    Calls {
        lark: String,
        notation: Notation,
        schemas: Vec<Arc<Schema>>,
    },
}

impl Grammar {
    /// Builds a grammar that allows exactly one of these strings.
    pub fn choice(options: &[String]) -> Result<Self> {
        require!(!options.is_empty(), "a choice needs at least one option");
        let options: Vec<_> = options.iter().map(|option| literal(option)).collect();
        Ok(Self::Lark(format!("start: CHOICE\nCHOICE: {}", options.join(" | "))))
    }

    /// Converts the grammar for llguidance. This can take any amount of time, unless the grammar
    /// has passed `compile_check`.
    fn for_llguidance(self) -> Result<TopLevelGrammar> {
        Ok(TopLevelGrammar { grammars: self.flatten("output")?, max_tokens: None })
    }

    /// Returns this grammar, followed by those that it refers to.
    fn flatten(self, name: &str) -> Result<Vec<GrammarWithLexer>> {
        let (root, parts) = match self {
            Self::Json(schema) => {
                (GrammarWithLexer::from_lark(lark::json(&Schema::new(schema, true))?), Vec::new())
            }
            Self::Regex(regex) => (GrammarWithLexer::from_regex(&regex), Vec::new()),
            Self::Lark(lark) => (GrammarWithLexer::from_lark(lark), Vec::new()),
            Self::Composite(lark, parts) => (GrammarWithLexer::from_lark(lark), parts),
            Self::Calls { lark, notation, schemas } => {
                let arguments = lark::arguments(notation, &schemas)?;
                (GrammarWithLexer::from_lark(format!("{lark}\n{arguments}")), Vec::new())
            }
        };
        let mut grammars = vec![GrammarWithLexer { name: Some(name.into()), ..root }];
        for (name, part) in parts {
            grammars.extend(part.flatten(&name)?);
        }
        Ok(grammars)
    }
}

/// Quotes text for use in a Lark rule.
pub fn literal(text: &str) -> String {
    // Lark takes JSON's strings, but not with a raw DEL.
    json!(text).to_string().replace('\x7f', r"\u007f")
}

/// Quotes a regex for use in a Lark rule.
pub fn pattern(regex: &str) -> String {
    if regex.is_empty() { literal("") } else { format!("/{}/", regex.replace('/', r"\/")) }
}

/// Compiles a grammar. Returns its matcher and the first token's bitmask.
fn new_matcher(factory: &ParserFactory, grammar: Grammar) -> Result<(Matcher, Vec<u8>)> {
    let mut matcher = Matcher::new(factory.create_parser(grammar.for_llguidance()?));
    // A warning means that a part of the schema would be ignored.
    if let Some(reason) = matcher.get_error().or_else(|| matcher.grammar_warnings().pop()) {
        return Err(unenforceable(reason));
    }
    let bitmask = matcher.compute_mask_or_eos().map_err(unenforceable)?;
    Ok((matcher, bitmask_bytes(&bitmask)))
}

/// Packs a token bitmask as the shard reads it: token `n` is bit `n % 8` of byte `n / 8`.
fn bitmask_bytes(bitmask: &SimpleVob) -> Vec<u8> {
    bitmask.as_slice().iter().flat_map(|word| word.to_le_bytes()).collect()
}

/// Builds the error for a grammar that cannot be enforced. Every error from llguidance passes
/// through here, since it reports a panic as an error with a backtrace, which no client may see.
fn unenforceable(reason: impl std::fmt::Display) -> Error {
    let mut reason = format!("{reason:#}").replace("\n<non-verbose/>", "");
    for heading in BACKTRACE_HEADINGS {
        reason.truncate(reason.find(heading).unwrap_or(reason.len()));
    }
    let reason: String = reason.chars().take(MAX_ERROR_CHARS).collect();
    ErrorKind::InvalidRequest.error(format!("the schema or grammar cannot be enforced: {reason}"))
}
