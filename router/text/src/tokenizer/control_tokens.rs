//! Escapes the control tokens, which are the special tokens with which a template marks its turns.
//! If a user or a tool writes one, it stays text, and so cannot end the turn or begin another.

use super::Tokenizer;
use regex::{Captures, Regex};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use tokenizers::{Model, OffsetReferential, OffsetType, PreTokenizer};

/// This is inserted into a token's text until the special tokens have been matched. Unicode
/// reserves these two noncharacters for a program's internal use.
const ESCAPE_MARKER: &str = "\u{fdd0}\u{fdef}";

#[derive(Clone, Default, Deserialize, Serialize)]
pub struct ControlTokens {
    /// A regex for the control tokens, which is empty if there are none.
    pattern: String,
}

impl ControlTokens {
    /// Finds the special tokens in `texts`. Others, such as those that an adapter was trained to
    /// find in user messages, are not escaped.
    pub(super) fn find_in<'a>(texts: impl Iterator<Item = &'a str>, tokenizer: &Tokenizer) -> Self {
        let added = tokenizer.get_added_vocabulary();
        let mut control_tokens = BTreeSet::new();
        for text in texts {
            let parts = added.extract_and_normalize(tokenizer.get_normalizer(), text);
            let parts = parts.get_splits(OffsetReferential::Normalized, OffsetType::None);
            let tokens = parts.into_iter().flat_map(|(_, _, tokens)| tokens).flatten();
            let tokens = tokens.filter_map(|token| added.get_added_tokens_decoder().get(&token.id));
            // A single character has no room for the marker.
            let tokens = tokens.filter(|token| token.special && token.content.chars().count() > 1);
            control_tokens.extend(tokens.map(|token| &token.content));
        }
        Self {
            pattern: Vec::from_iter(control_tokens.into_iter().map(|text| regex::escape(text)))
                .join("|"),
        }
    }

    /// Returns a function that escapes a text, so that [`encode_chat`] finds no control token in
    /// it.
    pub fn escaper(&self) -> Result<impl Fn(&str) -> String, regex::Error> {
        let insert_marker = |captures: &Captures| {
            let (first, rest) = captures[0].split_at(captures[0].ceil_char_boundary(1));
            [first, ESCAPE_MARKER, rest].concat()
        };
        let regex = (!self.pattern.is_empty()).then(|| Regex::new(&self.pattern)).transpose()?;
        Ok(move |text: &str| match &regex {
            Some(regex) => regex.replace_all(text, insert_marker).into_owned(),
            None => text.to_owned(),
        })
    }
}

/// Tokenizes a rendered chat. It runs the tokenizer's usual stages, and removes the escape markers
/// once the special tokens have been matched.
pub fn encode_chat(
    tokenizer: &Tokenizer,
    text: &str,
    add_special_tokens: bool,
) -> tokenizers::Result<tokenizers::Encoding> {
    if !text.contains(ESCAPE_MARKER) {
        return tokenizer.encode_fast(text, add_special_tokens);
    }
    let added = tokenizer.get_added_vocabulary();
    let mut parts = added.extract_and_normalize(tokenizer.get_normalizer(), text);
    parts.normalize(|part| {
        if part.get().contains(ESCAPE_MARKER) { part.replace(ESCAPE_MARKER, "") } else { Ok(()) }
    })?;
    if let Some(pre_tokenizer) = tokenizer.get_pre_tokenizer() {
        pre_tokenizer.pre_tokenize(&mut parts)?;
    }
    parts.tokenize(|part| tokenizer.get_model().tokenize(part.get()))?;
    tokenizer.post_process(
        parts.into_encoding(None, 0, OffsetType::None)?,
        None,
        add_special_tokens,
    )
}
