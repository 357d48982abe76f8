//! Turns a prompt in any form into token ids: it renders the chat template, encodes the images and
//! tokenizes the text.

mod context_limits;
mod images;
mod prompt;

pub use context_limits::{ContextLimits, is_context_length_error};
pub use prompt::{Prompt, RenderedPrompt, TokenizeOptions, TokenizedPrompt};

use crate::config::EngineConfig;
use crate::driver::Driver;
use crate::info::EngineInfo;
use crate::memory::{BYTES_PER_TOKENIZED_BYTE, MemoryBudget};
use crate::request_context::RequestContext;
use images::ImageEncoder;
use lorabay_text::{ChatRenderer, TemplateFormat};
use lorabay_types::{ErrorKind, Result, Work, require};
use std::path::Path;
use std::sync::Arc;
use tracing::{Instrument, info_span};

const MAX_PREDICTED_TOKENS: usize = 32 << 10;
const PREDICTED_BYTES_PER_TOKEN: usize = 16;

/// Prepares the prompts of generation, pooling and tokenization requests.
pub struct InputProcessor {
    pub chat_renderer: ChatRenderer,
    pub memory: MemoryBudget,
    image_encoder: ImageEncoder,
}

impl InputProcessor {
    pub fn new(
        config: &EngineConfig,
        info: &EngineInfo,
        python: &Path,
        driver: Driver,
        memory: MemoryBudget,
    ) -> Self {
        let image_encoder = ImageEncoder {
            driver,
            vision: info.shard.vision.clone().unwrap_or_default(),
            max_images: config.images.max_images.into(),
            memory: memory.clone(),
        };
        let chat_renderer = ChatRenderer::new(python.into(), config.limits.max_body_size);
        Self { chat_renderer, memory, image_encoder }
    }

    /// Renders and tokenizes prompts. For a chat, it also returns the output format that the
    /// template asks the model for.
    pub async fn tokenize(
        &self,
        prompts: Vec<Prompt>,
        options: TokenizeOptions,
        limits: ContextLimits,
        context: &RequestContext,
    ) -> Result<(Vec<TokenizedPrompt>, Option<TemplateFormat>)> {
        let mut rendered_prompts = Vec::new();
        let mut template_format = None;
        for prompt in prompts {
            let (rendered, format) = self.render(prompt, context, limits, false).await?;
            rendered_prompts.push(rendered);
            template_format = format;
        }
        let num_bytes = rendered_prompts.iter().map(RenderedPrompt::tokenizer_memory).max();
        let may_wait = !rendered_prompts.iter().any(RenderedPrompt::has_images);
        let requester = context.requester();
        let work = Work::for_input(rendered_prompts.iter().map(RenderedPrompt::num_bytes).sum());
        let memory =
            self.memory.reserve_or_fail(requester, num_bytes.unwrap_or(0), may_wait).await?;
        let text_processor = context.text_processor.clone();
        work.run(requester, move || {
            let _memory = memory;
            let mut prompts = Vec::new();
            for rendered in rendered_prompts {
                let prompt = rendered.tokenize(options, limits, &text_processor)?;
                require!(!prompt.token_ids.is_empty(), "the prompt is empty");
                text_processor.check_token_ids("the prompt", &prompt.token_ids)?;
                prompts.push(prompt);
            }
            Ok((prompts, template_format))
        })
        .await
    }

    /// Applies the chat template to a chat, and encodes its images. Other prompts pass through.
    /// With `skip_image_features`, the shards only count each image's tokens.
    pub async fn render(
        &self,
        prompt: Prompt,
        context: &RequestContext,
        limits: ContextLimits,
        skip_image_features: bool,
    ) -> Result<(RenderedPrompt, Option<TemplateFormat>)> {
        let chat = match prompt {
            Prompt::Text(text) => return Ok((RenderedPrompt::Text(text), None)),
            Prompt::Tokens(ids) => return Ok((RenderedPrompt::Tokens(ids), None)),
            Prompt::Chat(chat) => chat,
        };
        // This comes before the template, which may fail on images that it does not expect.
        self.image_encoder.check(context, chat.images.len())?;
        let templates = context.text_processor.chat_templates.clone();
        let (text, format) =
            self.chat_renderer.render(context.requester(), chat.clone(), templates).await?;
        if !chat.has_images {
            return Ok((RenderedPrompt::Chat(text, None), Some(format)));
        }
        let (images, text) = self
            .image_encoder
            .encode(context, &chat, &text, limits.max_input_tokens, skip_image_features)
            .instrument(info_span!("images"))
            .await?;
        Ok((RenderedPrompt::Chat(text, Some(images)), Some(format)))
    }

    /// Tokenizes as much of a predicted output as `max_new_tokens` tokens are likely to reach.
    pub async fn tokenize_prediction(
        &self,
        mut text: String,
        max_new_tokens: usize,
        context: &RequestContext,
    ) -> Result<Arc<[u32]>> {
        if text.is_empty() {
            return Ok(Arc::default());
        }
        let max_bytes = PREDICTED_BYTES_PER_TOKEN * max_new_tokens.min(MAX_PREDICTED_TOKENS);
        text.truncate(text.floor_char_boundary(max_bytes));
        let num_bytes = text.len() * BYTES_PER_TOKENIZED_BYTE;
        let requester = context.requester();
        let Ok(memory) = self.memory.reserve_or_fail(requester, num_bytes, false).await else {
            return Ok(Arc::default()); // a prediction is only a hint
        };
        let text_processor = context.text_processor.clone();
        let work = Work::for_input(text.len());
        work.run(requester, move || {
            let _memory = memory;
            let encoding = text_processor.tokenizer.encode_fast(text, false).map_err(|error| {
                ErrorKind::InvalidRequest.error(format!("cannot tokenize `prediction`: {error}"))
            })?;
            let ids = encoding.get_ids().iter().copied();
            let known_ids = ids.filter(|id| *id < text_processor.vocab_size);
            Ok(known_ids.take(MAX_PREDICTED_TOKENS).collect())
        })
        .await
    }
}
