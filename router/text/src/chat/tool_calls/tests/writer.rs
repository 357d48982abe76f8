//! Writes tool calls as models do, with random choices wherever a syntax leaves one. It shares no
//! code with the grammars or the parsers.

use super::{GEMMA, GRANITE, HARMONY, HERMES, LLAMA, MISTRAL_ARGS, MISTRAL_LIST, OLMO, XML};
use fastrand::Rng;
use serde_json::{Map, Value};

#[derive(Clone, Copy, PartialEq)]
enum Notation {
    Json,
    Python,
    Gemma,
}

/// A call's name, and its arguments in the order in which they are written.
pub type Call = (&'static str, Vec<(String, Value)>);

pub struct CallWriter(pub Rng);

impl CallWriter {
    /// Writes a whole response. `syntax` is an index into `SYNTAXES`.
    pub fn response(&mut self, syntax: usize, calls: &[Call]) -> String {
        let written: Vec<_> = calls.iter().map(|call| self.call(syntax, call)).collect();
        let [first, second, third] = [(); 3].map(|()| self.space());
        match syntax {
            MISTRAL_LIST => format!(
                "[TOOL_CALLS]{first}[{second}{}{third}]",
                written.join(&format!(",{second}"))
            ),
            GRANITE => format!(
                "<|tool_call|>{first}[{second}{}{third}]",
                written.join(&format!(",{second}"))
            ),
            OLMO => format!(
                "<function_calls>{first}{}{third}</function_calls>",
                written.join(self.pick(&["\n", ", "]))
            ),
            XML | HERMES | MISTRAL_ARGS | GEMMA => {
                written.join(self.pick(&["", "\n", "\n\n"])) + self.pick(&["", "\n"])
            }
            _ => written.concat(),
        }
    }

    fn call(&mut self, syntax: usize, (name, arguments): &Call) -> String {
        let [a, b, c] = [(); 3].map(|()| self.space());
        let json = self.fields(arguments, Notation::Json);
        let object = format!(r#"{{{a}"name":{b}"{name}",{a}"arguments":{b}{json}{c}}}"#);
        match syntax {
            XML => {
                let parameters = arguments.iter().map(|(key, value)| {
                    let text = value
                        .as_str()
                        .map_or_else(|| self.value(value, Notation::Python), str::to_owned);
                    format!("<parameter={key}>\n{text}\n</parameter>{b}")
                });
                format!(
                    "<tool_call>{a}<function={name}>{b}{}</function>{c}</tool_call>",
                    String::from_iter(parameters)
                )
            }
            HERMES => format!("<tool_call>{c}{object}{b}</tool_call>"),
            MISTRAL_ARGS => format!("[TOOL_CALLS]{name}[ARGS]{json}"),
            MISTRAL_LIST | GRANITE => object,
            OLMO => {
                let keywords = arguments
                    .iter()
                    .map(|(key, value)| format!("{key}={}", self.value(value, Notation::Python)));
                let keywords = Vec::from_iter(keywords).join(&format!(",{b}"));
                let comma = if arguments.is_empty() { "" } else { self.pick(&["", "", ","]) };
                format!("{name}({a}{keywords}{comma}{c})")
            }
            GEMMA => format!(
                "<|tool_call>call:{name}{}<tool_call|>",
                self.fields(arguments, Notation::Gemma)
            ),
            HARMONY => format!(
                "<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{json}"
            ),
            LLAMA => format!(r#"{{"name": "{name}", "parameters": {json}}}"#),
            _ => format!("<|python_tag|>{object}"),
        }
    }

    /// Returns the fields of an object in a random order.
    pub fn shuffled(&mut self, fields: &Map<String, Value>) -> Vec<(String, Value)> {
        let mut fields = Vec::from_iter(fields.clone());
        self.0.shuffle(&mut fields);
        fields
    }

    fn pick(&mut self, options: &[&'static str]) -> &'static str {
        options[self.0.usize(..options.len())]
    }

    fn space(&mut self) -> &'static str {
        self.pick(&["", "", " ", " ", "\n", "\n    ", "\r\n\t", "  "])
    }

    fn value(&mut self, value: &Value, notation: Notation) -> String {
        let is_python = notation != Notation::Json && self.0.bool();
        match value {
            Value::Null if is_python => "None".into(),
            Value::Bool(true) if is_python => "True".into(),
            Value::Bool(false) if is_python => "False".into(),
            Value::Number(number) if number.is_f64() => self.float(number.as_f64().unwrap()),
            Value::String(text) => self.string(text, notation),
            Value::Array(items) => {
                let items = items.iter().map(|item| self.value(item, notation)).collect();
                format!("[{}]", self.list(items))
            }
            Value::Object(fields) => {
                let fields = self.shuffled(fields);
                self.fields(&fields, notation)
            }
            other => other.to_string(),
        }
    }

    fn fields(&mut self, fields: &[(String, Value)], notation: Notation) -> String {
        let fields = fields.iter().map(|(key, value)| {
            let is_bare = notation == Notation::Gemma && self.0.u8(..4) > 0;
            let key = if is_bare { key.clone() } else { self.string(key, notation) };
            format!("{key}:{}{}", self.space(), self.value(value, notation))
        });
        let fields = fields.collect();
        format!("{{{}}}", self.list(fields))
    }

    fn list(&mut self, elements: Vec<String>) -> String {
        let comma = format!("{},{}", self.pick(&["", "", " "]), self.space());
        [self.space(), &elements.join(&comma), self.space()].concat()
    }

    fn float(&mut self, number: f64) -> String {
        let scientific = format!("{number:e}");
        let (mantissa, exponent) = scientific.split_once('e').unwrap();
        let exponent: i32 = exponent.parse().unwrap();
        let plain = if number.fract() == 0.0 { format!("{number:.1}") } else { number.to_string() };
        match self.0.u8(..4) {
            0 if number != 0.0 => format!("{mantissa}e{exponent:+03}"),
            1 if number != 0.0 => scientific.to_uppercase(),
            2 => plain + "0",
            _ => plain,
        }
    }

    fn string(&mut self, text: &str, notation: Notation) -> String {
        if notation == Notation::Gemma && !text.contains(r#"<|"|>"#) {
            return format!(r#"<|"|>{text}<|"|>"#);
        }
        let quote = if notation == Notation::Python && self.0.bool() { '\'' } else { '"' };
        let escapes_more = self.0.bool();
        let mut written = String::from(quote);
        for character in text.chars() {
            let code = u32::from(character);
            let is_escaped =
                code < 0x20 || (escapes_more && (code > 0x7e || "<>&'=".contains(character)));
            written += &match character {
                '\n' => r"\n".into(),
                '/' if escapes_more && quote == '"' => r"\/".into(),
                _ if character == quote || character == '\\' => format!(r"\{character}"),
                _ if is_escaped && quote == '\'' && code < 0x100 => format!(r"\x{code:02x}"),
                _ if is_escaped => {
                    let escape = |unit: &mut u16| {
                        if self.0.bool() {
                            format!(r"\u{unit:04x}")
                        } else {
                            format!(r"\u{unit:04X}")
                        }
                    };
                    character.encode_utf16(&mut [0; 2]).iter_mut().map(escape).collect()
                }
                _ => character.into(),
            };
        }
        format!("{written}{quote}")
    }
}
