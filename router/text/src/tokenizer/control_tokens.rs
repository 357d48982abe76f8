//! The special tokens with which a template marks its turns. Where a user or a tool has written one,
//! it stays text, and so cannot end the turn or begin another.

use regex::{Captures, Regex};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use tokenizers::{Model, OffsetReferential, OffsetType, PreTokenizer, Tokenizer};

/// Splits a token's text until the special tokens have been found. Unicode keeps these two
/// noncharacters for a program's own use.
const WEDGE: &str = "\u{fdd0}\u{fdef}";

#[derive(Clone, Default, Deserialize, Serialize)]
pub struct ControlTokens {
    /// A regex, which is empty if there are none.
    pattern: String,
}

impl ControlTokens {
    /// The special tokens in `texts`. Others, such as those that an adapter was trained to find in
    /// its questions, mean the same to everyone.
    pub(super) fn shown_in<'a>(
        texts: impl Iterator<Item = &'a str>,
        tokenizer: &Tokenizer,
    ) -> Self {
        let added = tokenizer.get_added_vocabulary();
        let mut found = BTreeSet::new();
        for text in texts {
            let parts = added.extract_and_normalize(tokenizer.get_normalizer(), text);
            let parts = parts.get_splits(OffsetReferential::Normalized, OffsetType::None);
            let tokens = parts.into_iter().flat_map(|(_, _, tokens)| tokens).flatten();
            let tokens = tokens.filter_map(|token| added.get_added_tokens_decoder().get(&token.id));
            // A single character has no room for a wedge.
            let tokens = tokens.filter(|token| token.special && token.content.chars().count() > 1);
            found.extend(tokens.map(|token| &token.content));
        }
        Self {
            pattern: Vec::from_iter(found.into_iter().map(|text| regex::escape(text))).join("|"),
        }
    }

    /// Returns what readies a text for [`encode_chat`] to take it as text throughout.
    pub fn escaper(&self) -> Result<impl Fn(&str) -> String, regex::Error> {
        let wedged = |found: &Captures| {
            let (first, rest) = found[0].split_at(found[0].ceil_char_boundary(1));
            [first, WEDGE, rest].concat()
        };
        let regex = (!self.pattern.is_empty()).then(|| Regex::new(&self.pattern)).transpose()?;
        Ok(move |text: &str| match &regex {
            Some(regex) => regex.replace_all(text, wedged).into_owned(),
            None => text.to_owned(),
        })
    }
}

/// The tokenizer's own stages, and the wedges' removal after the first.
pub fn encode_chat(
    tokenizer: &Tokenizer,
    text: &str,
    add_special_tokens: bool,
) -> tokenizers::Result<tokenizers::Encoding> {
    if !text.contains(WEDGE) {
        return tokenizer.encode_fast(text, add_special_tokens);
    }
    let added = tokenizer.get_added_vocabulary();
    let mut parts = added.extract_and_normalize(tokenizer.get_normalizer(), text);
    parts.normalize(
        |part| if part.get().contains(WEDGE) { part.replace(WEDGE, "") } else { Ok(()) },
    )?;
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
