//! From a prompt in any form to its tokens.

use super::images::Images;
use super::{Context, Encoded, Permit};
use crate::chat::{Conversation, Style};
use crate::error::{Kind, Result, require};
use crate::memory::BYTES_PER_TOKENIZED_BYTE;
use crate::text::{Vocabulary, encode_chat, growing_parts};
use crate::{App, off_thread};
use std::sync::Arc;
use tracing::{Instrument, info_span};

const MAX_PREDICTION: usize = 32 << 10;
const PREDICTED_BYTES_PER_TOKEN: usize = 16;

pub enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
    Chat(Arc<Conversation>),
}

#[derive(Clone, Copy, Default)]
pub struct Encoding {
    pub add_special_tokens: bool,
    /// Keeps only this many of the last tokens.
    pub truncate: Option<usize>,
}

/// A prompt once a chat's template has run.
pub enum Written {
    Text(String),
    /// In it, the special tokens that users wrote are escaped.
    Chat(String, Option<Images>),
    Tokens(Vec<u32>),
}

impl Prompt {
    /// A chat also gives the style in which the model is asked to reply.
    pub async fn write(
        self,
        app: &App,
        permit: &Permit,
        context: Context,
        is_only_counted: bool,
    ) -> Result<(Written, Option<Style>)> {
        Ok(match self {
            Prompt::Text(text) => (Written::Text(text), None),
            Prompt::Tokens(ids) => (Written::Tokens(ids), None),
            Prompt::Chat(chat) => {
                Images::check(app, permit, chat.images.len())?;
                let templates = permit.vocabulary.templates.clone();
                let (text, style) = app.chats.render(chat.clone(), templates).await?;
                if !chat.has_images {
                    return Ok((Written::Chat(text, None), Some(style)));
                }
                let (shown, room) = ((&chat.images[..], &*text), context.max_input);
                let images = Images::encode(app, permit, shown, room, is_only_counted);
                let (images, text) = images.instrument(info_span!("images")).await?;
                (Written::Chat(text, Some(images)), Some(style))
            }
        })
    }
}

impl Written {
    /// What tokenising all of it may take.
    pub fn memory(&self) -> usize {
        match self {
            Written::Text(text) | Written::Chat(text, _) => {
                text.len().saturating_mul(BYTES_PER_TOKENIZED_BYTE)
            }
            Written::Tokens(_) => 0,
        }
    }

    /// Slow for a long text.
    pub fn encode(
        self,
        encoding: Encoding,
        context: Context,
        vocabulary: &Vocabulary,
    ) -> Result<Encoded> {
        let Encoding { add_special_tokens, truncate } = encoding;
        let tokenizer = &vocabulary.tokenizer;
        let ids_of = |tokens: tokenizers::Result<tokenizers::Encoding>| {
            let failed =
                |error| Kind::Invalid.error(format!("cannot tokenize the prompt: {error}"));
            Ok(tokens.map_err(failed)?.get_ids().to_vec())
        };
        let mut images = None;
        let (mut ids, text) = match self {
            Written::Tokens(ids) => (ids, None),
            Written::Text(text) => {
                let tokenize = |text: &str| ids_of(tokenizer.encode_fast(text, add_special_tokens));
                (tokenize_enough(&text, truncate, context, tokenize)?, Some(text))
            }
            Written::Chat(text, shown) => {
                images = shown;
                let tokenize =
                    |text: &str| ids_of(encode_chat(tokenizer, text, add_special_tokens));
                (tokenize_enough(&text, truncate, context, tokenize)?, Some(text))
            }
        };
        let excess = truncate.map_or(0, |kept| ids.len().saturating_sub(kept));
        ids.drain(..excess);
        if ids.len() > context.max_input {
            return Err(context.long_prompt(ids.len()));
        }
        let (images, _features) = images.map(|images| images.place(&ids)).transpose()?.unzip();
        let (text, images) = (text.filter(|_| excess == 0), images.unwrap_or_default());
        Ok(Encoded { ids, text, images, _features })
    }
}

/// Reads ever longer ends of a long text, until one has too many tokens or all that will be kept.
fn tokenize_enough(
    text: &str,
    kept: Option<usize>,
    context: Context,
    tokenize: impl Fn(&str) -> Result<Vec<u32>>,
) -> Result<Vec<u32>> {
    let kept = kept.filter(|kept| *kept <= context.max_input);
    let (enough, lengths) = growing_parts(text, kept.unwrap_or(context.max_input));
    for bytes in lengths {
        let ids = tokenize(&text[text.floor_char_boundary(text.len() - bytes)..])?;
        match kept {
            _ if ids.len() <= enough => {}
            Some(_) => return Ok(ids),
            None => return Err(context.long_prompt(format_args!("over {enough}"))),
        }
    }
    tokenize(text)
}

/// Also returns the style of a chat.
pub async fn encode_all(
    app: &App,
    prompts: Vec<Prompt>,
    encoding: Encoding,
    context: Context,
    permit: &Permit,
) -> Result<(Vec<Encoded>, Option<Style>)> {
    let (mut written, mut style) = (Vec::new(), None);
    for prompt in prompts {
        let text;
        (text, style) = prompt.write(app, permit, context, false).await?;
        written.push(text);
    }
    let bytes = written.iter().map(Written::memory).max().unwrap_or(0);
    let has_images = written.iter().any(|own| matches!(own, Written::Chat(_, Some(_))));
    let memory = app.memory.take(bytes, !has_images).await?;
    let vocabulary = permit.vocabulary.clone();
    off_thread(move || {
        let _memory = memory;
        let encode = |prompt: Written| {
            let encoded = prompt.encode(encoding, context, &vocabulary)?;
            require!(!encoded.ids.is_empty(), "the prompt is empty");
            vocabulary.check("the prompt", &encoded.ids).map(|()| encoded)
        };
        Ok((written.into_iter().map(encode).collect::<Result<_>>()?, style))
    })
    .await
}

/// Only as much of its start as an output of `limit` tokens is likely to reach.
pub(super) async fn encode_prediction(
    app: &App,
    mut text: String,
    limit: usize,
    vocabulary: &Vocabulary,
) -> Result<Arc<[u32]>> {
    if text.is_empty() {
        return Ok(Arc::default());
    }
    text.truncate(text.floor_char_boundary(PREDICTED_BYTES_PER_TOKEN * limit.min(MAX_PREDICTION)));
    let Ok(memory) = app.memory.take(text.len() * BYTES_PER_TOKENIZED_BYTE, false).await else {
        return Ok(Arc::default()); // it is only a hint
    };
    let vocabulary = vocabulary.clone();
    off_thread(move || {
        let (_memory, tokens) = (memory, vocabulary.tokenizer.encode_fast(text, false));
        let failed = |error| Kind::Invalid.error(format!("cannot tokenize `prediction`: {error}"));
        let ids = tokens.map_err(failed)?.get_ids().to_vec();
        Ok(ids.into_iter().filter(|id| *id < vocabulary.size).take(MAX_PREDICTION).collect())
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
        let ids = tokenize_enough(text, kept, Context { max_total: 200, max_input: 100 }, |text| {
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
