//! Builds the output items of a response, and the events that stream them.

use crate::http::openai::random_id;
use crate::http::openai::response::ResponseOptions;
use crate::http::response::Provenance;
use lorabay_engine::{Delta, FinishReason, GenerationStream};
use lorabay_text::ToolCallDelta;
use lorabay_types::{Error, Result, unix_time};
use serde_json::{Map, Value, json};
use std::mem::take;

/// Returns the request's fields that a response echoes. They are kept as JSON text, which takes far
/// less memory than a parsed value.
pub fn settings(body: &Value) -> String {
    let or = |name: &str, default: Value| {
        Some(&body[name]).filter(|value| !value.is_null()).map_or(default, Value::clone)
    };
    let mut settings = json!({
        "tools": or("tools", json!([])),
        "tool_choice": or("tool_choice", json!("auto")),
        "parallel_tool_calls": or("parallel_tool_calls", json!(true)),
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
    Call { call_id: String, name: String },
}

struct Item {
    id: String,
    kind: ItemKind,
    text: String,
}

impl Item {
    /// Returns the name of the events that carry its text, and the key of that text.
    fn names(&self) -> (&'static str, &'static str) {
        match self.kind {
            ItemKind::Reasoning => ("reasoning_text", "text"),
            ItemKind::Message => ("output_text", "text"),
            ItemKind::Call { .. } => ("function_call_arguments", "arguments"),
        }
    }

    fn part(&self) -> Option<Value> {
        match self.kind {
            ItemKind::Reasoning => Some(json!({"type": "reasoning_text", "text": self.text})),
            ItemKind::Message => {
                Some(json!({"type": "output_text", "text": self.text, "annotations": []}))
            }
            ItemKind::Call { .. } => None,
        }
    }

    fn json(&self, status: &str) -> Value {
        let content = Vec::from_iter(self.part().filter(|_| status != "in_progress"));
        let specific = match &self.kind {
            ItemKind::Reasoning => json!({"type": "reasoning", "summary": [], "content": content}),
            ItemKind::Message => {
                json!({"type": "message", "role": "assistant", "content": content})
            }
            ItemKind::Call { call_id, name } => {
                json!({"type": "function_call", "call_id": call_id, "name": name, "arguments": self.text})
            }
        };
        merge_objects([specific, json!({"id": self.id, "status": status})])
    }
}

pub struct Writer {
    /// The fields that never change.
    head: Value,
    settings: String,
    status: &'static str,
    error: Value,
    done: Vec<Value>,
    open: Option<Item>,
    /// The events that are not yet sent. This is `None` unless the response is streamed.
    events: Option<Vec<Value>>,
    sequence_number: usize,
}

impl Writer {
    pub fn new(options: &ResponseOptions, settings: String) -> Self {
        let id = format!("resp_{}", options.request_id);
        let created_at = unix_time().as_secs();
        let head = json!({"id": id, "object": "response", "created_at": created_at, "model": options.model});
        Self {
            head,
            settings,
            status: "in_progress",
            error: Value::Null,
            done: Vec::new(),
            open: None,
            events: options.is_stream.then(Vec::new),
            sequence_number: 0,
        }
    }

    pub fn begin(&mut self, generation: &GenerationStream) -> Vec<Value> {
        self.announce(&["created", "in_progress"], generation)
    }

    pub fn stream(&mut self, delta: Result<Delta>, generation: &GenerationStream) -> Vec<Value> {
        match delta {
            Ok(delta) => self.add(delta),
            Err(error) => {
                self.close("incomplete");
                self.status = "failed";
                self.error = error_event(&error);
            }
        }
        let final_status = (self.status != "in_progress").then_some(self.status);
        self.announce(final_status.as_slice(), generation)
    }

    pub fn add(&mut self, delta: Delta) {
        for (kind, text) in
            [(ItemKind::Reasoning, delta.reasoning), (ItemKind::Message, delta.text)]
        {
            if !text.is_empty() {
                if self.open.as_ref().is_none_or(|item| item.kind != kind) {
                    self.start(kind);
                }
                self.append(text);
            }
        }
        for ToolCallDelta { name, arguments, .. } in delta.tool_calls {
            if let Some(name) = name {
                self.start(ItemKind::Call { call_id: random_id("call"), name });
            }
            self.append(arguments);
        }
        if let Some(finish) = delta.finish_reason {
            self.status = if finish == FinishReason::Length { "incomplete" } else { "completed" };
            // A client takes a response without a message or a tool call to be unfinished.
            let has_answer =
                self.open.as_ref().is_some_and(|item| item.kind != ItemKind::Reasoning);
            if !has_answer && finish != FinishReason::Length {
                self.start(ItemKind::Message);
            }
            self.close(self.status);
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
            "output": self.done,
            "usage": (self.status != "in_progress").then_some(usage),
        });
        let settings = serde_json::from_str(&self.settings).expect("it was JSON before");
        merge_objects([
            self.head.clone(),
            settings,
            state,
            json!(Provenance::of(generation.adapter.as_ref())),
        ])
    }

    /// Returns all events that are due, the last of which have the whole response.
    fn announce(&mut self, names: &[&str], generation: &GenerationStream) -> Vec<Value> {
        for name in names {
            self.emit(name, json!({"response": self.response(generation)}));
        }
        self.events.as_mut().map(take).unwrap_or_default()
    }

    fn start(&mut self, kind: ItemKind) {
        self.close("completed");
        let prefix = match kind {
            ItemKind::Reasoning => "rs",
            ItemKind::Message => "msg",
            ItemKind::Call { .. } => "fc",
        };
        let item = Item { id: random_id(prefix), kind, text: String::new() };
        self.emit_for_item(&item, "output_item.added", json!({"item": item.json("in_progress")}));
        if let Some(part) = item.part() {
            self.emit_for_item(&item, "content_part.added", json!({"part": part}));
        }
        self.open = Some(item);
    }

    fn append(&mut self, text: String) {
        if let Some(mut item) = self.open.take_if(|_| !text.is_empty()) {
            item.text += &text;
            let name = format!("{}.delta", item.names().0);
            self.emit_for_item(&item, &name, json!({"delta": text, "logprobs": []}));
            self.open = Some(item);
        }
    }

    fn close(&mut self, status: &str) {
        let Some(item) = self.open.take() else { return };
        let (name, key) = item.names();
        let finished_item = item.json(status);
        self.emit_for_item(&item, &format!("{name}.done"), json!({key: item.text, "logprobs": []}));
        if let Some(part) = item.part() {
            self.emit_for_item(&item, "content_part.done", json!({"part": part}));
        }
        self.emit_for_item(&item, "output_item.done", json!({"item": finished_item}));
        self.done.push(finished_item);
    }

    fn emit_for_item(&mut self, item: &Item, name: &str, fields: Value) {
        let position =
            json!({"item_id": item.id, "output_index": self.done.len(), "content_index": 0});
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
