//! Decides whether each field and query parameter of a request is applied, ignored or refused.
//!
//! A field is applied if the request's type declares it. On lorabay's own routes, every other field
//! is refused. On other projects' routes it passes, because proxies and new SDKs add fields, unless
//! it is known to change the output or seems to select an adapter.

mod adapters;
mod declared;
mod unsupported;

pub use declared::DeclaredFields;

use lorabay_engine::config::EngineConfig;
use lorabay_types::{Error, ErrorKind, Result};
use serde_json::{Map, Value};
use std::fmt;

/// Decides which undeclared fields a route refuses. For example, `temperature` changes a
/// completion, but not an embedding.
#[derive(Clone, Copy, PartialEq)]
pub enum RouteKind {
    /// lorabay's own routes refuse every undeclared field.
    Lorabay,
    Generation,
    Pooling,
    Tokenizer,
    /// These routes load and unload adapters, or pause generation.
    Management,
    /// Probes, descriptions of the server and pages, whose responses no field changes.
    Status,
}

/// Checks the fields of one request.
pub struct FieldCheck<'a> {
    pub route: RouteKind,
    pub config: &'a EngineConfig,
    /// The body's fields that the route applies.
    pub declared: &'a [&'a DeclaredFields],
}

/// A field of a request.
struct Field<'a> {
    path: Path<'a>,
    name: &'a str,
    value: &'a Value,
    /// The object that has the field.
    siblings: &'a Map<String, Value>,
}

/// Where a value is in a request, such as `messages[0].content`.
#[derive(Clone, Copy)]
enum Path<'a> {
    Body,
    Query,
    Key(&'a Path<'a>, &'a str),
    Index(&'a Path<'a>, usize),
}

impl FieldCheck<'_> {
    pub fn check_body(&self, body: &Value) -> Result<()> {
        self.check_value(body, self.declared, Path::Body)
    }

    pub fn check_query(
        &self,
        parameters: &Map<String, Value>,
        declared: Option<&DeclaredFields>,
    ) -> Result<()> {
        self.check_object(parameters, declared.as_slice(), Path::Query)
    }

    /// Treats these fields of the body as undeclared, for a route that shares its request type with
    /// others but does not apply all of it.
    pub fn refuse(&self, body: &Value, names: &[&str]) -> Result<()> {
        let Value::Object(siblings) = body else { return Ok(()) };
        for (name, value) in names.iter().filter_map(|name| siblings.get_key_value(*name)) {
            let field = Field { path: Path::Key(&Path::Body, name), name, value, siblings };
            self.check_rule(&field, unsupported::find(self.route, &field).unwrap_or_default())?;
        }
        Ok(())
    }

    fn check_value(&self, value: &Value, declared: &[&DeclaredFields], path: Path) -> Result<()> {
        match value {
            Value::Object(fields) => self.check_object(fields, declared, path),
            Value::Array(items) => items.iter().enumerate().try_for_each(|(index, item)| {
                self.check_value(item, declared, Path::Index(&path, index))
            }),
            _ => Ok(()),
        }
    }

    fn check_object(
        &self,
        siblings: &Map<String, Value>,
        declared: &[&DeclaredFields],
        path: Path,
    ) -> Result<()> {
        let is_strict = self.route == RouteKind::Lorabay
            || declared.iter().any(|object| object.refuses_unknown_fields);
        for (name, value) in siblings {
            let field = Field { path: Path::Key(&path, name), name, value, siblings };
            match declared.iter().find_map(|object| object.get(name)) {
                // A free-form value, such as a JSON schema or template variables, may have any
                // keys.
                Some(inner) if inner.is_empty() => {}
                Some(inner) => self.check_value(value, &[inner], field.path)?,
                None if is_strict => return Err(unknown_field_error(&field, declared)),
                None => self.check_undeclared(&field)?,
            }
        }
        Ok(())
    }

    fn check_undeclared(&self, field: &Field) -> Result<()> {
        if let Some(rule) = unsupported::find(self.route, field) {
            return self.check_rule(field, rule);
        }
        if adapters::is_selector(self.route, field, self.config) {
            let advice = self.advice(field, adapters::SELECTORS);
            let message =
                format!("{} does not select or scale an adapter here{advice}", field.path);
            return Err(ErrorKind::InvalidRequest.error(message));
        }
        // An ignored object may still contain an unsupported field, so check one level down.
        let Value::Object(siblings) = field.value else { return Ok(()) };
        for (name, value) in siblings {
            let inner = Field { path: Path::Key(&field.path, name), name, value, siblings };
            if let Some(rule) = unsupported::find(self.route, &inner) {
                self.check_rule(&inner, rule)?;
            }
        }
        Ok(())
    }

    fn check_rule(&self, field: &Field, rule: &unsupported::Rule) -> Result<()> {
        if rule.is_switched_off(field) {
            return Ok(());
        }
        let exceptions = rule.exceptions();
        let advice = match rule.advice {
            Some(advice) => format!("; {advice}"),
            None => self.advice(field, rule.synonyms),
        };
        Err(ErrorKind::InvalidRequest
            .error(format!("{} is not supported{exceptions}{advice}", field.path)))
    }

    /// Names the field that does the same job on this route, if there is one.
    fn advice(&self, field: &Field, synonyms: &[&str]) -> String {
        let locate = |name: &str, body: &DeclaredFields| {
            if body.get(name).is_some() {
                return Some(name.to_owned());
            }
            body.get("parameters")?.get(name).map(|_| format!("parameters.{name}"))
        };
        let mut candidates = std::iter::once(field.name).chain(synonyms.iter().copied());
        candidates
            .find_map(|name| self.declared.iter().find_map(|body| locate(name, body)))
            .map_or_else(String::new, |path| format!("; use `{path}`"))
    }
}

