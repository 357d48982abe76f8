//! Writes the Lark grammar of a schema's values, in each notation that models use.
//!
//! llguidance's lexer takes the longest match and never goes back. So whitespace is a part of the
//! punctuation next to it, and alternatives that begin alike are whole terminals.

mod notation;
mod numbers;
mod objects;
mod strings;
mod xml;

pub use notation::{GEMMA_QUOTE, Notation, is_bare_gemma_key, spaced};
pub use xml::{XML_CLOSE, XML_END, XML_OPEN};

use super::schema::{Array, Count, ROOT, Schema, Shape, Shapes, ValueId};
use super::{literal, pattern};
use lorabay_types::Result;
use serde_json::Value;
use std::collections::HashMap;
use std::sync::Arc;

/// Lark's repetition counts are 32-bit, and this one means no bound.
const MAX_REPEATS: usize = i32::MAX as usize;

/// Writes the grammar for structured output.
pub fn json(schema: &Schema) -> Result<String> {
    let mut rules = Rules::default();
    let mut writer = Writer::new(&mut rules, schema, Notation::Json, Purpose::Output)?;
    let root = writer.value(ROOT);
    writer.finish()?;
    rules.define("start", &root);
    Ok(rules.text)
}

/// Writes the rules `arguments0`, `arguments1` and so on, for the arguments of each function.
pub fn arguments(notation: Notation, schemas: &[Arc<Schema>]) -> Result<String> {
    let mut rules = Rules::default();
    for (index, schema) in schemas.iter().enumerate() {
        let mut writer = Writer::new(&mut rules, schema, notation, Purpose::Arguments)?;
        let objects = writer.shapes.root_objects().map(|object| writer.object(object, true));
        let options = objects.collect::<Result<Vec<_>>>()?;
        writer.finish()?;
        rules.define(&format!("arguments{index}"), &options.join(" | "));
    }
    Ok(rules.text)
}

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    /// A tool call's arguments. The model has seen the schema, and every valid spelling passes.
    Arguments,
    /// Structured output. The model may not have seen the schema, so the grammar also guides it:
    /// see `objects.rs`.
    Output,
}

#[derive(Default)]
struct Rules {
    text: String,
    count: usize,
    /// Maps each body to its name. llguidance allows only 65,000 symbols, and each use of a regex
    /// is one.
    terminals: HashMap<String, String>,
    rules: HashMap<String, String>,
}

impl Rules {
    fn define(&mut self, name: &str, body: &str) {
        self.text.extend([name, ": ", body, "\n"]);
    }

    fn new_name(&mut self, prefix: &str) -> String {
        self.count += 1;
        format!("{prefix}{}", self.count)
    }

    /// Returns the name of a terminal with this body. Other terminals may use it.
    fn terminal(&mut self, body: &str) -> String {
        if !self.terminals.contains_key(body) {
            let name = self.new_name("T");
            self.define(&name, body);
            self.terminals.insert(body.into(), name);
        }
        self.terminals[body].clone()
    }

    fn rule(&mut self, body: &str) -> String {
        if !self.rules.contains_key(body) {
            let name = self.new_name("r");
            self.define(&name, body);
            self.rules.insert(body.into(), name);
        }
        self.rules[body].clone()
    }

    /// Returns the name of a rule that consists of one terminal.
    fn lexeme(&mut self, body: &str) -> String {
        let terminal = self.terminal(body);
        self.rule(&terminal)
    }
}

/// Writes the rules for one schema.
struct Writer<'a> {
    rules: &'a mut Rules,
    shapes: &'a Shapes,
    is_strict: bool,
    notation: Notation,
    purpose: Purpose,
    /// The name of each referenced value's rule.
    names: HashMap<ValueId, String>,
    /// The name of the rule for each value that is an XML parameter.
    xml_names: HashMap<ValueId, String>,
    /// The values whose rules are still to be defined. That is deferred, since a value may contain
    /// itself.
    undefined: Vec<ValueId>,
}

impl<'a> Writer<'a> {
    fn new(
        rules: &'a mut Rules,
        schema: &'a Schema,
        notation: Notation,
        purpose: Purpose,
    ) -> Result<Self> {
        Ok(Self {
            rules,
            shapes: schema.shapes()?,
            is_strict: schema.is_strict,
            notation,
            purpose,
            names: HashMap::new(),
            xml_names: HashMap::new(),
            undefined: Vec::new(),
        })
    }

    /// Returns the name of a rule for `regex`, in which a space stands for optional whitespace.
    fn punctuation(&mut self, regex: &str) -> String {
        let regex = match self.purpose {
            Purpose::Arguments => spaced(regex),
            Purpose::Output => regex.replace(' ', notation::OUTPUT_WHITESPACE),
        };
        self.rules.lexeme(&pattern(&regex))
    }

