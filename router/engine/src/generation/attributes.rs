//! What a request's span says of its generation, by OpenTelemetry's conventions for generative AI.

use super::{FinishReason, GenerateRequest, GenerationStream, Prompt};
use crate::Engine;
use opentelemetry::{Array, Value};
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

pub fn of_request(span: &Span, engine: &Engine, generation: &GenerateRequest) {
    let GenerateRequest { selector, prompts, sampling_params: sampling, max_new_tokens, .. } =
        generation;
    let is_chat = matches!(prompts[..], [Prompt::Chat(_)]);
    let model = selector.choice.id().unwrap_or_else(|| engine.config.served_model_name.clone());
    span.set_attribute("gen_ai.operation.name", if is_chat { "chat" } else { "text_completion" });
    span.set_attribute("gen_ai.provider.name", "lorabay");
    span.set_attribute("gen_ai.request.model", model);
    span.set_attribute("gen_ai.request.temperature", f64::from(sampling.temperature));
    span.set_attribute("gen_ai.request.top_p", f64::from(sampling.top_p.unwrap_or(1.0)));
    if let Some(most) = max_new_tokens.and_then(|most| i64::try_from(most).ok()) {
        span.set_attribute("gen_ai.request.max_tokens", most);
    }
}

pub fn of_reply(span: &Span, running: &GenerationStream, finishes: &[FinishReason]) {
    let reason = |finish: &FinishReason| {
        if *finish == FinishReason::Length { "length" } else { "stop" }.into()
    };
    let reasons = Value::Array(Array::String(finishes.iter().map(reason).collect()));
    span.set_attribute("gen_ai.response.finish_reasons", reasons);
    span.set_attribute("gen_ai.usage.input_tokens", running.prompt_tokens() as i64);
    span.set_attribute("gen_ai.usage.output_tokens", running.generated_tokens() as i64);
}
