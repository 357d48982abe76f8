//! What describes a syntax of calls, and the grammar that follows from it.

use crate::chat::tools::Function;
use crate::error::{Result, require};
use crate::grammar::{Grammar, literal, pattern};
use serde_json::Value;

/// A syntax may repeat parts of a schema, and a grammar this large would fail its trial anyway.
const MAX_GRAMMAR_BYTES: usize = 16 << 20;

/// Calls read: an opening, a name, `before_arguments` and arguments; then `between` and the next
/// name, or `end`. These parts are regexes without capturing groups.
pub struct Syntax {
    /// Text in the templates that use it.
    pub sign: &'static str,
    /// Its parts that may be special tokens.
    pub markers: &'static [&'static str],
    /// Each is a trigger, after which a call must follow, and the regex from there to the name.
    pub openings: &'static [(&'static str, &'static str)],
    /// Without a tag, a call can be told from text only by being the whole reply.
    pub follows_text: bool,
    pub before_arguments: &'static str,
    pub arguments: Arguments,
    /// `None` if a reply has only one call.
    pub between: Option<&'static str>,
    pub end: &'static str,
    /// A whole call, from its name and arguments.
    pub write: fn(&str, &Value) -> String,
}

/// One way to write a call's arguments.
pub struct Arguments {
    /// Defines the named rule. The names of other rules begin with it.
    pub rules: fn(&mut Rules, &str, &Function) -> Result<()>,
    pub reader: fn(&Function) -> Box<dyn ArgumentReader>,
}

pub trait ArgumentReader: Send + Sync {
    /// Adds to the arguments' JSON text. Returns whether they have ended.
    fn read(&mut self, character: char, json: &mut String) -> bool;
}

/// Lark.
#[derive(Default)]
pub struct Rules(String);

impl Rules {
    pub fn define(&mut self, name: &str, body: &str) -> Result<()> {
        self.0.extend([name, ": ", body, "\n"]);
        require!(self.0.len() <= MAX_GRAMMAR_BYTES, "the schemas in `tools` are too large");
        Ok(())
    }
}

impl Syntax {
    /// From the first call's name to the end.
    pub fn grammar(&self, functions: &[Function], may_call_many: bool) -> Result<Grammar> {
        let (mut rules, mut calls) = (Rules::default(), Vec::new());
        for (index, function) in functions.iter().enumerate() {
            // One terminal, as a name may be the start of another.
            let head = format!("{} {}", literal(&function.name), pattern(self.before_arguments));
            rules.define(&format!("HEAD{index}"), &head)?;
            (self.arguments.rules)(&mut rules, &format!("arguments{index}"), function)?;
            calls.push(format!("HEAD{index} arguments{index}"));
        }
        let between = self.between.filter(|_| may_call_many);
        let more = between.map(|between| format!("({} call)*", pattern(between)));
        rules.define("call", &calls.join("\n  | "))?;
        rules
            .define("start", &format!("call {} {}", more.unwrap_or_default(), pattern(self.end)))?;
        Ok(Grammar::Lark(rules.0))
    }
}
