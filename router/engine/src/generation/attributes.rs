//! Sets a request's span attributes by OpenTelemetry's conventions for generative AI.

use super::{FinishReason, GenerateRequest};
use crate::inputs::Prompt;
use opentelemetry::{Array, Value};
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

pub fn record_request_attributes(request: &GenerateRequest, base_model_name: &str) {
    let span = Span::current();
    let sampling = &request.sampling_params;
    let is_chat = matches!(request.prompts[..], [Prompt::Chat(_)]);
    let model = request.selector.choice.id().unwrap_or_else(|| base_model_name.into());
    span.set_attribute("gen_ai.operation.name", if is_chat { "chat" } else { "text_completion" });
    span.set_attribute("gen_ai.provider.name", "lorabay");
    span.set_attribute("gen_ai.request.model", model);
    span.set_attribute("gen_ai.request.temperature", f64::from(sampling.temperature));
    span.set_attribute("gen_ai.request.top_p", f64::from(sampling.top_p.unwrap_or(1.0)));
    if let Some(Ok(max_tokens)) = request.max_new_tokens.map(i64::try_from) {
        span.set_attribute("gen_ai.request.max_tokens", max_tokens);
    }
}

pub fn record_finish_reasons(span: &Span, finish_reasons: &[FinishReason]) {
    let names = finish_reasons.iter().map(|reason| match reason {
        FinishReason::Length => "length".into(),
        FinishReason::Eos | FinishReason::Stop => "stop".into(),
    });
    let names = Value::Array(Array::String(names.collect()));
    span.set_attribute("gen_ai.response.finish_reasons", names);
}
