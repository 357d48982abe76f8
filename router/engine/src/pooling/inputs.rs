//! From an input in any form to its tokens, as sentence-transformers makes them.

use super::PoolingOptions;
use super::templated::TemplateInputs;
use super::texts::Texts;
use crate::Engine;
use crate::generation::{
    ContextLimits, Prompt, RequestContext, TokenizeOptions, TokenizedPrompt, tokenize_prompts,
};
use crate::memory::BYTES_PER_TOKENIZED_BYTE;
use lorabay_text::Conversation;
use lorabay_types::{Result, require, run_blocking};
use std::ops::Range;
use std::sync::Arc;

pub enum PoolingInput {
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
pub struct TokenizedInput {
    pub prompt: TokenizedPrompt,
    /// The tokens that precede the text itself.
    pub prompt_length: usize,
    pub pair_start: Option<usize>,
    /// Only for a token classifier: each token's characters, unless the tokenizer added it.
    pub offsets: Vec<Option<Range<usize>>>,
}

pub(super) async fn prepare(
    engine: &Engine,
    permit: &RequestContext,
    inputs: Vec<PoolingInput>,
    options: &PoolingOptions,
    template: &TemplateInputs,
    has_offsets: bool,
) -> Result<Vec<TokenizedInput>> {
    let settings = permit.tasks.text.clone().unwrap_or_default();
    let context =
        engine.config.max_input_length.unwrap_or(engine.shard_info.max_total_tokens as usize);
    let limit = settings.max_seq_length.map_or(context, |own| context.min(own as usize));
    let as_chat = |(index, input): (usize, &PoolingInput)| match input {
        PoolingInput::Chat(chat) => Some(chat.clone()),
        PoolingInput::Text { prompt, first, second } if settings.is_message => {
            Some(template.conversation(&settings, index, prompt, first, second.as_deref()).into())
        }
        _ => None,
    };
    // One after the other, so that a long query is refused before it is copied for each document.
    let mut prepared = Vec::new();
    for chat in inputs.iter().enumerate().map_while(as_chat) {
        let add_special_tokens = options.add_special_tokens == Some(true);
        let encoding = TokenizeOptions { add_special_tokens, truncate: None };
        let limit = options.truncation.map_or(limit, |own| own.max_tokens.min(limit));
        let context = ContextLimits { max_total_tokens: limit, max_input_tokens: limit };
        let (prompts, _) =
            tokenize_prompts(engine, vec![Prompt::Chat(chat)], encoding, context, permit).await?;
        prepared
            .extend(prompts.into_iter().map(|prompt| TokenizedInput { prompt, ..<_>::default() }));
    }
    if !prepared.is_empty() {
        return Ok(prepared);
    }

    let bytes = |input: &PoolingInput| match input {
        PoolingInput::Text { prompt, first, second } => {
            prompt.len() + first.len() + second.as_ref().map_or(0, String::len)
        }
        _ => 0,
    };
    let longest = inputs.iter().map(bytes).max().unwrap_or(0);
    let memory = engine.memory.reserve(longest.saturating_mul(BYTES_PER_TOKENIZED_BYTE)).await;
    let (vocabulary, options) = (permit.text_processor.clone(), options.clone());
    run_blocking(move || {
        let (_memory, tokenizer) = (memory, &*vocabulary.tokenizer);
        let mut texts = Texts::new(tokenizer, &options, limit, &settings, has_offsets);
        let prepare = |(index, input)| {
            let prepared = match input {
                PoolingInput::Text { prompt, first, second } => {
                    texts.encode(index, &prompt, &first, second.as_deref())?
                }
                PoolingInput::Tokens(ids) => texts.shorten(index, ids)?,
                PoolingInput::Chat(_) => TokenizedInput::default(),
            };
            require!(!prepared.prompt.token_ids.is_empty(), "input {index} is empty");
            vocabulary.check_token_ids("the input", &prepared.prompt.token_ids).map(|()| prepared)
        };
        inputs.into_iter().enumerate().map(prepare).collect()
    })
    .await
}
