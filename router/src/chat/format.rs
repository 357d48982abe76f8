//! The shape of a reply: perhaps a thought, and then an answer, tool calls or both.

use super::calls::{CallReader, ReasoningCalls, SYNTAXES, Syntax};
use super::channels::{self, ChannelReader};
use super::conversation::Style;
use super::layout::{Layout, LayoutReader};
use super::reader::Reader;
use super::thought::{self, Thought, ThoughtReader};
use super::tools::{Callable, Function, Tools};
use crate::error::{Result, require};
use crate::grammar::{ANY_TOKENS, Grammar, literal, pattern, spaced};
use std::sync::Arc;

/// The tags of thoughts and calls. Grammars and readers take them for text, even where they are
/// special tokens.
pub fn markers() -> Vec<&'static str> {
    let of_calls = SYNTAXES.iter().flat_map(|syntax| syntax.markers);
    of_calls.chain(&thought::MARKERS).chain(&channels::MARKERS).copied().collect()
}

/// By default, just an answer that is left free.
#[derive(Clone, Default)]
pub struct Format {
    pub layout: Layout,
    /// What the request keeps the answer to.
    pub answer: Option<Grammar>,
    calls: Option<Calls>,
    /// Whether the prompt shows tools, even if none may be called.
    has_tools: bool,
}

#[derive(Clone)]
struct Calls {
    syntax: &'static Syntax,
    functions: Arc<[Callable]>,
    are_required: bool,
    may_be_many: bool,
}

impl Format {
    pub fn plain(answer: Option<Grammar>) -> Self {
        Self { answer, ..Self::default() }
    }

