//! Describes the structure of a response: optional reasoning, and then content, tool calls or both.
//! The grammar and the parser both come from this one description, so they agree.

use super::conversation::TemplateFormat;
use super::harmony;
use super::harmony::HarmonyParser;
use super::output_parser::OutputParser;
use super::reasoning;
use super::reasoning::{ReasoningParser, ReasoningTags};
use super::reasoning_format::{ReasoningFormat, ReasoningFormatParser};
use super::tool_calls::{
    Opening, ReasoningToolCallParser, SYNTAXES, ToolCallParser, ToolCallSyntax,
};
use super::tools::{Callable, ToolConfig, ToolFunction};
use crate::grammar::{ANY_TOKENS, Grammar, literal, pattern, spaced};
use lorabay_types::{Result, require};
use std::sync::Arc;

/// Returns the tags of reasoning and of tool calls. Grammars and parsers treat them as text, even
/// where they are special tokens.
pub fn marker_tokens() -> Vec<&'static str> {
    let tool_call_markers = SYNTAXES.iter().flat_map(|syntax| syntax.markers);
    tool_call_markers.chain(&reasoning::MARKERS).chain(&harmony::MARKERS).copied().collect()
}

/// The format of a response. The default is unconstrained content alone.
#[derive(Clone, Default)]
pub struct OutputFormat {
    pub reasoning_format: ReasoningFormat,
    /// The request's structured output, which constrains the content.
    pub content_grammar: Option<Grammar>,
    calls: Option<ToolCallFormat>,
    /// Whether the prompt shows tools, even if none may be called.
    has_tools: bool,
}

#[derive(Clone)]
struct ToolCallFormat {
    syntax: &'static ToolCallSyntax,
    functions: Arc<[Callable]>,
    is_call_required: bool,
    parallel_tool_calls: bool,
}

impl OutputFormat {
    pub fn plain(answer: Option<Grammar>) -> Self {
        Self { content_grammar: answer, ..Self::default() }
    }

    pub fn for_chat(
        template_format: TemplateFormat,
        tools: Option<&ToolConfig>,
        answer: Option<Grammar>,
    ) -> Result<Self> {
        let has_tools = tools.is_some();
        let Some(tools) = tools.filter(|tools| !tools.callable.is_empty()) else {
            let reasoning_format = match template_format.reasoning_format {
                ReasoningFormat::Tags(tags) if could_be_mistaken_for_tag(tags, answer.as_ref()) => {
                    ReasoningFormat::Plain
                }
                format => format,
            };
            return Ok(Self { reasoning_format, content_grammar: answer, calls: None, has_tools });
        };
        let syntax = template_format.syntax();
        let answer = answer.filter(|_| !tools.is_call_required);
        require!(
            answer
                .as_ref()
                .is_none_or(|answer| syntax.follows_text && matches!(answer, Grammar::Json(_))),
            "with `tool_choice: auto`, this model's calls could not be told from structured output"
        );
        let calls = ToolCallFormat {
            syntax,
            functions: tools
                .callable
                .iter()
                .map(ToolFunction::to_callable)
                .collect::<Result<_>>()?,
            is_call_required: tools.is_call_required,
            parallel_tool_calls: tools.parallel_tool_calls,
        };
        Ok(Self {
            reasoning_format: template_format.reasoning_format,
            content_grammar: answer,
            calls: Some(calls),
            has_tools,
        })
    }

    /// Returns whether the response may be any text.
    pub fn is_unconstrained(&self) -> bool {
        self.content_grammar.is_none()
            && !self.calls.as_ref().is_some_and(|calls| calls.is_call_required)
    }

    pub fn has_tool_calls(&self) -> bool {
        self.calls.is_some()
    }

    /// Returns whether the response needs token bitmasks. In harmony it does even if no tool may be
    /// called, since a forbidden call could not be returned as text.
    pub fn has_grammar(&self) -> bool {
        let forbids_calls =
            self.has_tools && matches!(self.reasoning_format, ReasoningFormat::Harmony(_));
        self.content_grammar.is_some() || self.has_tool_calls() || forbids_calls
    }

    /// Returns a fallback for a grammar that cannot be enforced, in which functions that are not
    /// strict keep only the names and types of their arguments. Returns `None` if all functions are
    /// strict.
    pub fn with_relaxed_schemas(&self) -> Option<Self> {
        let calls = self.calls.as_ref()?;
        if calls.functions.iter().all(|function| function.schema.is_strict) {
            return None;
        }
        let mut functions = calls.functions.to_vec();
        for function in functions.iter_mut().filter(|function| !function.schema.is_strict) {
            function.schema = function.schema.outline().into();
        }
        let calls = ToolCallFormat { functions: functions.into(), ..calls.clone() };
        Some(Self { calls: Some(calls), ..self.clone() })
    }

