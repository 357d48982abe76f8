//! Implements transformers' `tojson` filter, which is Python's `json.dumps`. Its spaces, escapes
//! and numbers differ from serde's, and a model was trained on exactly these.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, State, Value};

const FUEL_PER_VALUE: u64 = 4;
const BYTES_PER_FUEL: u64 = 64;
const MAX_DEPTH: usize = 128;
const MAX_INDENT: usize = 16;
/// The longest indent or separator.
const MAX_SPACING_BYTES: usize = 64;

struct JsonWriter<'a> {
    /// Charges the template for the output. Lists that each hold the next one twice are small until
    /// they are written.
    consume_fuel: &'a dyn Fn(u64) -> Result<(), Error>,
    ensure_ascii: bool,
    indent: Option<String>,
    item_separator: String,
    key_separator: String,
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
    let (item_separator, key_separator) =
        match options.get::<Option<Vec<String>>>("separators")?.as_deref() {
            Some([item, key]) => (item.clone(), key.clone()),
            _ => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
        };
    let lengths =
        [indent.as_deref().unwrap_or_default(), &item_separator, &key_separator].map(str::len);
    if lengths.iter().any(|bytes| *bytes > MAX_SPACING_BYTES) {
        return Err(Error::new(
            ErrorKind::InvalidOperation,
            "the indent or a separator is too long",
        ));
    }
    let writer = JsonWriter {
        consume_fuel: &|fuel| state.consume_fuel(fuel),
        ensure_ascii: options.get::<Option<bool>>("ensure_ascii")?.or(ensure_ascii) == Some(true),
        sort_keys: options.get::<Option<bool>>("sort_keys")? == Some(true),
        indent,
        item_separator,
        key_separator,
    };
    options.assert_all_used()?;
    writer.write(value, 0)
}

/// Writes JSON as `json.dumps` does with transformers' default options.
pub fn to_string(value: &serde_json::Value) -> String {
    let value = Value::from(minijinja::value::Serde(value));
    let writer = JsonWriter {
        consume_fuel: &|_| Ok(()),
        ensure_ascii: false,
        indent: None,
        item_separator: ", ".into(),
        key_separator: ": ".into(),
        sort_keys: false,
    };
    writer.write(&value, 0).unwrap_or_default()
}

impl JsonWriter<'_> {
    fn write(&self, value: &Value, depth: usize) -> Result<String, Error> {
        let text = self.write_without_fuel(value, depth)?;
        let indent = self.indent.as_ref().map_or(0, |indent| indent.len() * depth);
        (self.consume_fuel)(FUEL_PER_VALUE + (text.len() + indent) as u64 / BYTES_PER_FUEL)?;
        Ok(text)
    }

    fn write_without_fuel(&self, value: &Value, depth: usize) -> Result<String, Error> {
        let error = |reason: String| Err(Error::new(ErrorKind::InvalidOperation, reason));
        match value.kind() {
            _ if depth > MAX_DEPTH => error("the value is nested too deeply for JSON".into()),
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
                    Ok(key + &self.key_separator + &item)
                });
                Ok(format!("{{{}}}", self.join(entries.collect::<Result<_, Error>>()?, depth)))
            }
            kind => error(format!("a value that is {kind} has no JSON form")),
        }
    }

    /// Python writes a key that is a number, a Boolean or none as a string of its JSON.
    fn key(&self, key: &Value) -> Result<String, Error> {
        key.as_str().map_or_else(|| self.write(key, MAX_DEPTH), |text| Ok(text.into()))
    }

    fn join(&self, items: Vec<String>, depth: usize) -> String {
        let Some(indent) = self.indent.as_ref().filter(|_| !items.is_empty()) else {
            return items.join(&self.item_separator);
        };
        let [outer, inner] = [depth, depth + 1].map(|depth| format!("\n{}", indent.repeat(depth)));
        format!("{inner}{}{outer}", items.join(&(self.item_separator.clone() + &inner)))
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

/// Formats a float as Python does: with an exponent from 1e16 on and below 1e-4. Rust switches at
/// the same sizes, but writes the exponent without a sign or padding.
pub fn float(number: f64) -> String {
    let text = format!("{number:?}");
    let Some((mantissa, exponent)) = text.split_once('e') else { return text };
    match exponent.parse::<i32>() {
        Ok(exponent) => format!("{mantissa}e{exponent:+03}"),
        Err(_) => text,
    }
}
