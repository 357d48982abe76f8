//! Tests on random schemas that a grammar never changes a valid tool call. Each value is generated
//! first and its schema around it, so it is valid whatever the code under test says.

use super::writer::CallWriter;
use super::{Chat, HARMONY, Response, SYNTAXES, XML};
use fastrand::Rng;
use proptest::prelude::*;
use serde_json::{Map, Value, json};

const KEYS: [&str; 10] = ["a", "ab", "path", "dry_run", "Z", "é", "名前", "a.b", "x/y", "😀"];
const FRAGMENTS: [&str; 20] = [
    "x",
    "é",
    "中",
    "😀",
    " ",
    "\n",
    "\t",
    "\x7f",
    "\"",
    "'",
    "\\",
    "/",
    "}",
    "[",
    ",",
    ")",
    "<|\"|>",
    "</tool_call>",
    "x</parameter>",
    "&",
];
const FLOATS: [f64; 9] = [0.0, 0.5, -0.25, 1e-5, -2.5e-7, 19.99, 100.0, 1.5e21, 0.099];
const INTEGERS: [i64; 7] = [0, 1, -1, 10, 999, -250, i64::MAX - 1];
const FORMATS: [(&str, &str); 8] = [
    ("date", "2024-02-29"),
    ("date-time", "2025-12-31T23:59:60.5+01:00"),
    ("duration", "P1DT30S"),
    ("email", "a.o'b+c@example.org"),
    ("hostname", "a-b.example"),
    ("ipv6", "::ffff:192.0.2.1"),
    ("uri", "https://example.org:80/a%20b?c=d&e#f"),
    ("uuid", "123e4567-e89b-12d3-A456-426614174000"),
];

struct Example {
    schema: Value,
    value: Value,
}

struct Generator {
    random: Rng,
    definitions: Map<String, Value>,
}

impl Generator {
    fn pick<T: Clone>(&mut self, options: &[T]) -> T {
        options[self.random.usize(..options.len())].clone()
    }

    fn example(&mut self, depth: usize) -> Example {
        let Example { schema, value } = match self.random.u8(..if depth == 0 { 6 } else { 10 }) {
            0 => Example { schema: json!({"type": "boolean"}), value: self.random.bool().into() },
            1 => {
                Example { schema: json!({"type": "integer", "nullable": true}), value: Value::Null }
            }
            2 | 3 => self.number(),
            4 | 5 => self.string(),
            6 | 7 => self.array(depth - 1),
            _ => self.object(depth - 1),
        };
        let schema = match self.random.u8(..12) {
            0 => json!({}),
            1 => json!({"enum": ["other", value, 7]}),
            2 => json!({"anyOf": [self.example(0).schema, schema, self.object(0).schema]}),
            3 => json!({"allOf": [{"description": "any"}, schema]}),
            4 | 5 => {
                let name = format!("d{}", self.definitions.len());
                self.definitions.insert(name.clone(), schema);
                json!({"$ref": format!("#/$defs/{name}")})
            }
            _ => schema,
        };
        Example { schema, value }
    }

    fn number(&mut self) -> Example {
        let (mut schema, value, below, above) = if self.random.bool() {
            let value = self.pick(&INTEGERS);
            (json!({"type": "integer"}), json!(value), json!(value - 1), json!(value + 1))
        } else {
            let value = self.pick(&FLOATS);
            let step = self.pick(&[0.01, 1.0, 50.0]) * if value == 0.0 { 1.0 } else { value.abs() };
            (json!({"type": "number"}), json!(value), json!(value - step), json!(value + step))
        };
        for (inclusive, exclusive, beyond) in
            [("minimum", "exclusiveMinimum", below), ("maximum", "exclusiveMaximum", above)]
        {
            match self.random.u8(..3) {
                0 => schema[inclusive] = value.clone(),
                1 => schema[exclusive] = beyond,
                _ => {}
            }
        }
        Example { schema, value }
    }

    fn string(&mut self) -> Example {
        let text: String = (0..self.random.usize(..4)).map(|_| self.pick(&FRAGMENTS)).collect();
        let length = text.chars().count();
        let (format, formatted) = self.pick(&FORMATS);
        let (mut schema, text) = match self.random.u8(..6) {
            0 => (json!({"minLength": length, "maxLength": length}), text),
            1 => (json!({"pattern": format!("^{}$", regex::escape(&text))}), text),
            2 => {
                (json!({"pattern": r"[à-ü😀-🙏]\d"}), format!("{text}{}1", self.pick(&["é", "😃"])))
            }
            3 => (json!({"format": format}), formatted.into()),
            _ => (json!({}), text),
        };
        schema["type"] = "string".into();
        Example { schema, value: text.into() }
    }

