//! The shape of a reply: perhaps a thought, and then an answer, tool calls or both.

use super::conversation::TemplateFormat;
use super::harmony;
use super::harmony::HarmonyParser;
use super::output_parser::OutputParser;
use super::reasoning;
use super::reasoning::{ReasoningParser, ReasoningTags};
use super::reasoning_format::{ReasoningFormat, ReasoningFormatParser};
use super::tool_calls::{ReasoningCalls, SYNTAXES, ToolCallParser, ToolCallSyntax};
use super::tools::{Callable, ToolConfig, ToolFunction};
use crate::grammar::{ANY_TOKENS, Grammar, literal, pattern, spaced};
use lorabay_types::{Result, require};
use std::sync::Arc;

/// The tags of thoughts and calls. Grammars and readers take them for text, even where they are
/// special tokens.
pub fn marker_tokens() -> Vec<&'static str> {
    let of_calls = SYNTAXES.iter().flat_map(|syntax| syntax.markers);
    of_calls.chain(&reasoning::MARKERS).chain(&harmony::MARKERS).copied().collect()
}

/// By default, just an answer that is left free.
#[derive(Clone, Default)]
pub struct OutputFormat {
    pub reasoning_format: ReasoningFormat,
    /// What the request keeps the answer to.
    pub content_grammar: Option<Grammar>,
    calls: Option<Calls>,
    /// Whether the prompt shows tools, even if none may be called.
    has_tools: bool,
}

#[derive(Clone)]
struct Calls {
    syntax: &'static ToolCallSyntax,
    functions: Arc<[Callable]>,
    are_required: bool,
    may_be_many: bool,
}

impl OutputFormat {
    pub fn plain(answer: Option<Grammar>) -> Self {
        Self { content_grammar: answer, ..Self::default() }
    }

    pub fn for_chat(
        style: TemplateFormat,
        tools: Option<&ToolConfig>,
        answer: Option<Grammar>,
    ) -> Result<Self> {
        let has_tools = tools.is_some();
        let Some(tools) = tools.filter(|tools| !tools.callable.is_empty()) else {
            let layout = match style.reasoning_format {
                ReasoningFormat::Tags(thought) if is_mistakable(thought, answer.as_ref()) => {
                    ReasoningFormat::Plain
                }
                layout => layout,
            };
            return Ok(Self {
                reasoning_format: layout,
                content_grammar: answer,
                calls: None,
                has_tools,
            });
        };
        let (syntax, answer) = (style.syntax(), answer.filter(|_| !tools.is_call_required));
        require!(
            answer
                .as_ref()
                .is_none_or(|answer| syntax.follows_text && matches!(answer, Grammar::Json(_))),
            "with `tool_choice: auto`, this model's calls could not be told from structured output"
        );
        let calls = Calls {
            syntax,
            functions: tools.callable.iter().map(ToolFunction::enforced).collect::<Result<_>>()?,
            are_required: tools.is_call_required,
            may_be_many: tools.parallel_tool_calls,
        };
        Ok(Self {
            reasoning_format: style.reasoning_format,
            content_grammar: answer,
            calls: Some(calls),
            has_tools,
        })
    }

    /// Whether the reply may be any text.
    pub fn is_unconstrained(&self) -> bool {
        self.content_grammar.is_none()
            && !self.calls.as_ref().is_some_and(|calls| calls.are_required)
    }

    pub fn has_tool_calls(&self) -> bool {
        self.calls.is_some()
    }

    /// With channels, a call that is not allowed could not even come back as text.
    pub fn has_grammar(&self) -> bool {
        let bars_calls =
            self.has_tools && matches!(self.reasoning_format, ReasoningFormat::Harmony(_));
        self.content_grammar.is_some() || self.has_tool_calls() || bars_calls
    }

