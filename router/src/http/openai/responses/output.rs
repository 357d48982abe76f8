//! Builds the output items of a response, and the events that stream them.

use crate::http::openai::response::ResponseOptions;
use crate::http::over_chat::{ItemKind, OutputBuilder};
use crate::http::response::{AdapterVersionFields, random_id};
use lorabay_engine::{FinishReason, GenerationStream};
use lorabay_types::{Error, unix_time};
use serde_json::{Map, Value, json};
use std::mem::take;

/// Returns the request's fields that a response echoes. They are kept as JSON text, which takes far
/// less memory than a parsed value.
pub fn echoed_settings(body: &Value) -> String {
    let field_or = |name: &str, default: Value| {
        Some(&body[name]).filter(|value| !value.is_null()).map_or(default, Value::clone)
    };
    let mut settings = json!({
        "tools": field_or("tools", json!([])),
        "tool_choice": field_or("tool_choice", json!("auto")),
        "parallel_tool_calls": field_or("parallel_tool_calls", json!(true)),
        "store": false,
    });
    for name in ["instructions", "max_output_tokens", "metadata", "temperature", "text", "top_p"] {
        settings[name] = body[name].clone();
    }
    settings.to_string()
}

struct Item {
    id: String,
    /// Only a function call shows it.
    call_id: String,
    kind: ItemKind,
    text: String,
}

impl Item {
    /// Returns the name of the events that carry the item's text.
    fn text_event_name(&self) -> &'static str {
        match self.kind {
            ItemKind::Reasoning => "reasoning_text",
            ItemKind::Text => "output_text",
            ItemKind::ToolCall { .. } => "function_call_arguments",
        }
    }

    /// Returns the key of the item's text in its `done` event.
    fn text_key(&self) -> &'static str {
        match self.kind {
            ItemKind::Reasoning | ItemKind::Text => "text",
            ItemKind::ToolCall { .. } => "arguments",
        }
    }

    fn part(&self) -> Option<Value> {
        match self.kind {
            ItemKind::Reasoning => Some(json!({"type": "reasoning_text", "text": self.text})),
            ItemKind::Text => {
                Some(json!({"type": "output_text", "text": self.text, "annotations": []}))
            }
            ItemKind::ToolCall { .. } => None,
        }
    }

    fn json(&self, status: &str) -> Value {
        let content = Vec::from_iter(self.part().filter(|_| status != "in_progress"));
        let specific = match &self.kind {
            ItemKind::Reasoning => json!({"type": "reasoning", "summary": [], "content": content}),
            ItemKind::Text => {
                json!({"type": "message", "role": "assistant", "content": content})
            }
            ItemKind::ToolCall { name } => {
                json!({"type": "function_call", "call_id": self.call_id, "name": name, "arguments": self.text})
            }
        };
        merge_objects([specific, json!({"id": self.id, "status": status})])
    }
}

/// Collects a generation's deltas into output items, and queues the events that report them.
pub struct ResponseBuilder {
    /// The fields that never change.
    fixed_fields: Value,
    settings: String,
    status: &'static str,
    error: Value,
    finished_items: Vec<Value>,
    current_item: Option<Item>,
    /// The events that are not yet sent. This is `None` unless the response is streamed.
    events: Option<Vec<Value>>,
    sequence_number: usize,
}

impl OutputBuilder for ResponseBuilder {
    type Response = Value;

    fn error_event(error: Error) -> Value {
        json!({"type": "error", "code": "server_error", "message": error.to_string()})
    }

    fn start(&mut self, generation: &GenerationStream) {
        self.emit_response("created", generation);
        self.emit_response("in_progress", generation);
    }

    fn current_kind(&self) -> Option<&ItemKind> {
        self.current_item.as_ref().map(|item| &item.kind)
    }

    fn open_item(&mut self, kind: ItemKind) {
        self.close_item("completed");
        let prefix = match kind {
            ItemKind::Reasoning => "rs",
            ItemKind::Text => "msg",
            ItemKind::ToolCall { .. } => "fc",
        };
        let item =
            Item { id: random_id(prefix), call_id: random_id("call"), kind, text: String::new() };
        self.emit_for_item(&item, "output_item.added", json!({"item": item.json("in_progress")}));
        if let Some(part) = item.part() {
            self.emit_for_item(&item, "content_part.added", json!({"part": part}));
        }
        self.current_item = Some(item);
    }

