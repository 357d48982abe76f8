//! An output as a list of items, and the events in which that grows.

use crate::http::openai::random_id;
use crate::http::openai::response::ResponseOptions;
use crate::http::response::Provenance;
use lorabay_engine::{Delta, FinishReason, GenerationStream};
use lorabay_text::ToolCallDelta;
use lorabay_types::{Error, Result, unix_time};
use serde_json::{Map, Value, json};
use std::mem::take;

/// What a response repeats of its request. It is kept as text, which takes far less memory.
pub fn settings(body: &Value) -> String {
    let or = |name: &str, usual: Value| {
        Some(&body[name]).filter(|it| !it.is_null()).map_or(usual, Value::clone)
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
enum Kind {
    Reasoning,
    Message,
    Call { call_id: String, name: String },
}

struct Item {
    id: String,
    kind: Kind,
    text: String,
}

impl Item {
    /// The name of its text's events, and the key of that text.
    fn names(&self) -> (&'static str, &'static str) {
        match self.kind {
            Kind::Reasoning => ("reasoning_text", "text"),
            Kind::Message => ("output_text", "text"),
            Kind::Call { .. } => ("function_call_arguments", "arguments"),
        }
    }

    fn part(&self) -> Option<Value> {
        match self.kind {
            Kind::Reasoning => Some(json!({"type": "reasoning_text", "text": self.text})),
            Kind::Message => {
                Some(json!({"type": "output_text", "text": self.text, "annotations": []}))
            }
            Kind::Call { .. } => None,
        }
    }

    fn json(&self, status: &str) -> Value {
        let content = Vec::from_iter(self.part().filter(|_| status != "in_progress"));
        let own = match &self.kind {
            Kind::Reasoning => json!({"type": "reasoning", "summary": [], "content": content}),
            Kind::Message => json!({"type": "message", "role": "assistant", "content": content}),
            Kind::Call { call_id, name } => {
                json!({"type": "function_call", "call_id": call_id, "name": name, "arguments": self.text})
            }
        };
        joined([own, json!({"id": self.id, "status": status})])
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
    /// Those not yet sent, if it is a stream.
    events: Option<Vec<Value>>,
    sequence_number: usize,
}

impl Writer {
    pub fn new(envelope: &ResponseOptions, settings: String) -> Self {
        let (id, created_at) = (format!("resp_{}", envelope.request_id), unix_time().as_secs());
        let head = json!({"id": id, "object": "response", "created_at": created_at, "model": envelope.model});
        Self {
            head,
            settings,
            status: "in_progress",
            error: Value::Null,
            done: Vec::new(),
            open: None,
            events: envelope.is_stream.then(Vec::new),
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
                (self.status, self.error) = ("failed", error_event(&error));
            }
        }
        let ending = (self.status != "in_progress").then_some(self.status);
        self.announce(ending.as_slice(), generation)
    }

    pub fn add(&mut self, delta: Delta) {
        for (kind, text) in [(Kind::Reasoning, delta.reasoning), (Kind::Message, delta.text)] {
            if !text.is_empty() {
                if self.open.as_ref().is_none_or(|item| item.kind != kind) {
                    self.start(kind);
                }
                self.append(text);
            }
        }
        for ToolCallDelta { name, arguments, .. } in delta.tool_calls {
            if let Some(name) = name {
                self.start(Kind::Call { call_id: random_id("call"), name });
            }
            self.append(arguments);
        }
        if let Some(finish) = delta.finish_reason {
            self.status = if finish == FinishReason::Length { "incomplete" } else { "completed" };
            // A client takes a reply without a message or a call for one that must go on.
            let has_answer = self.open.as_ref().is_some_and(|item| item.kind != Kind::Reasoning);
            if !has_answer && finish != FinishReason::Length {
                self.start(Kind::Message);
            }
            self.close(self.status);
        }
    }

    pub fn response(&self, generation: &GenerationStream) -> Value {
        let (sequence, input_tokens) = (&generation.sequences[0], generation.num_prompt_tokens());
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
        joined([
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

    fn start(&mut self, kind: Kind) {
        self.close("completed");
        let prefix = match kind {
            Kind::Reasoning => "rs",
            Kind::Message => "msg",
            Kind::Call { .. } => "fc",
        };
        let item = Item { id: random_id(prefix), kind, text: String::new() };
        self.emit_of(&item, "output_item.added", json!({"item": item.json("in_progress")}));
        if let Some(part) = item.part() {
            self.emit_of(&item, "content_part.added", json!({"part": part}));
        }
        self.open = Some(item);
    }

    fn append(&mut self, text: String) {
        if let Some(mut item) = self.open.take_if(|_| !text.is_empty()) {
            item.text += &text;
            let name = format!("{}.delta", item.names().0);
            self.emit_of(&item, &name, json!({"delta": text, "logprobs": []}));
            self.open = Some(item);
        }
    }

    fn close(&mut self, status: &str) {
        let Some(item) = self.open.take() else { return };
        let ((name, key), whole) = (item.names(), item.json(status));
        self.emit_of(&item, &format!("{name}.done"), json!({key: item.text, "logprobs": []}));
        if let Some(part) = item.part() {
            self.emit_of(&item, "content_part.done", json!({"part": part}));
        }
        self.emit_of(&item, "output_item.done", json!({"item": whole}));
        self.done.push(whole);
    }

    fn emit_of(&mut self, item: &Item, name: &str, fields: Value) {
        let place =
            json!({"item_id": item.id, "output_index": self.done.len(), "content_index": 0});
        self.emit(name, joined([place, fields]));
    }

    fn emit(&mut self, name: &str, fields: Value) {
        if let Some(events) = &mut self.events {
            let own = json!({"type": format!("response.{name}"), "sequence_number": self.sequence_number});
            events.push(joined([own, fields]));
            self.sequence_number += 1;
        }
    }
}

fn joined<const N: usize>(objects: [Value; N]) -> Value {
    let fields = objects.into_iter().flat_map(|mut object| object.as_object_mut().map(take));
    fields.flatten().collect::<Map<_, _>>().into()
}
