//! `/classify`, which vLLM and LoRAX both have, in different formats.

use crate::http::body::{JsonBody, RawBody};
use crate::http::errors::EitherError;
use crate::http::fields::DeclaredFields;
use crate::http::lorax::pooling::{self as lorax, LoraxRequest};
use crate::http::openai::ChatFields;
use crate::http::pooling::{CommonPoolingFields, InputFields, ListResponse, ParsedPooling};
use axum::extract::State;
use axum::response::Response;
use lorabay_engine::{Engine, Entity, PoolingInput, PoolingOutput, activate, argmax};
use lorabay_types::Result;
use lorabay_types::proto::Classifier;
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use utoipa::ToSchema;

#[derive(ToSchema)]
#[serde(untagged)]
#[schema(example = json!({"input": "I like it"}))]
#[expect(dead_code, reason = "it only describes the schema")]
enum EitherRequest {
    Vllm(ClassifyRequest),
    Lorax(LoraxRequest<String>),
}

#[derive(ToSchema)]
#[serde(untagged)]
#[expect(dead_code, reason = "it only describes the schema")]
#[schema(as = EitherReply)]
enum EitherResponse {
    Vllm(ListResponse<Classification>),
    Lorax(Vec<Entity>),
}

#[derive(Deserialize, ToSchema)]
struct ClassifyRequest {
    #[serde(flatten)]
    inputs: InputFields,
    /// If false, `probs` holds the raw logits, which suits reward models.
    use_activation: Option<bool>,
    #[serde(flatten)]
    common: CommonPoolingFields,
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

/// Classifies texts, their tokens, or one conversation. A body with `inputs` uses LoRAX's format.
#[utoipa::path(post, path = "/classify", tag = "Pooling", request_body = EitherRequest,
    responses((status = 200, body = EitherResponse), (status = "4XX", body = EitherError), (status = "5XX", body = EitherError)))]
pub async fn classify(
    State(engine): State<Arc<Engine>>,
    body: RawBody,
) -> std::result::Result<Response, EitherError> {
    match body.parse(translate).await? {
        Parsed::Vllm(request) => run(&engine, request).await.map_err(EitherError::vllm),
        Parsed::Lorax(request) => Ok(lorax::classify(&engine, request).await?),
    }
}

enum Parsed {
    Vllm(ParsedClassify),
    Lorax(lorax::ParsedRequest),
}

struct ParsedClassify {
    pooling: ParsedPooling,
    inputs: Vec<PoolingInput>,
    use_activation: bool,
}

fn translate(engine: &Engine, body: JsonBody) -> std::result::Result<Parsed, EitherError> {
    if !body.json["inputs"].is_null() {
        return Ok(Parsed::Lorax(lorax::translate_one(engine, body)?));
    }
    translate_vllm(engine, &body).map(Parsed::Vllm).map_err(EitherError::vllm)
}

fn translate_vllm(engine: &Engine, body: &JsonBody) -> Result<ParsedClassify> {
    let request: ClassifyRequest = body
        .deserialize_with_parts(&[DeclaredFields::for_type::<ChatFields>()])
        .map_err(|error| CommonPoolingFields::error_in::<InputFields>(body).unwrap_or(error))?;
    Ok(ParsedClassify {
        inputs: request.inputs.translate(body)?,
        pooling: request.common.translate(engine, body, "classify")?,
        use_activation: request.use_activation != Some(false),
    })
}

async fn run(engine: &Engine, request: ParsedClassify) -> Result<Response> {
    let ParsedClassify { pooling, inputs, use_activation } = request;
    let resolved = pooling.resolve(engine, inputs.len()).await?;
    let classifier = resolved.pooling.classifier()?;
    let inputs = resolved.with_prompt(inputs)?;
    let response = resolved.run_and_respond(engine, inputs, move |metadata, outputs| {
        let classify_one =
            |(index, output)| classification(&classifier, use_activation, index, output);
        ListResponse { metadata, data: outputs.iter().enumerate().map(classify_one).collect() }
    });
    response.await
}

fn classification(
    classifier: &Classifier,
    use_activation: bool,
    index: usize,
    output: &PoolingOutput,
) -> Classification {
    let Classifier { labels, is_per_token, .. } = classifier;
    let predict = |logits: &[f32]| {
        let mut probs = logits.to_vec();
        if use_activation {
            activate(classifier.activation(), &mut probs);
        }
        (labels[argmax(logits)].clone(), probs)
    };
    let (label, probs) = (!is_per_token).then(|| predict(&output.values)).unzip();
    let token = |((label, probs), &id)| LabelledToken { id, label, probs };
    let tokens =
        output.values.chunks(labels.len()).map(predict).zip(&output.input.prompt.token_ids);
    Classification {
        index,
        num_classes: labels.len(),
        label,
        probs,
        tokens: is_per_token.then(|| tokens.map(token).collect()),
        entities: is_per_token.then(|| output.entities(labels)),
    }
}
