//! `/classify`, which vLLM and LoRAX both have, each in its own form.

use super::lorax;
use super::lorax::LoraxRequest;
use super::{Inputs, List, Shared};
use crate::http::body::Body;
use crate::http::errors::EitherError;
use crate::http::fields::Declared;
use crate::http::openai::Chat;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use lorabay_engine::{Engine, Entity, PoolingOutput, activate, argmax};
use lorabay_types::Result;
use lorabay_types::proto::Classifier;
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use utoipa::ToSchema;

#[derive(ToSchema)]
#[serde(untagged)]
#[schema(example = json!({"input": "I like it"}))]
#[expect(dead_code, reason = "it only describes the forms")]
enum EitherRequest {
    Vllm(ClassifyRequest),
    Lorax(LoraxRequest<String>),
}

#[derive(ToSchema)]
#[serde(untagged)]
#[expect(dead_code, reason = "it only describes the forms")]
enum EitherReply {
    Vllm(List<Classification>),
    Lorax(Vec<Entity>),
}

#[derive(Deserialize, ToSchema)]
struct ClassifyRequest {
    #[serde(flatten)]
    inputs: Inputs,
    /// If false, `probs` are the logits, as a reward is.
    use_activation: Option<bool>,
    #[serde(flatten)]
    shared: Shared,
}

/// A token classifier gives `tokens` and `entities` in place of `label` and `probs`.
#[derive(Serialize, ToSchema)]
struct Classification {
    index: usize,
    num_classes: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    label: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    probs: Option<Vec<f32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tokens: Option<Vec<LabelledToken>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    entities: Option<Vec<Entity>>,
}

#[derive(Serialize, ToSchema)]
struct LabelledToken {
    id: u32,
    label: String,
    probs: Vec<f32>,
}

/// Classifies texts, their tokens, or one conversation. A body with `inputs` is LoRAX's.
#[utoipa::path(post, path = "/classify", tag = "Pooling", request_body = EitherRequest,
    responses((status = 200, body = EitherReply), (status = "4XX", body = EitherError), (status = "5XX", body = EitherError)))]
pub async fn classify(State(engine): State<Arc<Engine>>, body: Body) -> Response {
    let is_vllm = body.json().is_ok_and(|json| json["inputs"].is_null());
    let reply =
        if is_vllm { answer(&engine, body).await } else { lorax::classify(&engine, body).await };
    reply.unwrap_or_else(|error| EitherError::new(error, is_vllm).into_response())
}

async fn answer(engine: &Engine, body: Body) -> Result<Response> {
    Shared::check(&body).and(body.check::<Inputs>())?;
    let request: ClassifyRequest = body.parse_beside(&[Declared::by::<Chat>()])?;
    let inputs = request.inputs.read(&body)?;
    let begun = request.shared.begin(engine, body, inputs.len(), "classify").await?;
    let (classifier, activates) =
        (begun.pooling.classifier()?, request.use_activation != Some(false));
    let inputs = begun.with_prompt(inputs)?;
    let reply = begun.answer(engine, inputs, move |envelope, outputs| {
        let each = |(index, output)| classification(&classifier, activates, index, output);
        List { envelope, data: outputs.iter().enumerate().map(each).collect() }
    });
    reply.await
}

fn classification(
    classifier: &Classifier,
    activates: bool,
    index: usize,
    output: &PoolingOutput,
) -> Classification {
    let Classifier { labels, is_per_token, .. } = classifier;
    let verdict = |logits: &[f32]| {
        let mut probs = logits.to_vec();
        if activates {
            activate(classifier.activation(), &mut probs);
        }
        (labels[argmax(logits)].clone(), probs)
    };
    let (label, probs) = (!is_per_token).then(|| verdict(&output.values)).unzip();
    let token = |((label, probs), &id)| LabelledToken { id, label, probs };
    let tokens =
        output.values.chunks(labels.len()).map(verdict).zip(&output.input.prompt.token_ids);
    Classification {
        index,
        num_classes: labels.len(),
        label,
        probs,
        tokens: is_per_token.then(|| tokens.map(token).collect()),
        entities: is_per_token.then(|| output.entities(labels)),
    }
}