    /// The last resort if the grammar cannot be enforced: functions that are not strict keep only
    /// the names and types of their arguments. `None` if there are no such functions.
    pub fn with_relaxed_schemas(&self) -> Option<Self> {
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
        if let Self {
            reasoning_format: ReasoningFormat::Plain,
            content_grammar: Some(answer),
            calls: None,
            ..
        } = self
        {
            return Ok(answer.clone());
        }
        let mut parts =
            Vec::from_iter(self.content_grammar.clone().map(|answer| ("answer".into(), answer)));
        if let Some(Calls { syntax, functions, may_be_many, .. }) = &self.calls {
            parts.push(("calls".into(), syntax.grammar(functions, *may_be_many)));
        }
        let mut lark = vec![
            r#"%llguidance {"allow_invalid_utf8": true}"#.to_owned(),
            format!("TEXT: {ANY_TOKENS}"),
            // A model that must keep to a grammar gets no blanks to stall on.
            format!("BLANKS: {}", if self.is_unconstrained() { r"/[ \n]*/" } else { r#""""# }),
        ];
        lark.extend(self.later_call_rules());
        match self.reasoning_format {
            ReasoningFormat::Plain => self.reply_rules(&mut lark, "start", ""),
            ReasoningFormat::Tags(thought) => self.thought_rules(&mut lark, thought),
            ReasoningFormat::Harmony(channels) if self.is_unconstrained() => {
                lark.extend(channels.free_rules(self.has_tool_calls()));
            }
            ReasoningFormat::Harmony(channels) => {
                lark.extend(
                    channels.strict_rules(self.content_grammar.is_some(), self.has_tool_calls()),
                );
            }
        }
        Ok(Grammar::Composite(lark.join("\n"), parts))
    }

    fn thought_rules(&self, lark: &mut Vec<String>, thought: ReasoningTags) {
        self.reply_rules(lark, "reply", "");
        let [open, close] = thought.tags().map(literal);
        let opened = if thought.is_open { "TEXT".into() } else { format!("BLANKS {open} TEXT") };
        let any_gap = if self.is_unconstrained() { "" } else { r"/\n{1,2}/?" };
        let gap = self.fixed_gap(thought).map_or(any_gap.into(), literal);
        let otherwise = match (thought.is_open, self.is_unconstrained()) {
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
        let mut options = Vec::from_iter(self.is_unconstrained().then(|| "TEXT".to_owned()));
        options.extend(self.content_grammar.as_ref().map(|_| "@answer".into()));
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
    fn fixed_gap(&self, thought: ReasoningTags) -> Option<&'static str> {
        let is_text = matches!(self.content_grammar, Some(Grammar::Regex(_) | Grammar::Lark(_)));
        is_text.then(|| thought.gap())
    }

    fn calls_follow_text(&self) -> bool {
        self.is_unconstrained()
            && self.calls.as_ref().is_some_and(|calls| calls.syntax.follows_text)
    }

    pub fn parser(&self) -> OutputParser {
        let calls = self.calls.as_ref().map(|calls| {
            ToolCallParser::new(calls.syntax, calls.functions.clone(), self.calls_follow_text())
        });
        let layout = match self.reasoning_format {
            ReasoningFormat::Plain => ReasoningFormatParser::Plain,
            ReasoningFormat::Tags(thought) => ReasoningFormatParser::Thought(ReasoningParser::new(
                thought,
                self.fixed_gap(thought),
            )),
            ReasoningFormat::Harmony(channels) => ReasoningFormatParser::Channels(
                HarmonyParser::new(channels, self.has_tool_calls(), self.content_grammar.is_some()),
            ),
        };
        let reasoning_calls = match (&self.calls, self.reasoning_format) {
            (Some(Calls { syntax, functions, may_be_many, .. }), ReasoningFormat::Tags(_)) => {
                Some(ReasoningCalls::new(syntax, functions.clone(), *may_be_many))
            }
            _ => None,
        };
        OutputParser::new(layout, calls, reasoning_calls)
    }
}

/// llguidance's lexer does not go back. If a grammar has `"<"` as a word of its own, `<t` could then
/// only become `<think>`, and never `<table>`.
fn is_mistakable(thought: ReasoningTags, answer: Option<&Grammar>) -> bool {
    let (Some(Grammar::Lark(lark)), [open, _]) = (answer, thought.tags()) else { return false };
    !thought.is_open && (1..open.len()).any(|end| lark.contains(&literal(&open[..end])))
}
