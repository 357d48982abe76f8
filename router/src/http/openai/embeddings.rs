//! `/v1/embeddings`.

use crate::http::body::{JsonBody, RawBody};
use crate::http::errors::OpenAiError;
use crate::http::fields::DeclaredFields;
use crate::http::openai::ChatFields;
use crate::http::pooling::{CommonPoolingFields, InputFields, ListResponse, ParsedPooling};
use axum::extract::State;
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine as _};
use lorabay_engine::{Engine, PoolingInput, PoolingRequest, l2_normalize};
use lorabay_types::{Result, require};
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use utoipa::ToSchema;

#[derive(Deserialize, ToSchema)]
#[schema(example = json!({"input": ["One text", "Another"]}))]
struct EmbeddingRequest {
    #[serde(flatten)]
    inputs: InputFields,
    /// Truncates each embedding to this many dimensions, before normalising it.
    dimensions: Option<usize>,
    /// It defaults to the model's sentence-transformers config.
    normalize: Option<bool>,
    /// vLLM's name for `normalize`.
    use_activation: Option<bool>,
    encoding_format: Option<EncodingFormat>,
    #[serde(flatten)]
    common: CommonPoolingFields,
}

#[derive(Clone, Copy, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum EncodingFormat {
    Float,
    /// Little-endian float32 values, in Base64.
    Base64,
}

#[derive(Serialize, ToSchema)]
struct Embedding {
    index: usize,
    object: &'static str,
    embedding: Vector,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum Vector {
    Float(Vec<f32>),
    Base64(String),
}

/// Embeds texts, or one conversation.
#[utoipa::path(post, path = "/v1/embeddings", tag = "OpenAI", request_body = EmbeddingRequest,
    responses((status = 200, body = ListResponse<Embedding>), (status = "4XX", body = OpenAiError), (status = "5XX", body = OpenAiError)))]
pub async fn embeddings(
    State(engine): State<Arc<Engine>>,
    body: RawBody,
) -> std::result::Result<Response, OpenAiError> {
    let (parsed, inputs, format) = body.parse(translate).await?;
    let resolved = parsed.resolve(&engine, inputs.len()).await?;
    let postprocess =
        postprocessor(&engine, &resolved.pooling, format.dimensions, format.normalize)?;
    let is_base64 = format.is_base64;
    let embedding = move |(index, values): (usize, Vec<f32>)| {
        let bytes = || Vec::from_iter(values.iter().flat_map(|value| value.to_le_bytes()));
        let encoded = is_base64.then(|| Vector::Base64(BASE64_STANDARD.encode(bytes())));
        Embedding {
            index,
            object: "embedding",
            embedding: encoded.unwrap_or(Vector::Float(values)),
        }
    };
    let inputs = resolved.with_prompt(inputs)?;
    let response = resolved.run_and_respond(&engine, inputs, move |metadata, outputs| {
        let vectors = outputs.into_iter().map(|output| postprocess(output.values));
        ListResponse { metadata, data: vectors.enumerate().map(embedding).collect() }
    });
    Ok(response.await?)
}

/// How a request wants its embeddings.
struct EmbeddingFormat {
    dimensions: Option<usize>,
    normalize: Option<bool>,
    is_base64: bool,
}

fn translate(
    engine: &Engine,
    body: JsonBody,
) -> Result<(ParsedPooling, Vec<PoolingInput>, EmbeddingFormat)> {
    let request: EmbeddingRequest = body
        .deserialize_with_parts(&[DeclaredFields::for_type::<ChatFields>()])
        .map_err(|error| CommonPoolingFields::error_in::<InputFields>(&body).unwrap_or(error))?;
    let inputs = request.inputs.translate(&body)?;
    let format = EmbeddingFormat {
        dimensions: request.dimensions,
        normalize: request.normalize.or(request.use_activation),
        is_base64: request.encoding_format == Some(EncodingFormat::Base64),
    };
    Ok((request.common.translate(engine, &body, "embd")?, inputs, format))
}

/// Returns a function that truncates and normalizes a pooled vector as the request asks.
pub fn postprocessor(
    engine: &Engine,
    pooling: &PoolingRequest,
    dimensions: Option<usize>,
    normalize: Option<bool>,
) -> Result<impl Fn(Vec<f32>) -> Vec<f32> + use<>> {
    let embedder = pooling.embedder()?;
    let full_size = embedder.dimensions as usize;
    let dimensions = dimensions.or(engine.config().generation.embedding_dim());
    require!(
        dimensions.is_none_or(|kept| (1..=full_size).contains(&kept)),
        "`dimensions` and --embedding-dim must be from 1 to {full_size}"
    );
    Ok(move |mut vector: Vec<f32>| {
        vector.truncate(dimensions.unwrap_or(full_size));
        if normalize.unwrap_or(embedder.normalizes) {
            l2_normalize(&mut vector);
        }
        let default_size = embedder.truncate_dim.map_or(full_size, |size| size as usize);
        vector.truncate(dimensions.unwrap_or(default_size));
        vector
    })
}