    fn array(&mut self, depth: usize) -> Example {
        let prefix: Vec<_> = (0..self.random.usize(..2)).map(|_| self.example(depth)).collect();
        let item = self.example(depth);
        let mut values: Vec<_> = prefix.iter().map(|example| example.value.clone()).collect();
        values.extend(vec![item.value; self.random.usize(..3)]);
        let prefix = Value::from_iter(prefix.into_iter().map(|example| example.schema));
        let mut schema = json!({"type": "array", "prefixItems": prefix, "items": item.schema});
        for keyword in ["minItems", "maxItems"].into_iter().filter(|_| self.random.bool()) {
            schema[keyword] = values.len().into();
        }
        Example { schema, value: values.into() }
    }

    fn object(&mut self, depth: usize) -> Example {
        let mut keys = KEYS;
        self.random.shuffle(&mut keys);
        let mut schema = json!({"type": "object", "properties": {}, "additionalProperties": false});
        let mut fields = Map::new();
        let mut required = Vec::new();
        for key in &keys[2..self.random.usize(2..7)] {
            let property = self.example(depth);
            schema["properties"][key] = property.schema;
            if self.random.u8(..4) > 0 {
                fields.insert(key.to_string(), property.value);
                required.extend(self.random.bool().then_some(*key));
            }
        }
        let other = self.example(depth);
        match self.random.u8(..4) {
            0 => schema["additionalProperties"] = other.schema,
            1 => {
                schema["patternProperties"] =
                    json!({format!("^({}|{})$", keys[0], keys[1]): other.schema})
            }
            _ => schema["minProperties"] = self.pick(&[0, fields.len()]).into(),
        }
        if schema.get("minProperties").is_none() {
            fields.extend(keys[..2].iter().map(|key| (key.to_string(), other.value.clone())));
        }
        if self.random.u8(..4) == 0 {
            schema["maxProperties"] = fields.len().into();
        }
        schema["required"] = required.into();
        Example { schema, value: fields.into() }
    }
}

/// Converts every number to a float, unless that would round it.
fn comparable(value: &Value) -> Value {
    match value {
        Value::Number(number) if number.as_i64().is_none_or(|n| n.abs() < 1 << 53) => {
            number.as_f64().into()
        }
        Value::Array(items) => items.iter().map(comparable).collect(),
        Value::Object(fields) => {
            fields.iter().map(|(key, value)| (key, comparable(value))).collect()
        }
        other => other.clone(),
    }
}

/// Returns whether a string argument begins like another value, which the XML syntax cannot tell
/// apart.
fn is_ambiguous_in_xml(arguments: &Map<String, Value>) -> bool {
    arguments.values().filter_map(Value::as_str).any(|text| text.starts_with('['))
}

proptest! {
    #![proptest_config(lorabay_types::seeded!(60))]

    #[test]
    fn a_valid_call_passes_the_bitmasks_and_is_parsed_back(seed: u64, must_call: bool, chunk_length in 1..30_usize) {
        let mut generator = Generator { random: Rng::with_seed(seed), definitions: Map::new() };
        let Example { mut schema, value } = generator.object(2);
        schema["$defs"] = generator.definitions.into();
        let fields = value.as_object().unwrap();
        let mut writer = CallWriter(generator.random);

        for syntax in (0..SYNTAXES.len()).filter(|syntax| *syntax != XML || !is_ambiguous_in_xml(fields)) {
            let mut calls = vec![("f", writer.shuffled(fields))];
            if syntax < HARMONY && writer.0.bool() {
                calls.insert(writer.0.usize(..2), ("f2", Vec::new()));
            }
            let text = writer.response(syntax, &calls);
            let chat = Chat::new(syntax, &schema, must_call);
            prop_assert!(chat.allows(&text), "{text}\nis forbidden under {schema}");

            let mut response = chat.parse(&text, chunk_length);
            response.calls.iter_mut().for_each(|(_, arguments)| *arguments = comparable(arguments));
            let calls = calls.into_iter().map(|(name, fields)| (name.into(), comparable(&Value::from_iter(fields))));
            prop_assert_eq!(response, Response { calls: calls.collect(), ..Response::default() }, "{}\nunder {}", text, schema);
        }
    }
}
