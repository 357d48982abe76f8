//! Writes the Lark terminals for strings and keys.

use super::notation::{BARE_GEMMA_KEY, GEMMA_QUOTE, Notation, is_bare_gemma_key};
use super::xml::XML_OPEN;
use super::{Writer, repeat};
use crate::grammar::escapes;
use crate::grammar::escapes::Quoting;
use crate::grammar::schema::{Count, Pattern, Strings};
use crate::grammar::{literal, pattern, unenforceable};
use lorabay_types::{Error, Result};

impl Writer<'_> {
    pub(super) fn quoted(&mut self, strings: &Strings) -> String {
        self.in_any_quotes(|writer, quoting| writer.string(strings, quoting))
    }

    pub(super) fn quoted_text(&mut self, text: &str) -> String {
        self.in_any_quotes(|_, quoting| in_quotes(&pattern(&escapes::text(text, quoting)), quoting))
    }

    /// Returns a terminal body with an alternative for each quoting of the notation, which `string`
    /// writes.
    fn in_any_quotes(&mut self, string: impl Fn(&mut Self, Quoting) -> String) -> String {
        let json = string(self, Quoting::Json);
        match self.notation {
            Notation::Json => json,
            Notation::Pythonic | Notation::Xml => {
                format!("{json} | {}", string(self, Quoting::Python))
            }
            Notation::Gemma => {
                let quote = literal(GEMMA_QUOTE);
                let text = string(self, Quoting::Raw);
                format!("{json} | {quote} ({text} & {}) {quote}", self.without(GEMMA_QUOTE))
            }
        }
    }

    /// Returns the name of a terminal for any text that does not contain `delimiter`.
    pub(super) fn without(&mut self, delimiter: &str) -> String {
        self.rules.terminal(&format!("~(/(?s:.*)/ {} /(?s:.*)/)", literal(delimiter)))
    }

    /// Returns the name of a terminal for these strings, including their quotes.
    pub(super) fn string(&mut self, strings: &Strings, quoting: Quoting) -> String {
        let mut terminal = |regex: String| self.rules.terminal(&pattern(&regex));
        let mut conditions: Vec<_> =
            strings.patterns.iter().map(|required| terminal(required.regex(quoting))).collect();
        // Allow only the spellings that patterns know, or an escaped letter would evade an
        // exclusion.
        if conditions.is_empty() && !strings.excluded.is_empty() {
            conditions.push(terminal(Pattern::any().regex(quoting)));
        }
        if conditions.is_empty() || strings.length != Count::default() {
            conditions.push(repeat(&terminal(escapes::any_character(quoting)), strings.length));
        }
        // llguidance's fast path for bitmasks in strings needs the exclusions outside the quotes.
        let mut body = in_quotes(&format!("({})", conditions.join(" & ")), quoting);
        for excluded in &strings.excluded {
            body += &format!(" & ~({})", in_quotes(&terminal(excluded.regex(quoting)), quoting));
        }
        self.rules.terminal(&body)
    }

    /// Returns the terminal body for a key. `is_call` is whether it names an argument, rather than
    /// a field inside one.
    pub(super) fn listed_key(&mut self, key: &str, is_call: bool) -> Result<String> {
        match self.notation {
            Notation::Pythonic if is_call => {
                let is_bare =
                    key.trim() == key && !key.is_empty() && !key.contains(['=', ')', ',']);
                if is_bare { Ok(literal(key)) } else { Err(unwritable("parameter", key)) }
            }
            Notation::Xml if is_call && key.contains('\n') => Err(unwritable("parameter", key)),
            Notation::Xml if is_call => Ok(literal(&format!("{XML_OPEN}{key}>"))),
            Notation::Gemma if is_bare_gemma_key(key) => {
                Ok(format!("{} | {}", literal(key), self.quoted_text(key)))
            }
            _ => Ok(self.quoted_text(key)),
        }
    }

    pub(super) fn unlisted_key(&mut self, keys: &Strings, is_call: bool) -> String {
        let notation = self.notation;
        let mut bare =
            |regex: &str| format!("({} & {})", self.string(keys, Quoting::Raw), pattern(regex));
        match notation {
            Notation::Pythonic if is_call => bare(r"[^\s=),]+"),
            Notation::Xml if is_call => {
                format!(r#"{} {} ">""#, literal(XML_OPEN), bare(r"[^>\n]+"))
            }
            Notation::Gemma => format!("{} | {}", bare(BARE_GEMMA_KEY), self.quoted(keys)),
            _ => self.quoted(keys),
        }
    }
}

fn in_quotes(content: &str, quoting: Quoting) -> String {
    match quoting {
        Quoting::Raw => content.into(),
        Quoting::Json => format!(r#""\"" {content} "\"""#),
        Quoting::Python => format!(r#""'" {content} "'""#),
    }
}

pub(super) fn unwritable(kind: &str, text: &str) -> Error {
    unenforceable(format!("the {kind} {text:?} cannot be written in this model's tool call syntax"))
}
