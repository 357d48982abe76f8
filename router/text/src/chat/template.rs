//! Runs Jinja chat templates in the environment that transformers gives them.

use super::python_json;
use crate::tokenizer::ChatTemplates;
use lorabay_types::{Error, ErrorKind, Result};
use minijinja::Environment;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, ValueKind};
use serde_json::{Map, Value};
use std::collections::{BTreeMap, HashSet};

/// Bounds a rendering: an instruction costs 1, as do 64 bytes. This is enough for thousands of
/// messages.
const FUEL: u64 = 5_000_000;
const NAME: &str = "template";

pub struct Template<'a> {
    pub source: &'a str,
    environment: Environment<'a>,
    special_tokens: &'a BTreeMap<String, String>,
    variables: HashSet<String>,
}

impl<'a> Template<'a> {
    pub fn compile(templates: &'a ChatTemplates, has_tools: bool) -> Result<Self> {
        let source = templates.source(has_tools).ok_or_else(|| {
            ErrorKind::InvalidRequest.error("the model has no chat template; use /v1/completions, an adapter that brings one, or --chat-template")
        })?;
        let mut environment = environment().map_err(failed)?;
        environment.add_template(NAME, source).map_err(failed)?;
        let variables = environment.get_template(NAME).map_err(failed)?.undeclared_variables(false);
        Ok(Self { source, environment, special_tokens: &templates.special_tokens, variables })
    }

    /// Returns whether the template uses a variable that the caller provides.
    pub fn reads(&self, variable: &str) -> bool {
        // minijinja counts a variable as declared even in `set tools = tools or []`.
        self.variables.contains(variable) || self.source.contains(&format!("set {variable} "))
    }

    /// Returns whether the template has `word` in quotes, as it has the roles that it knows.
    pub fn has_string_literal(&self, word: &str) -> bool {
        ['"', '\''].iter().any(|quote| self.source.contains(&format!("{quote}{word}{quote}")))
    }

    pub fn render(&self, mut variables: Map<String, Value>) -> Rendering {
        for (name, token) in self.special_tokens {
            variables.entry(name).or_insert(token.clone().into());
        }
        self.environment.get_template(NAME)?.render(Serde(variables))
    }
}

pub type Rendering = std::result::Result<String, minijinja::Error>;

fn environment<'a>() -> std::result::Result<Environment<'a>, minijinja::Error> {
    let template_error =
        |reason: String| minijinja::Error::new(minijinja::ErrorKind::InvalidOperation, reason);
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
    environment.set_formatter(|output, state, value| {
        minijinja::escape_formatter(output, state, &with_python_float(value))
    });
    environment.add_filter("string", |state: &minijinja::State, value: &minijinja::Value| {
        minijinja::filters::string(state, &with_python_float(value))
    });
    environment.add_filter("tojson", python_json::dumps);
    environment.add_function("raise_exception", move |reason: String| {
        Err::<(), _>(template_error(reason))
    });
    environment.add_function("strftime_now", move |format: String| {
        let text = jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now());
        text.map_err(|error| template_error(error.to_string()))
    });
    Ok(environment)
}

/// Replaces a float with its text, as minijinja would print `1e-07` as `0.0000001`.
fn with_python_float(value: &minijinja::Value) -> minijinja::Value {
    let is_float = value.is_number() && !value.is_integer();
    match is_float.then(|| f64::try_from(value.clone())) {
        Some(Ok(number)) if number.is_finite() => python_json::float(number).into(),
        _ => value.clone(),
    }
}

/// Converts a template's error into one for the client.
pub fn failed(error: minijinja::Error) -> Error {
    ErrorKind::InvalidRequest.error(format!("the chat template failed: {error}"))
}
