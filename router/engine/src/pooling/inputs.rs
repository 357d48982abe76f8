//! Tokenizes pooling inputs the way sentence-transformers does.

use super::PoolingRequest;
use super::texts::TextEncoder;
use crate::inputs::{ContextLimits, Prompt, TokenizeOptions, TokenizedPrompt};
use crate::memory::BYTES_PER_TOKENIZED_BYTE;
use lorabay_text::Conversation;
use lorabay_types::proto::TextSettings;
use lorabay_types::{Result, Work, require};
use std::ops::Range;
use std::sync::Arc;

pub enum PoolingInput {
    /// One text or a pair of texts.
    Text {
        /// The sentence-transformers prompt that precedes `first`. It may be empty.
        prompt: Arc<str>,
        /// Inputs that share their first text share this allocation, so it is tokenized once.
        first: Arc<str>,
        second: Option<String>,
    },
    Tokens(Vec<u32>),
    Chat(Arc<Conversation>),
}

#[derive(Default)]
pub struct TokenizedInput {
    pub prompt: TokenizedPrompt,
    /// The number of tokens that precede the text itself.
    pub prompt_length: usize,
    /// The position at which the second text of a pair begins.
    pub pair_start: Option<usize>,
    /// For a token classifier, the characters of each token. Added special tokens have none.
    pub offsets: Vec<Option<Range<usize>>>,
}

impl PoolingInput {
    fn num_text_bytes(&self) -> usize {
        match self {
            Self::Text { prompt, first, second } => {
                prompt.len() + first.len() + second.as_ref().map_or(0, String::len)
            }
            Self::Tokens(_) | Self::Chat(_) => 0,
        }
    }
}

impl PoolingRequest {
    pub(super) async fn tokenize(
        &self,
        inputs: Vec<PoolingInput>,
        needs_offsets: bool,
    ) -> Result<Vec<TokenizedInput>> {
        let settings = self.context.tasks.text.clone().unwrap_or_default();
        let mut max_tokens = self.context.info.max_pooling_length;
        if let Some(max_seq_length) = settings.max_seq_length {
            max_tokens = max_tokens.min(max_seq_length as usize);
        }
        if let Some(truncation) = self.options.truncation {
            max_tokens = max_tokens.min(truncation.max_tokens);
        }
        let chats = self.tokenize_as_chats(&inputs, &settings, max_tokens).await?;
        if !chats.is_empty() {
            return Ok(chats);
        }
        self.tokenize_as_texts(inputs, settings, max_tokens, needs_offsets).await
    }

    /// Tokenizes the inputs through the chat template. It returns nothing if they do not use it.
    async fn tokenize_as_chats(
        &self,
        inputs: &[PoolingInput],
        settings: &TextSettings,
        max_tokens: usize,
    ) -> Result<Vec<TokenizedInput>> {
        let add_special_tokens = self.options.add_special_tokens == Some(true);
        let options = TokenizeOptions { add_special_tokens, truncate: None };
        let limits = ContextLimits { max_total_tokens: max_tokens, max_input_tokens: max_tokens };
        let mut tokenized = Vec::new();
        // Going one by one rejects a long query before it is copied for each document.
        for (index, input) in inputs.iter().enumerate() {
            let chat = match input {
                PoolingInput::Chat(chat) => chat.clone(),
                PoolingInput::Text { prompt, first, second } if settings.is_message => {
                    let second = second.as_deref();
                    Arc::new(self.template.conversation(settings, index, prompt, first, second))
                }
                _ => break,
            };
            let prompts = vec![Prompt::Chat(chat)];
            let (prompts, _) =
                self.input_processor.tokenize(prompts, options, limits, &self.context).await?;
            for prompt in prompts {
                tokenized.push(TokenizedInput { prompt, ..TokenizedInput::default() });
            }
        }
        Ok(tokenized)
    }

    async fn tokenize_as_texts(
        &self,
        inputs: Vec<PoolingInput>,
        settings: TextSettings,
        max_tokens: usize,
        needs_offsets: bool,
    ) -> Result<Vec<TokenizedInput>> {
        let longest = inputs.iter().map(PoolingInput::num_text_bytes).max().unwrap_or(0);
        let num_bytes = longest.saturating_mul(BYTES_PER_TOKENIZED_BYTE);
        let requester = self.context.requester();
        let work = Work::for_input(inputs.iter().map(PoolingInput::num_text_bytes).sum());
        let memory = self.input_processor.memory.reserve(requester, num_bytes).await;
        let text_processor = self.context.text_processor.clone();
        let options = self.options.clone();
        work.run(requester, move || {
            let _memory = memory;
            let tokenizer = &*text_processor.tokenizer;
            let mut encoder =
                TextEncoder::new(tokenizer, &options, max_tokens, &settings, needs_offsets);
            let mut tokenized = Vec::new();
            for (index, input) in inputs.into_iter().enumerate() {
                let input = match input {
                    PoolingInput::Text { prompt, first, second } => {
                        encoder.encode(index, &prompt, &first, second.as_deref())?
                    }
                    PoolingInput::Tokens(ids) => encoder.truncate_ids(index, ids)?,
                    PoolingInput::Chat(_) => TokenizedInput::default(),
                };
                require!(!input.prompt.token_ids.is_empty(), "input {index} is empty");
                text_processor.check_token_ids("the input", &input.prompt.token_ids)?;
                tokenized.push(input);
            }
            Ok(tokenized)
        })
        .await
    }
}