    /// Returns the name of a value's rule. Scalars with the same grammar share one rule.
    fn value(&mut self, id: ValueId) -> String {
        if let Some(name) = self.names.get(&id) {
            return name.clone();
        }
        let shapes = self.shapes.of(id);
        let terminals: Option<Vec<_>> = shapes.iter().map(|shape| self.scalar(shape)).collect();
        let name = match terminals {
            Some(terminals) => self.rules.lexeme(&terminals.join(" | ")),
            None => {
                self.undefined.push(id);
                self.rules.new_name("value")
            }
        };
        self.names.insert(id, name.clone());
        name
    }

    /// Defines the rules of all referenced values.
    fn finish(mut self) -> Result<()> {
        while let Some(id) = self.undefined.pop() {
            let shapes = self.shapes.of(id);
            let terminals: Vec<_> = shapes.iter().filter_map(|shape| self.scalar(shape)).collect();
            let mut options = self.nonterminals(shapes)?;
            if !terminals.is_empty() {
                options.push(self.rules.lexeme(&terminals.join(" | ")));
            }
            self.rules.define(&self.names[&id], &options.join(" | "));
        }
        Ok(())
    }

    /// Returns the body of a terminal for the shape, if it can be a terminal.
    fn scalar(&mut self, shape: &Shape) -> Option<String> {
        let word = |json: &str, python: &str| match self.notation {
            Notation::Json => literal(json),
            _ => format!("{} | {}", literal(json), literal(python)),
        };
        Some(match shape {
            Shape::Constant(Value::String(text)) => self.quoted_text(text),
            Shape::Constant(Value::Bool(true)) => word("true", "True"),
            Shape::Constant(Value::Bool(false)) => word("false", "False"),
            Shape::Constant(_) => word("null", "None"),
            Shape::String(strings) => self.quoted(strings),
            Shape::Number(set) if set.divisors.is_empty() || set.constant().is_some() => {
                self.rules.terminal(&numbers::terminal(set, self.purpose == Purpose::Output))
            }
            Shape::Number(_) | Shape::Array(_) | Shape::Object(_) => return None,
        })
    }

    /// Returns the body of a rule for each shape that cannot be a terminal.
    fn nonterminals(&mut self, shapes: &[Shape]) -> Result<Vec<String>> {
        let mut options = Vec::new();
        for shape in shapes {
            match shape {
                Shape::Number(set) if !set.divisors.is_empty() && set.constant().is_none() => {
                    let mut body = self.rules.rule(&numbers::multiples(set));
                    // llguidance allows no point after such a multiple, so `10.0` would become
                    // `100`.
                    let is_whole =
                        set.divisors.iter().all(|divisor| divisor.to_f64().fract() == 0.0);
                    if is_whole && !(set.is_integer && self.purpose == Purpose::Output) {
                        body += r" /\.0+/?";
                    }
                    options.push(body);
                }
                Shape::Array(array) => options.push(self.array(array)),
                Shape::Object(object) => options.push(self.object(object, false)?),
                _ => {}
            }
        }
        Ok(options)
    }

    fn array(&mut self, array: &Array) -> String {
        let prefix: Vec<_> = array.prefix.iter().map(|id| self.value(*id)).collect();
        let has_more = array.count.max.is_none_or(|max| max > prefix.len());
        let more = has_more.then(|| self.value(array.items));
        let [open, comma, close] = [r"\[ ", " , ", r" \]"].map(|regex| self.punctuation(regex));
        format!("{open} {} {close}", self.sequence(prefix, more, array.count, &comma))
    }

    /// Returns a rule body for `count` separated elements: those of `prefix`, and then repetitions
    /// of `more`.
    fn sequence(
        &mut self,
        mut prefix: Vec<String>,
        more: Option<String>,
        count: Count,
        comma: &str,
    ) -> String {
        let mut tail = String::new();
        if let Some(more) = more {
            if prefix.is_empty() {
                prefix.push(more.clone());
            }
            tail = repeat(&format!("({comma} {more})"), count.after(prefix.len()));
        }
        for element in prefix.iter_mut().skip(1) {
            *element = format!("{comma} {element}");
        }
        for element in prefix.split_off(count.min.min(prefix.len())).iter().rev() {
            tail = self.rules.rule(&format!("({element} {tail})?"));
        }
        format!("{} {tail}", prefix.join(" "))
    }
}

/// Repeats a name or a group, in a rule or in a terminal.
fn repeat(atom: &str, Count { min, max }: Count) -> String {
    match max.filter(|max| *max < MAX_REPEATS) {
        Some(0) => literal(""),
        Some(max) => format!("{atom}{{{min},{max}}}"),
        None => format!("{atom}{{{min},}}"),
    }
}
