//! Validates an adapter's tokenizer.json. That file describes work that no thread can interrupt:
//! regexes that backtrack, and replacements that multiply the text. So each stage must be the base
//! model's, or consist of steps whose cost is known.

use super::json::Extent;
use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value;

/// The longest string in the file, such as a token. Every use of a token copies it.
const MAX_STRING_BYTES: usize = 4096;
const MAX_STAGE_BYTES: usize = 2048;
/// The most that a step may put in a character's place, or before a text.
const MAX_INSERTED_BYTES: usize = 4;
/// transformers writes these regexes when it saves a tokenizer, whatever the model's own file has.
/// They are those of Qwen 2, Qwen 3.5, Llama 3 and Mistral.
const KNOWN_REGEXES: [&str; 4] = [
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
];

/// A tokenizer.json without its tokens.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Outline {
    normalizer: Value,
    pre_tokenizer: Value,
    post_processor: Value,
    decoder: Value,
    model: Model,
    #[serde(skip)]
    longest_string: usize,
}

#[derive(Default, Deserialize)]
struct Model {
    /// Old files have no type.
    r#type: Option<String>,
    /// Only WordPiece has this limit, and its time grows with the cube of it.
    max_input_chars_per_word: Option<u64>,
    /// Only Unigram has this field.
    unk_id: Option<u64>,
}

impl Model {
    fn kind(&self) -> &str {
        self.r#type.as_deref().unwrap_or(match self {
            Self { max_input_chars_per_word: Some(_), .. } => "WordPiece",
            Self { unk_id: Some(_), .. } => "Unigram",
            _ => "BPE",
        })
    }
}

impl Outline {
    pub fn read(json: &[u8]) -> Result<Self> {
        let outline = serde_json::from_slice(json).context("tokenizer.json is malformed")?;
        Ok(Self { longest_string: Extent::of(json).longest_string, ..outline })
    }

    /// Validates an adapter's tokenizer.json against `self`, which is the base model's outline.
    pub fn validate(&self, json: &[u8]) -> Result<()> {
        let adapter = Self::read(json)?;
        self.validate_string_length("tokenizer.json", adapter.longest_string)?;
        ensure!(
            adapter.model.kind() == self.model.kind()
                && adapter.model.max_input_chars_per_word == self.model.max_input_chars_per_word,
            "the model in tokenizer.json is of another kind than the base model's"
        );
        for ((name, stage), (_, base)) in adapter.stages().into_iter().zip(self.stages()) {
            if stage != base {
                validate_stage(stage, base).with_context(|| {
                    format!("the {name} in tokenizer.json differs from the base model's")
                })?;
            }
        }
        Ok(())
    }

    pub fn validate_string_length(&self, file: &str, longest: usize) -> Result<()> {
        let limit = self.longest_string.max(MAX_STRING_BYTES);
        ensure!(
            longest <= limit,
            "{file} has a token of {longest} bytes, but the limit is {limit}"
        );
        Ok(())
    }

    fn stages(&self) -> [(&str, &Value); 4] {
        [
            ("normalizer", &self.normalizer),
            ("pre_tokenizer", &self.pre_tokenizer),
            ("post_processor", &self.post_processor),
            ("decoder", &self.decoder),
        ]
    }
}

fn validate_stage(stage: &Value, base: &Value) -> Result<()> {
    let size = stage.to_string().len();
    ensure!(size <= base.to_string().len() + MAX_STAGE_BYTES, "it is far larger, at {size} bytes");
    // serde would read a step from a list too, by position, and so without the keys below.
    ensure!(
        stage.is_null() || steps(stage).iter().all(|step| step["type"].is_string()),
        "a step has no type"
    );
    let inherited = fields(base);
    let fields = fields(stage);
    let is_new = |field: &&(&str, &Value)| !inherited.contains(field);
    for (key, value) in fields.iter().filter(is_new) {
        let text = value.as_str().unwrap_or_default();
        match *key {
            "Regex" => ensure!(KNOWN_REGEXES.contains(&text), "it has a regex of its own"),
            "precompiled_charsmap" => anyhow::bail!("it has a table of its own"),
            "content" | "prepend" => ensure!(
                text.len() <= MAX_INSERTED_BYTES,
                "it inserts more than {MAX_INSERTED_BYTES} bytes at a time"
            ),
            _ => {}
        }
    }
    let adapter = steps(stage);
    let base = steps(base);
    for step in &adapter {
        let count_same_type =
            |steps: &[&Value]| steps.iter().filter(|other| other["type"] == step["type"]).count();
        ensure!(
            count_same_type(&adapter) <= count_same_type(&base).max(1),
            "it repeats a kind of step"
        );
    }
    Ok(())
}

/// Returns every key and its value, at any depth.
fn fields(value: &Value) -> Vec<(&str, &Value)> {
    match value {
        Value::Array(items) => items.iter().flat_map(fields).collect(),
        Value::Object(map) => map
            .iter()
            .flat_map(|(key, value)| [(&**key, value)].into_iter().chain(fields(value)))
            .collect(),
        _ => Vec::new(),
    }
}

/// Returns the steps of a stage, with sequences flattened.
fn steps(stage: &Value) -> Vec<&Value> {
    let lists = ["normalizers", "pretokenizers", "processors", "decoders"];
    let inner = lists.iter().filter_map(|list| stage[list].as_array()).flatten().flat_map(steps);
    inner.chain((stage["type"] != "Sequence").then_some(stage)).collect()
}
