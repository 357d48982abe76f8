//! From an input in any form to its tokens, as sentence-transformers makes them.

use super::Options;
use super::templated::TemplateInputs;
use super::texts::Texts;
use crate::chat::Conversation;
use crate::error::{Result, require};
use crate::generation::{Context, Encoded, Encoding, Permit, Prompt, encode_all};
use crate::memory::BYTES_PER_TOKENIZED_BYTE;
use crate::{App, off_thread};
use std::ops::Range;
use std::sync::Arc;

pub enum Input {
    /// A prompt of sentence-transformers, which may be empty, the text that follows it, and the
    /// second text of a pair. Inputs that share their first text have the same allocation.
    Text {
        prompt: Arc<str>,
        first: Arc<str>,
        second: Option<String>,
    },
    Tokens(Vec<u32>),
    Chat(Arc<Conversation>),
}

#[derive(Default)]
pub struct Prepared {
    pub prompt: Encoded,
    /// The tokens that precede the text itself.
    pub prompt_length: usize,
    pub pair_start: Option<usize>,
    /// Only for a token classifier: each token's characters, unless the tokenizer added it.
    pub offsets: Vec<Option<Range<usize>>>,
}

pub(super) async fn prepare(
    app: &App,
    permit: &Permit,
    inputs: Vec<Input>,
    options: &Options,
    template: &TemplateInputs,
    has_offsets: bool,
) -> Result<Vec<Prepared>> {
    let settings = permit.tasks.text.clone().unwrap_or_default();
    let context = app.config.max_input_length.unwrap_or(app.shard.max_total_tokens as usize);
    let limit = settings.max_seq_length.map_or(context, |own| context.min(own as usize));
    let as_chat = |(index, input): (usize, &Input)| match input {
        Input::Chat(chat) => Some(chat.clone()),
        Input::Text { prompt, first, second } if settings.is_message => {
            Some(template.conversation(&settings, index, prompt, first, second.as_deref()).into())
        }
        _ => None,
    };
    // One after the other, so that a long query is refused before it is copied for each document.
    let mut prepared = Vec::new();
    for chat in inputs.iter().enumerate().map_while(as_chat) {
        let add_special_tokens = options.add_special_tokens == Some(true);
        let encoding = Encoding { add_special_tokens, truncate: None };
        let limit = options.truncation.map_or(limit, |own| own.max_tokens.min(limit));
        let context = Context { max_total: limit, max_input: limit };
        let (prompts, _) =
            encode_all(app, vec![Prompt::Chat(chat)], encoding, context, permit).await?;
        prepared.extend(prompts.into_iter().map(|prompt| Prepared { prompt, ..<_>::default() }));
    }
    if !prepared.is_empty() {
        return Ok(prepared);
    }

    let bytes = |input: &Input| match input {
        Input::Text { prompt, first, second } => {
            prompt.len() + first.len() + second.as_ref().map_or(0, String::len)
        }
        _ => 0,
    };
    let longest = inputs.iter().map(bytes).max().unwrap_or(0);
    let memory = app.memory.reserve(longest.saturating_mul(BYTES_PER_TOKENIZED_BYTE)).await;
    let (vocabulary, options) = (permit.vocabulary.clone(), options.clone());
    off_thread(move || {
        let (_memory, tokenizer) = (memory, &*vocabulary.tokenizer);
        let mut texts = Texts::new(tokenizer, &options, limit, &settings, has_offsets);
        let prepare = |(index, input)| {
            let prepared = match input {
                Input::Text { prompt, first, second } => {
                    texts.encode(index, &prompt, &first, second.as_deref())?
                }
                Input::Tokens(ids) => texts.shorten(index, ids)?,
                Input::Chat(_) => Prepared::default(),
            };
            require!(!prepared.prompt.ids.is_empty(), "input {index} is empty");
            vocabulary.check("the input", &prepared.prompt.ids).map(|()| prepared)
        };
        inputs.into_iter().enumerate().map(prepare).collect()
    })
    .await
}
