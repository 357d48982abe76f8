//! The shape of a reply: perhaps a thought, and then an answer, tool calls or both.

use super::calls::{CallPart, CallReader, SYNTAXES, Syntax};
use super::conversation::Style;
use super::thought::{self, Thought, ThoughtReader};
use super::tools::{Function, Tools};
use crate::error::{Result, require};
use crate::grammar::{ANY_TOKENS, Grammar, literal, outline, pattern};
use std::sync::Arc;

/// The tags of thoughts and calls. Grammars and readers take them for text, even where they are
/// special tokens.
pub fn markers() -> Vec<&'static str> {
    let of_calls = SYNTAXES.iter().flat_map(|syntax| syntax.markers);
    of_calls.chain(&thought::MARKERS).copied().collect()
}

/// By default, just an answer that is left free.
#[derive(Clone, Default)]
pub struct Format {
    pub thought: Option<Thought>,
    /// What the request keeps the answer to.
    pub answer: Option<Grammar>,
    calls: Option<Calls>,
}

#[derive(Clone)]
struct Calls {
    syntax: &'static Syntax,
    functions: Arc<[Function]>,
    are_required: bool,
    may_be_many: bool,
}

impl Format {
    pub fn plain(answer: Option<Grammar>) -> Self {
        Self { answer, ..Self::default() }
    }

    pub fn of_chat(style: Style, tools: Option<&Tools>, answer: Option<Grammar>) -> Result<Self> {
        let thought = style.thought.filter(|thought| !is_mistakable(*thought, answer.as_ref()));
        let Some(tools) = tools.filter(|tools| !tools.callable.is_empty()) else {
            return Ok(Self { thought, answer, calls: None });
        };
        let (syntax, answer) = (style.syntax(), answer.filter(|_| !tools.must_call));
        require!(
            answer
                .as_ref()
                .is_none_or(|answer| syntax.follows_text && matches!(answer, Grammar::Json(_))),
            "with `tool_choice: auto`, this model's calls could not be told from structured output"
        );
        let calls = Calls {
            syntax,
            functions: tools.callable.iter().map(Function::enforced).collect::<Result<_>>()?,
            are_required: tools.must_call,
            may_be_many: tools.may_call_many,
        };
        Ok(Self { thought: style.thought, answer, calls: Some(calls) })
    }

    /// Whether the reply may be any text.
    pub fn is_free(&self) -> bool {
        self.answer.is_none() && !self.calls.as_ref().is_some_and(|calls| calls.are_required)
    }

    pub fn has_calls(&self) -> bool {
        self.calls.is_some()
    }

    /// The last resort if the grammar cannot be enforced: functions that are not strict keep only
    /// the names and types of their arguments. `None` if there are no such functions.
    pub fn outlined(&self) -> Option<Self> {
        let calls =
            self.calls.as_ref().filter(|calls| calls.functions.iter().any(|f| !f.is_strict))?;
        let functions = calls.functions.iter().cloned().map(|function| match function.is_strict {
            true => function,
            false => Function { parameters: outline(&function.parameters), ..function },
        });
        let calls = Calls { functions: functions.collect(), ..calls.clone() };
        Some(Self { calls: Some(calls), ..self.clone() })
    }

