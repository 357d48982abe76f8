//! Jinja chat templates, in the environment that transformers gives them.

use super::{CallSyntax, python_json};
use crate::error::{Error, Kind, Result};
use crate::proto;
use crate::text::without_bom;
use anyhow::{Context, ensure};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, ValueKind};
use minijinja::{Environment, ErrorKind};
use regex::Regex;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

const MAX_BYTES: usize = 256 << 10;
/// Instructions, and bytes in units of 64. Enough for thousands of messages.
const FUEL: u64 = 5_000_000;
const NAME: &str = "template";

/// A model's or an adapter's. They are compiled at each use, so a broken one fails only chat.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Templates {
    default: Option<Arc<str>>,
    tool_use: Option<Arc<str>>,
    special_tokens: BTreeMap<String, String>,
    /// Not for a copy of the base model's, which the operator chose.
    pub(super) are_an_adapters: bool,
}

impl Templates {
    /// `configured` is from tokenizer_config.json. An adapter inherits what it lacks from `base`.
    pub fn read(
        files: &proto::Vocabulary,
        configured: Option<Value>,
        special_tokens: BTreeMap<String, String>,
        base: Option<&Self>,
    ) -> anyhow::Result<Self> {
        let configured = configured.unwrap_or_default();
        let named = |name: &str| {
            let entry = configured.as_array()?.iter().find(|entry| entry["name"] == name)?;
            entry["template"].as_str()
        };
        let sources = if files.chat_template.is_empty() && files.tool_use_template.is_empty() {
            [configured.as_str().or(named("default")), named("tool_use")]
                .map(|source| source.unwrap_or_default().as_bytes())
        } else {
            [&*files.chat_template, &*files.tool_use_template]
        };
        let mut templates = base.cloned().unwrap_or_default();
        templates.special_tokens.extend(special_tokens);
        if sources.iter().any(|source| !source.is_empty()) {
            (templates.default, templates.tool_use) = (prepare(sources[0])?, prepare(sources[1])?);
        }
        templates.are_an_adapters = base.is_some_and(|base| {
            (&base.default, &base.tool_use) != (&templates.default, &templates.tool_use)
        });
        Ok(templates)
    }

    pub(super) fn choose(&self, has_tools: bool) -> Result<Template<'_>> {
        let source = self.tool_use.as_ref().filter(|_| has_tools).or(self.default.as_ref());
        let source = source.ok_or_else(|| {
            Kind::Invalid.error("the model has no chat template; use /v1/completions, or an adapter that brings one")
        })?;
        let mut environment = environment().map_err(failed)?;
        environment.add_template(NAME, source).map_err(failed)?;
        let variables = environment.get_template(NAME).map_err(failed)?.undeclared_variables(false);
        // minijinja takes a variable for declared even in `set tools = tools or []`.
        let knows_tools = variables.contains("tools") || source.contains("set tools ");
        Ok(Template { environment, source, special_tokens: &self.special_tokens, knows_tools })
    }
}

pub(super) struct Template<'a> {
    environment: Environment<'a>,
    source: &'a str,
    special_tokens: &'a BTreeMap<String, String>,
    pub knows_tools: bool,
}

impl Template<'_> {
    pub fn call_syntax(&self) -> CallSyntax {
        if self.knows_tools { CallSyntax::shown_in(self.source) } else { CallSyntax::TAGGED }
    }

    pub fn render(&self, mut variables: Map<String, Value>) -> Result<String> {
        for (name, token) in self.special_tokens {
            variables.entry(name).or_insert(token.clone().into());
        }
        let template = self.environment.get_template(NAME);
        template.and_then(|template| template.render(Serde(variables))).map_err(failed)
    }
}

fn prepare(source: &[u8]) -> anyhow::Result<Option<Arc<str>>> {
    // transformers' own tag, which only marks the assistant's text for training.
    static GENERATION: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})").expect("the regex is valid")
    });
    ensure!(source.len() <= MAX_BYTES, "the chat template exceeds the limit of {MAX_BYTES} bytes");
    let source = str::from_utf8(without_bom(source)).context("the chat template is not UTF-8")?;
    // Jinja reads every line ending as a line feed.
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    Ok((!source.is_empty()).then(|| GENERATION.replace_all(&source, "${1}with${2}").into()))
}

fn environment<'a>() -> std::result::Result<Environment<'a>, minijinja::Error> {
    let refusal = |reason: String| minijinja::Error::new(ErrorKind::InvalidOperation, reason);
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    // minijinja's own tests differ from Jinja's for none, strings and mappings.
    environment.add_test("iterable", |value: &minijinja::Value| {
        !value.is_none() && value.try_iter().is_ok()
    });
    environment.add_test("sequence", |value: &minijinja::Value| {
        matches!(
            value.kind(),
            ValueKind::Seq | ValueKind::Map | ValueKind::String | ValueKind::Undefined
        )
    });
    environment.add_filter("tojson", python_json::dumps);
    environment
        .add_function("raise_exception", move |reason: String| Err::<(), _>(refusal(reason)));
    environment.add_function("strftime_now", move |format: String| {
        let text = jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now());
        text.map_err(|error| refusal(error.to_string()))
    });
    Ok(environment)
}

fn failed(error: minijinja::Error) -> Error {
    Kind::Invalid.error(format!("the chat template failed: {error}"))
}
