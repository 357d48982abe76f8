//! Reads the sources of the chat templates that come with a tokenizer.

use super::Tokenizer;
use super::control_tokens::ControlTokens;
use anyhow::{Context, Result, ensure};
use lorabay_types::{proto, without_bom};
use regex::Regex;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

const MAX_BYTES: usize = 256 << 10;

/// The chat templates of a model or an adapter. They are compiled at each use, so a broken one
/// fails only chat requests.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct ChatTemplates {
    sources: Sources,
    /// The base model's own templates, even if the operator has replaced them.
    #[serde(skip)]
    shipped: Sources,
    pub special_tokens: BTreeMap<String, String>,
    pub control_tokens: ControlTokens,
    /// Whether the templates are an adapter's own, and so must run in a sandbox. A copy of the base
    /// model's does not count, since the operator chose that.
    pub are_from_adapter: bool,
}

#[derive(Clone, Default, PartialEq, Deserialize, Serialize)]
struct Sources {
    default: Option<Arc<str>>,
    tool_use: Option<Arc<str>>,
}

impl ChatTemplates {
    /// Reads the templates. `configured` is the entry in tokenizer_config.json. An adapter inherits
    /// what it lacks from `base`.
    pub(super) fn read(
        files: &proto::TokenizerFiles,
        configured: Option<Value>,
        special_tokens: BTreeMap<String, String>,
        base: Option<&Self>,
        tokenizer: &Tokenizer,
    ) -> Result<Self> {
        let sources_in_files = Sources::read(files, &configured.unwrap_or_default())?;
        let Some(mut templates) = base.cloned() else {
            let shipped = sources_in_files.clone();
            let templates =
                Self { sources: sources_in_files, shipped, special_tokens, ..Self::default() };
            return Ok(templates.with_control_tokens(tokenizer));
        };
        templates.special_tokens.extend(special_tokens);
        // Trainers save a copy of the model's template beside every adapter.
        if ![&Sources::default(), &templates.shipped, &templates.sources]
            .contains(&&sources_in_files)
        {
            templates.sources = sources_in_files;
            templates.are_from_adapter = true;
        }
        Ok(templates.with_control_tokens(tokenizer))
    }

    pub(super) fn replaced_by(&self, source: &str, tokenizer: &Tokenizer) -> Result<Self> {
        let sources = Sources { default: preprocess(source.as_bytes())?, tool_use: None };
        Ok(Self { sources, ..self.clone() }.with_control_tokens(tokenizer))
    }

    fn with_control_tokens(self, tokenizer: &Tokenizer) -> Self {
        let sources = [&self.sources.default, &self.sources.tool_use].into_iter().flatten();
        let named = ["bos_token", "eos_token"].map(|name| self.special_tokens.get(name));
        let texts =
            sources.map(|source| &**source).chain(named.into_iter().flatten().map(String::as_str));
        Self { control_tokens: ControlTokens::find_in(texts, tokenizer), ..self }
    }

    /// Returns the memory that these templates do not share with the base model's.
    pub(super) fn own_bytes(&self) -> usize {
        let sources = [&self.sources.default, &self.sources.tool_use].into_iter().flatten();
        let source_bytes = sources.filter(|_| self.are_from_adapter).map(|source| source.len());
        let token_bytes = self.special_tokens.iter().map(|(name, text)| name.len() + text.len());
        source_bytes.chain(token_bytes).sum()
    }

    pub fn source(&self, has_tools: bool) -> Option<&str> {
        let Sources { default, tool_use } = &self.sources;
        tool_use.as_deref().filter(|_| has_tools).or(default.as_deref())
    }
}

impl Sources {
    fn read(files: &proto::TokenizerFiles, configured: &Value) -> Result<Self> {
        let named = |name: &str| {
            let entry = configured.as_array()?.iter().find(|entry| entry["name"] == name)?;
            entry["template"].as_str()
        };
        let has_files = !(files.chat_template.is_empty() && files.tool_use_template.is_empty());
        let [default, tool_use] = if has_files {
            [&*files.chat_template, &*files.tool_use_template]
        } else {
            [configured.as_str().or(named("default")), named("tool_use")]
                .map(|source| source.unwrap_or_default().as_bytes())
        };
        Ok(Self { default: preprocess(default)?, tool_use: preprocess(tool_use)? })
    }
}

fn preprocess(source: &[u8]) -> Result<Option<Arc<str>>> {
    // `{% generation %}` is transformers' own tag, which only marks the assistant's text for
    // training.
    static GENERATION: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})").expect("the regex is valid")
    });
    ensure!(source.len() <= MAX_BYTES, "the chat template exceeds the limit of {MAX_BYTES} bytes");
    let source = str::from_utf8(without_bom(source)).context("the chat template is not UTF-8")?;
    // Jinja reads every line ending as a newline.
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    Ok((!source.is_empty()).then(|| GENERATION.replace_all(&source, "${1}with${2}").into()))
}
