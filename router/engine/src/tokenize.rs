//! Tokenization and detokenization as requests of their own, which never reach the model.

use crate::inputs::{ContextLimits, InputProcessor, Prompt, RenderedPrompt, TokenizeOptions};
use crate::memory::MemoryReservation;
use crate::request_context::{RequestContext, ServedAdapter};
use lorabay_types::{ErrorKind, Requester, Result, Work};

const UNLIMITED: ContextLimits =
    ContextLimits { max_total_tokens: usize::MAX, max_input_tokens: usize::MAX - 1 };
/// A decoder holds each token as a separate string, and several copies of the text.
const BYTES_PER_DECODED_TOKEN: usize = 128;
const COPIES_OF_DECODED_TEXT: usize = 8;

pub struct TokenizeRequest {
    pub prompt: Prompt,
    pub add_special_tokens: bool,
    pub return_token_strs: bool,
    /// Only a text prompt has offsets.
    pub return_offsets: bool,
    pub return_eos_token: bool,
}

pub struct TokenizeResponse {
    pub adapter: Option<ServedAdapter>,
    pub token_ids: Vec<u32>,
    pub token_strs: Option<Vec<String>>,
    /// The start and end of each token, in characters.
    pub offsets: Option<Vec<(usize, usize)>>,
    /// The tokenizer's `eos_token`, if it has one and the request asks for it.
    pub eos_token: Option<String>,
    pub memory: MemoryReservation,
    pub requester: Requester,
}

pub struct DetokenizeResponse {
    pub text: String,
    pub memory: MemoryReservation,
    pub requester: Requester,
}

pub(crate) async fn tokenize(
    input_processor: &InputProcessor,
    context: RequestContext,
    request: TokenizeRequest,
) -> Result<TokenizeResponse> {
    let TokenizeRequest {
        prompt,
        add_special_tokens,
        return_token_strs,
        return_offsets,
        return_eos_token,
    } = request;
    let skip_image_features = true;
    let (prompt, _) =
        input_processor.render(prompt, &context, UNLIMITED, skip_image_features).await?;
    let requester = context.requester();
    let work = Work::for_output(prompt.num_bytes());
    let memory = input_processor.memory.reserve(requester, prompt.tokenizer_memory()).await;
    work.run(requester, move || {
        let context = context; // the lease and the concurrency slot last until the work ends
        let tokenizer = &context.text_processor.tokenizer;
        let (token_ids, offsets) = match prompt {
            RenderedPrompt::Text(text) if return_offsets => {
                let encoding = tokenizer
                    .encode_char_offsets(text, add_special_tokens)
                    .map_err(|error| ErrorKind::InvalidRequest.error(error))?;
                (encoding.get_ids().to_vec(), Some(encoding.get_offsets().to_vec()))
            }
            prompt => {
                let options = TokenizeOptions { add_special_tokens, truncate: None };
                (prompt.tokenize(options, UNLIMITED, &context.text_processor)?.token_ids, None)
            }
        };
        let token_str = |id: &u32| tokenizer.id_to_token(*id).unwrap_or_default();
        let token_strs = return_token_strs.then(|| token_ids.iter().map(token_str).collect());
        let adapter = context.served_adapter.clone();
        let special_tokens = &context.text_processor.chat_templates.special_tokens;
        let eos_token = special_tokens.get("eos_token").filter(|_| return_eos_token).cloned();
        Ok(TokenizeResponse {
            adapter,
            token_ids,
            token_strs,
            offsets,
            eos_token,
            memory,
            requester,
        })
    })
    .await
}

pub(crate) async fn detokenize(
    context: RequestContext,
    token_ids: Vec<u32>,
    skip_special_tokens: bool,
    mut memory: MemoryReservation,
) -> Result<DetokenizeResponse> {
    context.text_processor.check_token_ids("`tokens`", &token_ids)?;
    let requester = context.requester();
    let work = Work::for_output(token_ids.len());
    work.run(requester, move || {
        let context = context; // the lease and the concurrency slot last until the work ends
        let tokenizer = &context.text_processor.tokenizer;
        let mut num_bytes = 0;
        for token in token_ids.iter().filter_map(|id| tokenizer.id_to_token(*id)) {
            num_bytes += BYTES_PER_DECODED_TOKEN + token.len() * COPIES_OF_DECODED_TEXT;
        }
        memory.grow(num_bytes)?;
        let text = tokenizer
            .decode(&token_ids, skip_special_tokens)
            .map_err(|error| ErrorKind::InvalidRequest.error(error))?;
        Ok(DetokenizeResponse { text, memory, requester })
    })
    .await
}
