//! The `tojson` filter of transformers, which is Python's `json.dumps`. Its spaces, escapes and
//! numbers differ from serde's, and a model was trained on exactly these.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, State, Value};

const FUEL_PER_VALUE: u64 = 4;
const BYTES_PER_FUEL: u64 = 64;
const MAX_DEPTH: usize = 128;
const MAX_INDENT: usize = 16;
/// Of an indent or a separator.
const MAX_SPACING_BYTES: usize = 64;

struct Style<'a> {
    /// Takes fuel. A list that holds another twice, which does so too, is small until it is written.
    charge: &'a dyn Fn(u64) -> Result<(), Error>,
    ensure_ascii: bool,
    indent: Option<String>,
    separators: (String, String),
    sort_keys: bool,
}

pub fn dumps(
    state: &State,
    value: &Value,
    ensure_ascii: Option<bool>,
    options: Kwargs,
) -> Result<String, Error> {
    let indent = options.get::<Option<Value>>("indent")?.map(|indent| match indent.as_usize() {
        Some(width) => " ".repeat(width.min(MAX_INDENT)),
        None => indent.as_str().unwrap_or_default().into(),
    });
    let separators = match options.get::<Option<Vec<String>>>("separators")?.as_deref() {
        Some([item, key]) => (item.clone(), key.clone()),
        _ => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let lengths =
        [indent.as_deref().unwrap_or_default(), &separators.0, &separators.1].map(str::len);
    if lengths.iter().any(|bytes| *bytes > MAX_SPACING_BYTES) {
        return Err(Error::new(
            ErrorKind::InvalidOperation,
            "the indent or a separator is too long",
        ));
    }
    let style = Style {
        charge: &|fuel| state.consume_fuel(fuel),
        ensure_ascii: options.get::<Option<bool>>("ensure_ascii")?.or(ensure_ascii) == Some(true),
        sort_keys: options.get::<Option<bool>>("sort_keys")? == Some(true),
        indent,
        separators,
    };
    options.assert_all_used()?;
    style.write(value, 0)
}

/// With the default options.
pub fn to_string(value: &serde_json::Value) -> String {
    let value = Value::from(minijinja::value::Serde(value));
    let separators = (", ".into(), ": ".into());
    let style = Style {
        charge: &|_| Ok(()),
        ensure_ascii: false,
        indent: None,
        separators,
        sort_keys: false,
    };
    style.write(&value, 0).unwrap_or_default()
}

impl Style<'_> {
    fn write(&self, value: &Value, depth: usize) -> Result<String, Error> {
        let text = self.write_unpaid(value, depth)?;
        let indent = self.indent.as_ref().map_or(0, |indent| indent.len() * depth);
        (self.charge)(FUEL_PER_VALUE + (text.len() + indent) as u64 / BYTES_PER_FUEL)?;
        Ok(text)
    }

    fn write_unpaid(&self, value: &Value, depth: usize) -> Result<String, Error> {
        let refusal = |reason: String| Err(Error::new(ErrorKind::InvalidOperation, reason));
        match value.kind() {
            _ if depth > MAX_DEPTH => refusal("the value is nested too deeply for JSON".into()),
            ValueKind::None => Ok("null".into()),
            ValueKind::Bool => Ok(value.is_true().to_string()),
            ValueKind::Number if value.is_integer() => Ok(value.to_string()),
            ValueKind::Number => Ok(float(value.clone().try_into()?)),
            ValueKind::String => Ok(self.string(&value.to_string())),
            ValueKind::Seq | ValueKind::Iterable => {
                let items = value.try_iter()?.map(|item| self.write(&item, depth + 1));
                Ok(format!("[{}]", self.join(items.collect::<Result<_, _>>()?, depth)))
            }
            ValueKind::Map => {
                let mut keys: Vec<_> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort();
                }
                let entries = keys.iter().map(|key| {
                    let item = self.write(&value.get_item(key)?, depth + 1)?;
                    let key = self.write(&Value::from(self.key(key)?), depth + 1)?;
                    Ok(key + &self.separators.1 + &item)
                });
                Ok(format!("{{{}}}", self.join(entries.collect::<Result<_, Error>>()?, depth)))
            }
            kind => refusal(format!("a value that is {kind} has no JSON form")),
        }
    }

    /// Python writes a key that is a number, a Boolean or none as a string of its JSON.
    fn key(&self, key: &Value) -> Result<String, Error> {
        key.as_str().map_or_else(|| self.write(key, MAX_DEPTH), |text| Ok(text.into()))
    }

    fn join(&self, items: Vec<String>, depth: usize) -> String {
        let Some(indent) = self.indent.as_ref().filter(|_| !items.is_empty()) else {
            return items.join(&self.separators.0);
        };
        let [outer, inner] = [depth, depth + 1].map(|depth| format!("\n{}", indent.repeat(depth)));
        format!("{inner}{}{outer}", items.join(&(self.separators.0.clone() + &inner)))
    }

    fn string(&self, text: &str) -> String {
        let quoted = serde_json::Value::from(text).to_string();
        if !self.ensure_ascii {
            return quoted;
        }
        let escape = |unit: u16| match u8::try_from(unit) {
            Ok(byte @ ..0x7f) => char::from(byte).to_string(),
            _ => format!("\\u{unit:04x}"),
        };
        quoted.encode_utf16().map(escape).collect()
    }
}

/// Rust turns to exponents at the same sizes as Python, but writes them with no sign or padding.
/// As Python prints it, which from 1e16 on and below 1e-4 is with an exponent.
pub fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text
        .split_once('e')
        .and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?)))
    {
        Some((digits, power)) => format!("{digits}e{power:+03}"),
        None => text,
    }
}