    pub fn of_chat(style: Style, tools: Option<&Tools>, answer: Option<Grammar>) -> Result<Self> {
        let has_tools = tools.is_some();
        let Some(tools) = tools.filter(|tools| !tools.callable.is_empty()) else {
            let layout = match style.layout {
                Layout::Thought(thought) if is_mistakable(thought, answer.as_ref()) => {
                    Layout::Plain
                }
                layout => layout,
            };
            return Ok(Self { layout, answer, calls: None, has_tools });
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
        Ok(Self { layout: style.layout, answer, calls: Some(calls), has_tools })
    }

    /// Whether the reply may be any text.
    pub fn is_free(&self) -> bool {
        self.answer.is_none() && !self.calls.as_ref().is_some_and(|calls| calls.are_required)
    }

    pub fn has_calls(&self) -> bool {
        self.calls.is_some()
    }

    /// With channels, a call that is not allowed could not even come back as text.
    pub fn has_grammar(&self) -> bool {
        let bars_calls = self.has_tools && matches!(self.layout, Layout::Channels(_));
        self.answer.is_some() || self.has_calls() || bars_calls
    }

    /// The last resort if the grammar cannot be enforced: functions that are not strict keep only
    /// the names and types of their arguments. `None` if there are no such functions.
    pub fn outlined(&self) -> Option<Self> {
        let calls = self
            .calls
            .as_ref()
            .filter(|calls| calls.functions.iter().any(|each| !each.schema.is_strict))?;
        let functions =
            calls.functions.iter().cloned().map(|function| match function.schema.is_strict {
                true => function,
                false => Callable { schema: function.schema.outline().into(), ..function },
            });
        let calls = Calls { functions: functions.collect(), ..calls.clone() };
        Some(Self { calls: Some(calls), ..self.clone() })
    }

    pub fn grammar(&self) -> Result<Grammar> {
        if let Self { layout: Layout::Plain, answer: Some(answer), calls: None, .. } = self {
            return Ok(answer.clone());
        }
        let mut parts = Vec::from_iter(self.answer.clone().map(|answer| ("answer".into(), answer)));
        if let Some(Calls { syntax, functions, may_be_many, .. }) = &self.calls {
            parts.push(("calls".into(), syntax.grammar(functions, *may_be_many)));
        }
        let mut lark = vec![
            r#"%llguidance {"allow_invalid_utf8": true}"#.to_owned(),
            format!("TEXT: {ANY_TOKENS}"),
            // A model that must keep to a grammar gets no blanks to stall on.
            format!("BLANKS: {}", if self.is_free() { r"/[ \n]*/" } else { r#""""# }),
        ];
        lark.extend(self.later_call_rules());
        match self.layout {
            Layout::Plain => self.reply_rules(&mut lark, "start", ""),
            Layout::Thought(thought) => self.thought_rules(&mut lark, thought),
            Layout::Channels(channels) if self.is_free() => {
                lark.extend(channels.free_rules(self.has_calls()));
            }
            Layout::Channels(channels) => {
                lark.extend(channels.strict_rules(self.answer.is_some(), self.has_calls()));
            }
        }
        Ok(Grammar::Composite(lark.join("\n"), parts))
    }

    fn thought_rules(&self, lark: &mut Vec<String>, thought: Thought) {
        self.reply_rules(lark, "reply", "");
        let [open, close] = thought.tags().map(literal);
        let opened = if thought.is_open { "TEXT".into() } else { format!("BLANKS {open} TEXT") };
        let any_gap = if self.is_free() { "" } else { r"/\n{1,2}/?" };
        let gap = self.fixed_gap(thought).map_or(any_gap.into(), literal);
        let otherwise = match (thought.is_open, self.is_free()) {
            (true, true) => "| TEXT",
            (true, false) => "",
            (false, _) => {
                self.reply_rules(lark, "unthought", &format!("& ~({opened})"));
                "| unthought"
            }
        };
        lark.push(format!("thought[lazy]: {opened} {close}"));
        lark.push(format!("start: thought {gap} reply {otherwise}"));
    }

    /// Defines an answer or calls as the rule `name`. `condition` narrows what opens a call.
    fn reply_rules(&self, lark: &mut Vec<String>, name: &str, condition: &str) {
        let mut options = Vec::from_iter(self.is_free().then(|| "TEXT".to_owned()));
        options.extend(self.answer.as_ref().map(|_| "@answer".into()));
        let openings = self.calls.iter().flat_map(|calls| calls.syntax.openings);
        for (index, (trigger, lead)) in openings.enumerate() {
            let before = if self.calls_follow_text() { "TEXT" } else { "BLANKS" };
            lark.push(format!("{name}{index}[lazy]: ({before} {}) {condition}", literal(trigger)));
            options.push(format!("{name}{index} {} @calls later_calls", pattern(&spaced(lead))));
        }
        lark.push(format!("{name}: {}", options.join(" | ")));
    }

    /// Defines what may follow the first block of calls as `later_calls`. If the text there were
    /// masked, a model that had written a line feed could go on only with another call.
    fn later_call_rules(&self) -> Vec<String> {
        let calls =
            self.calls.as_ref().filter(|calls| calls.may_be_many && !calls.syntax.ends_reply);
        let Some(calls) = calls else { return vec![r#"later_calls: """#.into()] };
        let gap = if self.calls_follow_text() { "TEXT" } else { r"/[ \n]{0,2}/" };
        let mut lark = Vec::new();
        let mut blocks = Vec::new();
        for (index, (trigger, lead)) in calls.syntax.openings.iter().enumerate() {
            lark.push(format!("later{index}[lazy]: {gap} {}", literal(trigger)));
            blocks.push(format!("later{index} {} @calls", pattern(&spaced(lead))));
        }
        lark.push(format!("later_calls: ({})* {gap}", blocks.join(" | ")));
        lark
    }

    /// Where an answer may begin with line feeds of its own, those before it must be known.
    fn fixed_gap(&self, thought: Thought) -> Option<&'static str> {
        let is_text = matches!(self.answer, Some(Grammar::Regex(_) | Grammar::Lark(_)));
        is_text.then(|| thought.gap())
    }

    fn calls_follow_text(&self) -> bool {
        self.is_free() && self.calls.as_ref().is_some_and(|calls| calls.syntax.follows_text)
    }

    pub fn reader(&self) -> Reader {
        let calls = self.calls.as_ref().map(|calls| {
            CallReader::new(calls.syntax, calls.functions.clone(), self.calls_follow_text())
        });
        let layout = match self.layout {
            Layout::Plain => LayoutReader::Plain,
            Layout::Thought(thought) => {
                LayoutReader::Thought(ThoughtReader::new(thought, self.fixed_gap(thought)))
            }
            Layout::Channels(channels) => LayoutReader::Channels(ChannelReader::new(
                channels,
                self.has_calls(),
                self.answer.is_some(),
            )),
        };
        let reasoning_calls = match (&self.calls, self.layout) {
            (Some(Calls { syntax, functions, may_be_many, .. }), Layout::Thought(_)) => {
                Some(ReasoningCalls::new(syntax, functions.clone(), *may_be_many))
            }
            _ => None,
        };
        Reader::new(layout, calls, reasoning_calls)
    }
}

/// llguidance's lexer does not go back. If a grammar has `"<"` as a word of its own, `<t` could then
/// only become `<think>`, and never `<table>`.
fn is_mistakable(thought: Thought, answer: Option<&Grammar>) -> bool {
    let (Some(Grammar::Lark(lark)), [open, _]) = (answer, thought.tags()) else { return false };
    !thought.is_open && (1..open.len()).any(|end| lark.contains(&literal(&open[..end])))
}
