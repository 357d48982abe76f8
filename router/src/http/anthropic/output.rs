//! Builds the content blocks of a message, and the events that stream them.

use super::signature;
use crate::http::errors::AnthropicError;
use crate::http::over_chat::{ItemKind, OutputBuilder};
use crate::http::response::{AdapterVersionFields, random_id};
use lorabay_engine::{FinishReason, GenerationStream};
use lorabay_types::Error;
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use std::mem::take;
use utoipa::ToSchema;

/// What a request says about its response.
pub struct MessageOptions {
    pub request_id: String,
    pub model: String,
    pub is_stream: bool,
    pub omits_thinking: bool,
    pub max_tokens: Option<usize>,
    pub context_length: usize,
}

#[derive(Serialize, ToSchema)]
#[schema(as = AnthropicMessage)]
pub struct MessageResponse {
    id: String,
    r#type: &'static str,
    role: &'static str,
    model: String,
    content: Vec<OutputBlock>,
    /// `end_turn`, `tool_use`, `stop_sequence`, `max_tokens` or `model_context_window_exceeded`.
    stop_reason: Option<&'static str>,
    stop_sequence: Option<String>,
    usage: Usage,
    #[serde(flatten)]
    adapter_version: AdapterVersionFields,
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
#[schema(as = AnthropicOutputBlock)]
enum OutputBlock {
    Thinking {
        thinking: String,
        signature: String,
    },
    Text {
        text: String,
    },
    ToolUse {
        id: String,
        name: String,
        /// The arguments as the model wrote them. It is empty if the call was cut off.
        #[schema(value_type = Object)]
        input: Box<RawValue>,
    },
}

#[derive(Serialize, ToSchema)]
#[schema(as = AnthropicUsage)]
struct Usage {
    /// The prompt tokens that did not come from the prefix cache.
    input_tokens: usize,
    cache_read_input_tokens: usize,
    /// Always 0, as every prompt is cached at no cost.
    cache_creation_input_tokens: usize,
    output_tokens: usize,
    output_tokens_details: OutputTokensDetails,
}

#[derive(Serialize, ToSchema)]
#[schema(as = AnthropicOutputTokensDetails)]
struct OutputTokensDetails {
    /// The tokens of the reasoning, including its tags.
    thinking_tokens: usize,
}

/// The block that is being generated.
struct OpenBlock {
    kind: ItemKind,
    /// The text that no event has carried.
    unsent_text: String,
}

pub struct MessageBuilder {
    options: MessageOptions,
    /// A stream keeps none, as its events have carried them.
    finished_blocks: Vec<OutputBlock>,
    current_block: Option<OpenBlock>,
    /// The index of the current block.
    index: usize,
    stop_reason: Option<&'static str>,
    events: Vec<Value>,
}

impl OutputBuilder for MessageBuilder {
    type Response = MessageResponse;

    fn error_event(error: Error) -> Value {
        json!(AnthropicError::from(error))
    }

    fn start(&mut self, generation: &GenerationStream) {
        let message = self.take_message(generation);
        self.events.push(json!({"type": "message_start", "message": message}));
    }

    fn current_kind(&self) -> Option<&ItemKind> {
        self.current_block.as_ref().map(|block| &block.kind)
    }

    fn open_item(&mut self, kind: ItemKind) {
        self.close_block();
        if self.options.is_stream {
            let block = match &kind {
                // The signature comes in a delta.
                ItemKind::Reasoning => json!({"type": "thinking", "thinking": "", "signature": ""}),
                kind => json!(self.block(kind, String::new())),
            };
            self.events.push(
                json!({"type": "content_block_start", "index": self.index, "content_block": block}),
            );
        }
        self.current_block = Some(OpenBlock { kind, unsent_text: String::new() });
    }

    fn append(&mut self, text: String) {
        let Some(block) = &mut self.current_block else { return };
        let is_omitted = block.kind == ItemKind::Reasoning && self.options.omits_thinking;
        if is_omitted || !self.options.is_stream {
            block.unsent_text += &text;
            return;
        }
        let delta = match block.kind {
            ItemKind::Reasoning => json!({"type": "thinking_delta", "thinking": text}),
            ItemKind::Text => json!({"type": "text_delta", "text": text}),
            ItemKind::ToolCall { .. } => json!({"type": "input_json_delta", "partial_json": text}),
        };
        self.emit_delta(delta);
    }