    pub fn grammar(&self) -> Result<Grammar> {
        if let Self { thought: None, answer: Some(answer), calls: None } = self {
            return Ok(answer.clone());
        }
        let mut parts = Vec::from_iter(self.answer.clone().map(|answer| ("answer", answer)));
        if let Some(Calls { syntax, functions, may_be_many, .. }) = &self.calls {
            parts.push(("calls", syntax.grammar(functions, *may_be_many)?));
        }
        let mut lark = vec![
            r#"%llguidance {"allow_invalid_utf8": true}"#.to_owned(),
            format!("TEXT: {ANY_TOKENS}"),
            // A model that must keep to a grammar gets no blanks to stall on.
            format!("BLANKS: {}", if self.is_free() { r"/[ \n]*/" } else { r#""""# }),
        ];
        self.reply_rules(&mut lark, "reply", "");
        let Some(thought) = self.thought else {
            lark.push("start: reply".into());
            return Ok(Grammar::Composite(lark.join("\n"), parts));
        };
        let [open, close] = thought.tags().map(literal);
        let opened = if thought.is_open { "TEXT".into() } else { format!("BLANKS {open} TEXT") };
        let any_gap = if self.is_free() { "" } else { r"/\n{1,2}/?" };
        let gap = self.fixed_gap().map_or(any_gap.into(), literal);
        let otherwise = match (thought.is_open, self.is_free()) {
            (true, true) => "| TEXT",
            (true, false) => "",
            (false, _) => {
                self.reply_rules(&mut lark, "unthought", &format!("& ~({opened})"));
                "| unthought"
            }
        };
        lark.push(format!("thought[lazy]: {opened} {close}"));
        lark.push(format!("start: thought {gap} reply {otherwise}"));
        Ok(Grammar::Composite(lark.join("\n"), parts))
    }

    /// Defines an answer or calls as the rule `name`. `condition` narrows what opens a call.
    fn reply_rules(&self, lark: &mut Vec<String>, name: &str, condition: &str) {
        let mut options = Vec::from_iter(self.is_free().then(|| "TEXT".to_owned()));
        options.extend(self.answer.as_ref().map(|_| "@answer".into()));
        let openings = self.calls.iter().flat_map(|calls| calls.syntax.openings);
        for (index, (trigger, lead)) in openings.enumerate() {
            let before = if self.calls_follow_text() { "TEXT" } else { "BLANKS" };
            lark.push(format!("{name}{index}[lazy]: ({before} {}) {condition}", literal(trigger)));
            options.push(format!("{name}{index} {} @calls", pattern(lead)));
        }
        lark.push(format!("{name}: {}", options.join(" | ")));
    }

    /// Where an answer may begin with line feeds of its own, those before it must be known.
    fn fixed_gap(&self) -> Option<&'static str> {
        let is_text = matches!(self.answer, Some(Grammar::Regex(_) | Grammar::Lark(_)));
        self.thought.filter(|_| is_text).map(Thought::gap)
    }

    fn calls_follow_text(&self) -> bool {
        self.is_free() && self.calls.as_ref().is_some_and(|calls| calls.syntax.follows_text)
    }

    pub fn reader(&self) -> Reader {
        let calls = self.calls.as_ref().map(|calls| {
            CallReader::new(calls.syntax, calls.functions.clone(), self.calls_follow_text())
        });
        Reader {
            thought: self.thought.map(|thought| ThoughtReader::new(thought, self.fixed_gap())),
            calls,
            pieces: 0,
            thought_pieces: 0,
        }
    }
}

/// llguidance's lexer does not go back. If a grammar has `"<"` as a word of its own, `<t` could then
/// only become `<think>`, and never `<table>`.
fn is_mistakable(thought: Thought, answer: Option<&Grammar>) -> bool {
    let (Some(Grammar::Lark(lark)), [open, _]) = (answer, thought.tags()) else { return false };
    !thought.is_open && (1..open.len()).any(|end| lark.contains(&literal(&open[..end])))
}

/// What a piece of the output adds to a reply.
pub struct Parts {
    pub reasoning: String,
    pub text: String,
    pub calls: Vec<CallPart>,
}

/// Takes one reply apart, a token at a time.
pub struct Reader {
    thought: Option<ThoughtReader>,
    calls: Option<CallReader>,
    pieces: usize,
    /// The pieces up to the end of the thought, with its tags.
    pub thought_pieces: usize,
}

impl Reader {
    /// `releases` is for the last piece, and for a token that no tag can span.
    pub fn push(&mut self, piece: String, releases: bool) -> Parts {
        self.pieces += 1;
        let (mut reasoning, mut text) = (String::new(), piece);
        if let Some(thought) = &mut self.thought {
            let could_think = thought.is_undecided() || thought.is_thinking();
            (reasoning, text) = thought.push(&text, releases);
            if could_think && thought.has_begun {
                self.thought_pieces = self.pieces;
            }
        }
        let releases = releases && !self.is_thinking();
        let (text, calls) = match &mut self.calls {
            Some(calls) => calls.push(&text, releases),
            None => (text, Vec::new()),
        };
        Parts { reasoning, text, calls }
    }

    pub fn is_thinking(&self) -> bool {
        self.thought.as_ref().is_some_and(ThoughtReader::is_thinking)
    }

    pub fn is_calling(&self) -> bool {
        self.calls.as_ref().is_some_and(CallReader::has_begun)
    }

    pub fn has_calls(&self) -> bool {
        self.calls.as_ref().is_some_and(|calls| calls.count > 0)
    }
}
