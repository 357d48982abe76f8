//! From a prompt in any form to its tokens.

use super::images::Images;
use super::{ContextLimits, RequestContext, TokenizedPrompt};
use crate::Engine;
use crate::memory::BYTES_PER_TOKENIZED_BYTE;
use lorabay_text::{Conversation, TemplateFormat, TextProcessor, encode_chat, trial_lengths};
use lorabay_types::{ErrorKind, Result, require, run_blocking};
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
pub struct TokenizeOptions {
    pub add_special_tokens: bool,
    /// Keeps only this many of the last tokens.
    pub truncate: Option<usize>,
}

/// A prompt once a chat's template has run.
pub enum RenderedPrompt {
    Text(String),
    /// In it, the special tokens that users wrote are escaped.
    Chat(String, Option<Images>),
    Tokens(Vec<u32>),
}

impl Prompt {
    /// A chat also gives the style in which the model is asked to reply.
    pub async fn render(
        self,
        engine: &Engine,
        permit: &RequestContext,
        context: ContextLimits,
        is_only_counted: bool,
    ) -> Result<(RenderedPrompt, Option<TemplateFormat>)> {
        Ok(match self {
            Prompt::Text(text) => (RenderedPrompt::Text(text), None),
            Prompt::Tokens(ids) => (RenderedPrompt::Tokens(ids), None),
            Prompt::Chat(chat) => {
                Images::check(engine, permit, chat.images.len())?;
                let templates = permit.text_processor.chat_templates.clone();
                let (text, style) = engine.chat_renderer.render(chat.clone(), templates).await?;
                if !chat.has_images {
                    return Ok((RenderedPrompt::Chat(text, None), Some(style)));
                }
                let (shown, room) = ((&chat.images[..], &*text), context.max_input_tokens);
                let images = Images::encode(engine, permit, shown, room, is_only_counted);
                let (images, text) = images.instrument(info_span!("images")).await?;
                (RenderedPrompt::Chat(text, Some(images)), Some(style))
            }
        })
    }
}

impl RenderedPrompt {
    /// What tokenising all of it may take.
    pub fn tokenizer_memory(&self) -> usize {
        match self {
            RenderedPrompt::Text(text) | RenderedPrompt::Chat(text, _) => {
                text.len().saturating_mul(BYTES_PER_TOKENIZED_BYTE)
            }
            RenderedPrompt::Tokens(_) => 0,
        }
    }

    /// Slow for a long text.
    pub fn tokenize(
        self,
        encoding: TokenizeOptions,
        context: ContextLimits,
        vocabulary: &TextProcessor,
    ) -> Result<TokenizedPrompt> {
        let TokenizeOptions { add_special_tokens, truncate } = encoding;
        let tokenizer = &vocabulary.tokenizer;
        let ids_of = |tokens: tokenizers::Result<tokenizers::Encoding>| {
            let failed = |error| {
                ErrorKind::InvalidRequest.error(format!("cannot tokenize the prompt: {error}"))
            };
            Ok(tokens.map_err(failed)?.get_ids().to_vec())
        };
        let mut images = None;
        let (mut ids, text) = match self {
            RenderedPrompt::Tokens(ids) => (ids, None),
            RenderedPrompt::Text(text) => {
                let tokenize = |text: &str| ids_of(tokenizer.encode_fast(text, add_special_tokens));
                (tokenize_enough(&text, truncate, context, tokenize)?, Some(text))
            }
            RenderedPrompt::Chat(text, shown) => {
                images = shown;
                let tokenize =
                    |text: &str| ids_of(encode_chat(tokenizer, text, add_special_tokens));
                (tokenize_enough(&text, truncate, context, tokenize)?, Some(text))
            }
        };
        let excess = truncate.map_or(0, |kept| ids.len().saturating_sub(kept));
        ids.drain(..excess);
        if ids.len() > context.max_input_tokens {
            return Err(context.long_prompt(ids.len()));
        }
        let (images, _features) = images.map(|images| images.place(&ids)).transpose()?.unzip();
        let (text, images) = (text.filter(|_| excess == 0), images.unwrap_or_default());
        Ok(TokenizedPrompt { token_ids: ids, text, images, _features })
    }
}

/// Reads ever longer ends of a long text, until one has too many tokens or all that will be kept.
fn tokenize_enough(
    text: &str,
    kept: Option<usize>,
    context: ContextLimits,
    tokenize: impl Fn(&str) -> Result<Vec<u32>>,
) -> Result<Vec<u32>> {
    let kept = kept.filter(|kept| *kept <= context.max_input_tokens);
    let (enough, lengths) = trial_lengths(text, kept.unwrap_or(context.max_input_tokens));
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
pub async fn tokenize_prompts(
    engine: &Engine,
    prompts: Vec<Prompt>,
    encoding: TokenizeOptions,
    context: ContextLimits,
    permit: &RequestContext,
) -> Result<(Vec<TokenizedPrompt>, Option<TemplateFormat>)> {
    let (mut written, mut style) = (Vec::new(), None);
    for prompt in prompts {
        let text;
        (text, style) = prompt.render(engine, permit, context, false).await?;
        written.push(text);
    }
    let bytes = written.iter().map(RenderedPrompt::tokenizer_memory).max().unwrap_or(0);
    let has_images = written.iter().any(|own| matches!(own, RenderedPrompt::Chat(_, Some(_))));
    let memory = engine.memory.reserve_or_fail(bytes, !has_images).await?;
    let vocabulary = permit.text_processor.clone();
    run_blocking(move || {
        let _memory = memory;
        let encode = |prompt: RenderedPrompt| {
            let encoded = prompt.tokenize(encoding, context, &vocabulary)?;
            require!(!encoded.token_ids.is_empty(), "the prompt is empty");
            vocabulary.check_token_ids("the prompt", &encoded.token_ids).map(|()| encoded)
        };
        Ok((written.into_iter().map(encode).collect::<Result<_>>()?, style))
    })
    .await
}

/// Only as much of its start as an output of `limit` tokens is likely to reach.
pub(super) async fn encode_prediction(
    engine: &Engine,
    mut text: String,
    limit: usize,
    vocabulary: &TextProcessor,
) -> Result<Arc<[u32]>> {
    if text.is_empty() {
        return Ok(Arc::default());
    }
    text.truncate(text.floor_char_boundary(PREDICTED_BYTES_PER_TOKEN * limit.min(MAX_PREDICTION)));
    let Ok(memory) =
        engine.memory.reserve_or_fail(text.len() * BYTES_PER_TOKENIZED_BYTE, false).await
    else {
        return Ok(Arc::default()); // it is only a hint
    };
    let vocabulary = vocabulary.clone();
    run_blocking(move || {
        let (_memory, tokens) = (memory, vocabulary.tokenizer.encode_fast(text, false));
        let failed = |error| {
            ErrorKind::InvalidRequest.error(format!("cannot tokenize `prediction`: {error}"))
        };
        let ids = tokens.map_err(failed)?.get_ids().to_vec();
        Ok(ids.into_iter().filter(|id| *id < vocabulary.vocab_size).take(MAX_PREDICTION).collect())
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
        let ids = tokenize_enough(
            text,
            kept,
            ContextLimits { max_total_tokens: 200, max_input_tokens: 100 },
            |text| {
                bytes.update(|bytes| bytes + text.len());
                Ok(text.split_whitespace().map(|word| word.parse().unwrap_or(0)).collect())
            },
        );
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