    /// Builds the grammar of the whole response.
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
        if let Some(ToolCallFormat { syntax, functions, parallel_tool_calls, .. }) = &self.calls {
            parts.push(("calls".into(), syntax.grammar(functions, *parallel_tool_calls)));
        }
        let mut lark = vec![
            r#"%llguidance {"allow_invalid_utf8": true}"#.to_owned(),
            format!("TEXT: {ANY_TOKENS}"),
            // A constrained model gets no whitespace to stall on.
            format!("BLANKS: {}", if self.is_unconstrained() { r"/[ \n]*/" } else { r#""""# }),
        ];
        lark.extend(self.later_call_rules());
        match self.reasoning_format {
            ReasoningFormat::Plain => self.response_rules(&mut lark, "start", ""),
            ReasoningFormat::Tags(tags) => self.reasoning_rules(&mut lark, tags),
            ReasoningFormat::Harmony(harmony) if self.is_unconstrained() => {
                lark.extend(harmony.unconstrained_rules(self.has_tool_calls()));
            }
            ReasoningFormat::Harmony(harmony) => {
                lark.extend(
                    harmony
                        .constrained_rules(self.content_grammar.is_some(), self.has_tool_calls()),
                );
            }
        }
        Ok(Grammar::Composite(lark.join("\n"), parts))
    }

    /// Defines `start` for a response whose reasoning is in tags.
    fn reasoning_rules(&self, lark: &mut Vec<String>, tags: ReasoningTags) {
        self.response_rules(lark, "response", "");
        let [open, close] = tags.tags().map(literal);
        let opened = if tags.is_open { "TEXT".into() } else { format!("BLANKS {open} TEXT") };
        let any_gap = if self.is_unconstrained() { "" } else { r"/\n{1,2}/?" };
        let gap = self.fixed_gap(tags).map_or(any_gap.into(), literal);
        let otherwise = match (tags.is_open, self.is_unconstrained()) {
            (true, true) => "| TEXT",
            (true, false) => "",
            (false, _) => {
                self.response_rules(lark, "without_reasoning", &format!("& ~({opened})"));
                "| without_reasoning"
            }
        };
        lark.push(format!("reasoning[lazy]: {opened} {close}"));
        lark.push(format!("start: reasoning {gap} response {otherwise}"));
    }

    /// Defines the rule `name` for content or tool calls. `condition` restricts the text that opens
    /// a call.
    fn response_rules(&self, lark: &mut Vec<String>, name: &str, condition: &str) {
        let mut options = Vec::from_iter(self.is_unconstrained().then(|| "TEXT".to_owned()));
        options.extend(self.content_grammar.as_ref().map(|_| "@answer".into()));
        let openings = self.calls.iter().flat_map(|calls| calls.syntax.openings);
        for (index, Opening { trigger, lead }) in openings.enumerate() {
            let before = if self.calls_follow_text() { "TEXT" } else { "BLANKS" };
            lark.push(format!("{name}{index}[lazy]: ({before} {}) {condition}", literal(trigger)));
            options.push(format!("{name}{index} {} @calls later_calls", pattern(&spaced(lead))));
        }
        lark.push(format!("{name}: {}", options.join(" | ")));
    }

    /// Defines the rule `later_calls` for what may follow the first block of tool calls. If text
    /// were forbidden there, a model that had written a newline could continue only with another
    /// call.
    fn later_call_rules(&self) -> Vec<String> {
        let calls = self
            .calls
            .as_ref()
            .filter(|calls| calls.parallel_tool_calls && !calls.syntax.ends_response);
        let Some(calls) = calls else { return vec![r#"later_calls: """#.into()] };
        let gap = if self.calls_follow_text() { "TEXT" } else { r"/[ \n]{0,2}/" };
        let mut lark = Vec::new();
        let mut blocks = Vec::new();
        for (index, Opening { trigger, lead }) in calls.syntax.openings.iter().enumerate() {
            lark.push(format!("later{index}[lazy]: {gap} {}", literal(trigger)));
            blocks.push(format!("later{index} {} @calls", pattern(&spaced(lead))));
        }
        lark.push(format!("later_calls: ({})* {gap}", blocks.join(" | ")));
        lark
    }

    /// Returns the exact text between reasoning and content, if the content may begin with newlines
    /// of its own.
    fn fixed_gap(&self, tags: ReasoningTags) -> Option<&'static str> {
        let is_text = matches!(self.content_grammar, Some(Grammar::Regex(_) | Grammar::Lark(_)));
        is_text.then(|| tags.gap())
    }

    fn calls_follow_text(&self) -> bool {
        self.is_unconstrained()
            && self.calls.as_ref().is_some_and(|calls| calls.syntax.follows_text)
    }

    /// Creates the parser for one sequence.
    pub fn parser(&self) -> OutputParser {
        let calls = self.calls.as_ref().map(|calls| {
            ToolCallParser::new(calls.syntax, calls.functions.clone(), self.calls_follow_text())
        });
        let reasoning_parser = match self.reasoning_format {
            ReasoningFormat::Plain => ReasoningFormatParser::Plain,
            ReasoningFormat::Tags(tags) => {
                ReasoningFormatParser::Tags(ReasoningParser::new(tags, self.fixed_gap(tags)))
            }
            ReasoningFormat::Harmony(harmony) => ReasoningFormatParser::Harmony(
                HarmonyParser::new(harmony, self.has_tool_calls(), self.content_grammar.is_some()),
            ),
        };
        let reasoning_calls = match (&self.calls, self.reasoning_format) {
            (
                Some(ToolCallFormat { syntax, functions, parallel_tool_calls, .. }),
                ReasoningFormat::Tags(_),
            ) => {
                Some(ReasoningToolCallParser::new(syntax, functions.clone(), *parallel_tool_calls))
            }
            _ => None,
        };
        OutputParser::new(reasoning_parser, calls, reasoning_calls)
    }
}

/// Returns whether the content's grammar could collide with the opening tag. llguidance's lexer
/// does not backtrack, so if a grammar has `"<"` as a terminal, `<t` could only become `<think>`,
/// and never `<table>`.
fn could_be_mistaken_for_tag(tags: ReasoningTags, answer: Option<&Grammar>) -> bool {
    let Some(Grammar::Lark(lark)) = answer else { return false };
    let [open, _] = tags.tags();
    !tags.is_open && (1..open.len()).any(|end| lark.contains(&literal(&open[..end])))
}
