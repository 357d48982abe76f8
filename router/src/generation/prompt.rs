//! From a prompt in any form to its tokens.

use super::checks;
use crate::chat::{CallReader, CallSyntax, Conversation};
use crate::error::{Kind, Result, require};
use crate::grammar::Grammar;
use crate::text::Vocabulary;
use crate::{App, off_thread};
use std::sync::Arc;

/// A cut can change this many of the tokens next to it, unless it falls in a longer word.
const NEAR_A_CUT: usize = 1024;
/// About twice that of prose, so that a prompt within the limit is seldom read twice.
const BYTES_PER_TOKEN: usize = 8;

pub enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
    Chat(Arc<Conversation>),
}

#[derive(Clone, Copy)]
pub struct Encoding {
    pub add_special_tokens: bool,
    /// Keeps only this many of the last tokens.
    pub truncate: Option<usize>,
}

/// A prompt once a chat's template has run.
pub enum Written {
    Text(String),
    Tokens(Vec<u32>),
}

pub struct Encoded {
    pub ids: Vec<u32>,
    /// The text that the ids stand for, if there was one and all of it was kept.
    pub text: Option<String>,
}

impl Prompt {
    pub(super) fn must_call(&self) -> bool {
        matches!(self, Self::Chat(chat) if chat.tools.as_ref().is_some_and(|tools| tools.must_call))
    }

    /// A chat also gives the syntax in which the model is asked to call tools.
    pub async fn write(
        self,
        app: &App,
        vocabulary: &Vocabulary,
    ) -> Result<(Written, Option<CallSyntax>)> {
        Ok(match self {
            Prompt::Text(text) => (Written::Text(text), None),
            Prompt::Tokens(ids) => (Written::Tokens(ids), None),
            Prompt::Chat(chat) => {
                let (text, syntax) = app.chats.render(chat, vocabulary.templates.clone()).await?;
                (Written::Text(text), Some(syntax))
            }
        })
    }
}

impl Written {
    /// Slow for a long text. `limit` is in tokens.
    pub fn encode(
        self,
        encoding: Encoding,
        limit: usize,
        vocabulary: &Vocabulary,
    ) -> Result<Encoded> {
        let (mut ids, text) = match self {
            Written::Tokens(ids) => (ids, None),
            Written::Text(text) => {
                let ids = tokenize_enough(&text, encoding.truncate, limit, |text| {
                    let tokens =
                        vocabulary.tokenizer.encode_fast(text, encoding.add_special_tokens);
                    let failed =
                        |error| Kind::Invalid.error(format!("cannot tokenize the prompt: {error}"));
                    Ok(tokens.map_err(failed)?.get_ids().to_vec())
                });
                (ids?, Some(text))
            }
        };
        let excess = encoding.truncate.map_or(0, |kept| ids.len().saturating_sub(kept));
        ids.drain(..excess);
        let count = ids.len();
        require!(
            count <= limit,
            "the prompt has {count} tokens, but the limit is {limit} (--max-input-length)"
        );
        Ok(Encoded { ids, text: text.filter(|_| excess == 0) })
    }
}

/// Reads ever longer ends of a long text, until one has too many tokens or all that will be kept.
fn tokenize_enough(
    text: &str,
    kept: Option<usize>,
    limit: usize,
    tokenize: impl Fn(&str) -> Result<Vec<u32>>,
) -> Result<Vec<u32>> {
    let kept = kept.filter(|kept| *kept <= limit);
    let enough = kept.unwrap_or(limit).saturating_add(NEAR_A_CUT);
    let mut bytes = enough.saturating_mul(BYTES_PER_TOKEN);
    while bytes < text.len() {
        let ids = tokenize(&text[text.floor_char_boundary(text.len() - bytes)..])?;
        if ids.len() > enough {
            require!(
                kept.is_some(),
                "the prompt has far more tokens than the limit of {limit} (--max-input-length)"
            );
            return Ok(ids);
        }
        bytes *= 2;
    }
    tokenize(text)
}

/// A conversation's tools also change the grammar, and bring a reader for their calls.
pub(super) async fn encode_all(
    app: &App,
    prompts: Vec<Prompt>,
    encoding: Encoding,
    mut grammar: Option<Grammar>,
    vocabulary: Vocabulary,
) -> Result<(Vec<Encoded>, Option<Grammar>, Option<CallReader>)> {
    let (mut written, mut offer) = (Vec::new(), None);
    for prompt in prompts {
        let chat = if let Prompt::Chat(chat) = &prompt { Some(chat.clone()) } else { None };
        let (prompt, syntax) = prompt.write(app, &vocabulary).await?;
        written.push(prompt);
        offer = chat.zip(syntax);
    }
    let limit = app.max_input_length;
    off_thread(move || {
        let mut calls = None;
        if let Some((chat, syntax)) = offer
            && let Some(tools) = &chat.tools
        {
            (grammar, calls) = tools.constrain(syntax, grammar)?;
        }
        let encode = |prompt: Written| {
            let encoded = prompt.encode(encoding, limit, &vocabulary)?;
            require!(!encoded.ids.is_empty(), "the prompt is empty");
            checks::within(&vocabulary, "the prompt", &encoded.ids).map(|()| encoded)
        };
        Ok((written.into_iter().map(encode).collect::<Result<_>>()?, grammar, calls))
    })
    .await
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::cell::Cell;

    /// With a token for each word. Also returns how many bytes were read.
    fn read(text: &str, kept: Option<usize>) -> (Result<Vec<u32>>, usize) {
        let bytes = Cell::new(0);
        let ids = tokenize_enough(text, kept, 100, |text| {
            bytes.update(|bytes| bytes + text.len());
            Ok(text.split_whitespace().map(|word| word.parse().unwrap_or(0)).collect())
        });
        (ids, bytes.get())
    }

    #[test]
    fn only_the_end_of_a_huge_prompt_is_read() {
        let text: String = (0..1_000_000).map(|number| format!("{number}\u{3000}")).collect();
        for kept in [None, Some(101)] {
            let (ids, bytes) = read(&text, kept);
            assert!(ids.unwrap_err().message.contains("--max-input-length"));
            assert!(bytes < text.len() / 100);
        }
        let (ids, bytes) = read(&text, Some(100));
        assert!(ids.unwrap().ends_with(&Vec::from_iter(999_900..1_000_000)));
        assert!(bytes < text.len() / 100);
    }

    #[test]
    fn a_long_text_with_few_tokens_is_read_whole() {
        let text = format!("1{}2", " ".repeat(1_000_000));
        assert_eq!(read(&text, None).0.unwrap(), [1, 2]);
    }
}
