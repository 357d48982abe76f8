//! Builds the output items of a response, and the events that stream them.

use crate::http::openai::random_id;
use crate::http::openai::response::ResponseOptions;
use crate::http::response::AdapterVersionFields;
use lorabay_engine::{Delta, FinishReason, GenerationStream};
use lorabay_text::ToolCallDelta;
use lorabay_types::{Error, Result, unix_time};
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

pub fn error_event(error: &Error) -> Value {
    json!({"type": "error", "code": "server_error", "message": error.to_string()})
}

#[derive(PartialEq)]
enum ItemKind {
    Reasoning,
    Message,
    FunctionCall { call_id: String, name: String },
}

struct Item {
    id: String,
    kind: ItemKind,
    text: String,
}

impl Item {
    /// Returns the name of the events that carry the item's text.
    fn text_event_name(&self) -> &'static str {
        match self.kind {
            ItemKind::Reasoning => "reasoning_text",
            ItemKind::Message => "output_text",
            ItemKind::FunctionCall { .. } => "function_call_arguments",
        }
    }

    /// Returns the key of the item's text in its `done` event.
    fn text_key(&self) -> &'static str {
        match self.kind {
            ItemKind::Reasoning | ItemKind::Message => "text",
            ItemKind::FunctionCall { .. } => "arguments",
        }
    }

    fn part(&self) -> Option<Value> {
        match self.kind {
            ItemKind::Reasoning => Some(json!({"type": "reasoning_text", "text": self.text})),
            ItemKind::Message => {
                Some(json!({"type": "output_text", "text": self.text, "annotations": []}))
            }
            ItemKind::FunctionCall { .. } => None,
        }
    }

    fn json(&self, status: &str) -> Value {
        let content = Vec::from_iter(self.part().filter(|_| status != "in_progress"));
        let specific = match &self.kind {
            ItemKind::Reasoning => json!({"type": "reasoning", "summary": [], "content": content}),
            ItemKind::Message => {
                json!({"type": "message", "role": "assistant", "content": content})
            }
            ItemKind::FunctionCall { call_id, name } => {
                json!({"type": "function_call", "call_id": call_id, "name": name, "arguments": self.text})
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

    pub fn opening_events(&mut self, generation: &GenerationStream) -> Vec<Value> {
        self.flush_events(&["created", "in_progress"], generation)
    }

    /// Adds the next delta or an error, and returns the events that it causes.
    pub fn next_events(
        &mut self,
        delta: Result<Delta>,
        generation: &GenerationStream,
    ) -> Vec<Value> {
        match delta {
            Ok(delta) => self.add(delta),
            Err(error) => {
                self.close_item("incomplete");
                self.status = "failed";
                self.error = error_event(&error);
            }
        }
        let final_status = (self.status != "in_progress").then_some(self.status);
        self.flush_events(final_status.as_slice(), generation)
    }

    pub fn add(&mut self, delta: Delta) {
        for (kind, text) in
            [(ItemKind::Reasoning, delta.reasoning), (ItemKind::Message, delta.text)]
        {
            if !text.is_empty() {
                if self.current_item.as_ref().is_none_or(|item| item.kind != kind) {
                    self.open_item(kind);
                }
                self.append(text);
            }
        }
        for ToolCallDelta { name, arguments, .. } in delta.tool_calls {
            if let Some(name) = name {
                self.open_item(ItemKind::FunctionCall { call_id: random_id("call"), name });
            }
            self.append(arguments);
        }
        if let Some(finish) = delta.finish_reason {
            self.status = if finish == FinishReason::Length { "incomplete" } else { "completed" };
            // A client takes a response without a message or a tool call to be unfinished.
            let has_output =
                self.current_item.as_ref().is_some_and(|item| item.kind != ItemKind::Reasoning);
            if !has_output && finish != FinishReason::Length {
                self.open_item(ItemKind::Message);
            }
            self.close_item(self.status);
        }
    }

    pub fn response(&self, generation: &GenerationStream) -> Value {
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

    /// Returns the pending events, followed by one with the whole response for each of `names`.
    fn flush_events(&mut self, names: &[&str], generation: &GenerationStream) -> Vec<Value> {
        for name in names {
            self.emit(name, json!({"response": self.response(generation)}));
        }
        self.events.as_mut().map(take).unwrap_or_default()
    }

    fn open_item(&mut self, kind: ItemKind) {
        self.close_item("completed");
        let prefix = match kind {
            ItemKind::Reasoning => "rs",
            ItemKind::Message => "msg",
            ItemKind::FunctionCall { .. } => "fc",
        };
        let item = Item { id: random_id(prefix), kind, text: String::new() };
        self.emit_for_item(&item, "output_item.added", json!({"item": item.json("in_progress")}));
        if let Some(part) = item.part() {
            self.emit_for_item(&item, "content_part.added", json!({"part": part}));
        }
        self.current_item = Some(item);
    }

    fn append(&mut self, text: String) {
        if let Some(mut item) = self.current_item.take_if(|_| !text.is_empty()) {
            item.text += &text;
            let name = format!("{}.delta", item.text_event_name());
            self.emit_for_item(&item, &name, json!({"delta": text, "logprobs": []}));
            self.current_item = Some(item);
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