    fn append(&mut self, text: String) {
        if let Some(mut item) = self.current_item.take() {
            item.text += &text;
            let name = format!("{}.delta", item.text_event_name());
            self.emit_for_item(&item, &name, json!({"delta": text, "logprobs": []}));
            self.current_item = Some(item);
        }
    }

    fn finish(&mut self, reason: FinishReason, generation: &GenerationStream) {
        self.status = if reason == FinishReason::Length { "incomplete" } else { "completed" };
        // A client takes a response without a message or a tool call to be unfinished.
        let has_output = self.current_kind().is_some_and(|kind| *kind != ItemKind::Reasoning);
        if !has_output && reason != FinishReason::Length {
            self.open_item(ItemKind::Text);
        }
        self.close_item(self.status);
        self.emit_response(self.status, generation);
    }

    fn fail(&mut self, error: Error, generation: &GenerationStream) {
        self.close_item("incomplete");
        self.status = "failed";
        self.error = Self::error_event(error);
        self.emit_response(self.status, generation);
    }

    fn take_events(&mut self) -> Vec<Value> {
        self.events.as_mut().map(take).unwrap_or_default()
    }

    fn into_response(self, generation: &GenerationStream) -> Value {
        self.response(generation)
    }
}

impl ResponseBuilder {
    pub fn new(options: &ResponseOptions, settings: String) -> Self {
        let id = format!("resp_{}", options.request_id);
        let created_at = unix_time().as_secs();
        let fixed_fields = json!({
            "id": id,
            "object": "response",
            "created_at": created_at,
            "model": options.model,
        });
        Self {
            fixed_fields,
            settings,
            status: "in_progress",
            error: Value::Null,
            finished_items: Vec::new(),
            current_item: None,
            events: options.is_stream.then(Vec::new),
            sequence_number: 0,
        }
    }

    fn response(&self, generation: &GenerationStream) -> Value {
        let sequence = &generation.sequences[0];
        let input_tokens = generation.num_prompt_tokens();
        let usage = json!({
            "input_tokens": input_tokens,
            "input_tokens_details": {"cached_tokens": sequence.num_cached_tokens, "cache_write_tokens": 0},
            "output_tokens": sequence.num_generated_tokens,
            "output_tokens_details": {"reasoning_tokens": sequence.parser.num_reasoning_tokens},
            "total_tokens": input_tokens + sequence.num_generated_tokens,
        });
        let state = json!({
            "status": self.status,
            "error": self.error,
            "incomplete_details": (self.status == "incomplete").then(|| json!({"reason": "max_output_tokens"})),
            "output": self.finished_items,
            "usage": (self.status != "in_progress").then_some(usage),
        });
        let settings = serde_json::from_str(&self.settings).expect("it was JSON before");
        merge_objects([
            self.fixed_fields.clone(),
            settings,
            state,
            json!(AdapterVersionFields::new(generation.adapter.as_ref())),
        ])
    }

    /// Queues an event that has the whole response.
    fn emit_response(&mut self, name: &str, generation: &GenerationStream) {
        if self.events.is_some() {
            self.emit(name, json!({"response": self.response(generation)}));
        }
    }

    fn close_item(&mut self, status: &str) {
        let Some(item) = self.current_item.take() else { return };
        let name = item.text_event_name();
        let key = item.text_key();
        let finished_item = item.json(status);
        self.emit_for_item(&item, &format!("{name}.done"), json!({key: item.text, "logprobs": []}));
        if let Some(part) = item.part() {
            self.emit_for_item(&item, "content_part.done", json!({"part": part}));
        }
        self.emit_for_item(&item, "output_item.done", json!({"item": finished_item}));
        self.finished_items.push(finished_item);
    }

    fn emit_for_item(&mut self, item: &Item, name: &str, fields: Value) {
        let index = self.finished_items.len();
        let position = json!({"item_id": item.id, "output_index": index, "content_index": 0});
        self.emit(name, merge_objects([position, fields]));
    }

    fn emit(&mut self, name: &str, fields: Value) {
        if let Some(events) = &mut self.events {
            let header = json!({"type": format!("response.{name}"), "sequence_number": self.sequence_number});
            events.push(merge_objects([header, fields]));
            self.sequence_number += 1;
        }
    }
}

fn merge_objects<const N: usize>(objects: [Value; N]) -> Value {
    let fields = objects.into_iter().flat_map(|mut object| object.as_object_mut().map(take));
    fields.flatten().collect::<Map<_, _>>().into()
}