    fn finish(&mut self, reason: FinishReason, generation: &GenerationStream) {
        self.close_block();
        self.stop_reason = Some(self.stop_reason_for(reason, generation));
        if self.options.is_stream {
            let MessageResponse { stop_reason, stop_sequence, usage, .. } =
                self.take_message(generation);
            let delta = json!({"stop_reason": stop_reason, "stop_sequence": stop_sequence});
            self.events.push(json!({"type": "message_delta", "delta": delta, "usage": usage}));
            self.events.push(json!({"type": "message_stop"}));
        }
    }

    /// Leaves the current block open, so that no client takes a partial tool call for a whole one.
    fn fail(&mut self, error: Error, _: &GenerationStream) {
        self.events.push(Self::error_event(error));
    }

    fn take_events(&mut self) -> Vec<Value> {
        take(&mut self.events)
    }

    fn into_response(mut self, generation: &GenerationStream) -> MessageResponse {
        self.take_message(generation)
    }
}

impl MessageBuilder {
    pub fn new(options: MessageOptions) -> Self {
        Self {
            options,
            finished_blocks: Vec::new(),
            current_block: None,
            index: 0,
            stop_reason: None,
            events: Vec::new(),
        }
    }

    fn close_block(&mut self) {
        let Some(OpenBlock { kind, unsent_text }) = self.current_block.take() else { return };
        if self.options.is_stream {
            if kind == ItemKind::Reasoning {
                let signature = signature::encode(&unsent_text);
                self.emit_delta(json!({"type": "signature_delta", "signature": signature}));
            }
            self.events.push(json!({"type": "content_block_stop", "index": self.index}));
        } else {
            self.finished_blocks.push(self.block(&kind, unsent_text));
        }
        self.index += 1;
    }

    fn emit_delta(&mut self, delta: Value) {
        let event = json!({"type": "content_block_delta", "index": self.index, "delta": delta});
        self.events.push(event);
    }

    fn block(&self, kind: &ItemKind, text: String) -> OutputBlock {
        match kind {
            ItemKind::Reasoning if self.options.omits_thinking => OutputBlock::Thinking {
                thinking: String::new(),
                signature: signature::encode(&text),
            },
            ItemKind::Reasoning => {
                OutputBlock::Thinking { thinking: text, signature: signature::encode("") }
            }
            ItemKind::Text => OutputBlock::Text { text },
            ItemKind::ToolCall { name } => {
                let input =
                    RawValue::from_string(text).or_else(|_| RawValue::from_string("{}".into()));
                OutputBlock::ToolUse {
                    id: random_id("toolu"),
                    name: name.clone(),
                    input: input.expect("an empty object is JSON"),
                }
            }
        }
    }

    fn stop_reason_for(&self, reason: FinishReason, generation: &GenerationStream) -> &'static str {
        let num_generated = generation.num_generated_tokens();
        let is_context_full =
            generation.num_prompt_tokens() + num_generated >= self.options.context_length;
        match reason {
            FinishReason::Eos if generation.sequences[0].parser.has_tool_calls() => "tool_use",
            FinishReason::Eos => "end_turn",
            FinishReason::Stop => "stop_sequence",
            FinishReason::Length
                if is_context_full && self.options.max_tokens != Some(num_generated) =>
            {
                "model_context_window_exceeded"
            }
            FinishReason::Length => "max_tokens",
        }
    }

    /// Returns the message so far, and moves the finished blocks into it.
    fn take_message(&mut self, generation: &GenerationStream) -> MessageResponse {
        let sequence = &generation.sequences[0];
        let stop_sequence = self.stop_reason.and(sequence.matched_stop_string());
        MessageResponse {
            id: format!("msg_{}", self.options.request_id),
            r#type: "message",
            role: "assistant",
            model: self.options.model.clone(),
            content: take(&mut self.finished_blocks),
            stop_reason: self.stop_reason,
            stop_sequence: stop_sequence.map(str::to_owned),
            usage: Usage {
                input_tokens: generation.num_prompt_tokens() - sequence.num_cached_tokens,
                cache_read_input_tokens: sequence.num_cached_tokens,
                cache_creation_input_tokens: 0,
                output_tokens: sequence.num_generated_tokens,
                output_tokens_details: OutputTokensDetails {
                    thinking_tokens: sequence.parser.num_reasoning_tokens,
                },
            },
            adapter_version: AdapterVersionFields::new(generation.adapter.as_ref()),
        }
    }
}