fn unknown_field_error(field: &Field, declared: &[&DeclaredFields]) -> Error {
    let names = declared.iter().flat_map(|object| object.names());
    let names = Vec::from_iter(names.map(|name| format!("`{name}`")));
    ErrorKind::InvalidRequest.error(match names.is_empty() {
        true => format!("{} is unknown; this route takes none", field.path),
        false => format!("{} is unknown; the known ones are {}", field.path, names.join(", ")),
    })
}

/// Whether a value is empty: null, an empty string, or a list or an object of such values.
fn is_blank(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(_) | Value::Number(_) => false,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.iter().all(is_blank),
        Value::Object(fields) => fields.values().all(is_blank),
    }
}

impl Field<'_> {
    /// The name of the object or list that has this field. It is `None` for a request's options,
    /// which are at the top of a body, in LoRAX's `parameters`, or in the query.
    fn parent(&self) -> Option<&str> {
        let Path::Key(object, _) = self.path else { return None };
        object.last_key().filter(|key| *key != "parameters")
    }

    fn sibling(&self, name: &str) -> &Value {
        self.siblings.get(name).unwrap_or(&Value::Null)
    }
}

impl<'a> Path<'a> {
    fn last_key(&self) -> Option<&'a str> {
        match self {
            Self::Body | Self::Query => None,
            Self::Key(_, key) => Some(key),
            Self::Index(list, _) => list.last_key(),
        }
    }

    fn dotted(&self) -> String {
        match self {
            Self::Body | Self::Query => String::new(),
            Self::Key(Self::Body | Self::Query, key) => (*key).to_owned(),
            Self::Key(object, key) => format!("{}.{key}", object.dotted()),
            Self::Index(list, index) => format!("{}[{index}]", list.dotted()),
        }
    }
}

impl fmt::Display for Path<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Key(Self::Query, name) => write!(formatter, "the query parameter `{name}`"),
            _ => write!(formatter, "`{}`", self.dotted()),
        }
    }
}
