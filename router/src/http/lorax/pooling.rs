//! LoRAX's `/embed`, `/classify` and `/classify_batch`.

use crate::http::body::{JsonBody, RawBody};
use crate::http::errors::LoraxError;
use crate::http::openai::embeddings::postprocessor;
use crate::http::pooling::{respond, text_input, with_prompt};
use crate::http::selection::{EndUserFields, hub_token, select_adapter};
use axum::extract::State;
use axum::response::Response;
use lorabay_engine::{
    AdapterSelector, Engine, Entity, MergeRecipe, PoolingOptions, PoolingOutput, PoolingRequest,
    PoolingResponse, Truncation, TruncationSide, activate, argmax,
};
use lorabay_types::{Result, require};
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use utoipa::ToSchema;

type HandlerResult = std::result::Result<Response, LoraxError>;

#[derive(Deserialize, ToSchema)]
pub struct LoraxRequest<T> {
    inputs: T,
    parameters: Option<PoolingParameters>,
    /// Orders the request among its tenant's others. A lower value runs sooner, and 0 is the default.
    priority: Option<i64>,
    #[serde(flatten)]
    end_user: EndUserFields,
}

#[derive(Default, Deserialize, ToSchema)]
struct PoolingParameters {
    /// A name, a directory, a Hub id or an S3 address. By default, the base model.
    adapter_id: Option<String>,
    /// `local`, `s3` or `hub`.
    adapter_source: Option<String>,
    merged_adapters: Option<MergeRecipe>,
    /// A Hub token, for a private adapter.
    api_token: Option<String>,
    /// Truncates each text to this many tokens. Without it, a text that is too long is refused.
    truncate: Option<usize>,
    #[serde(flatten)]
    end_user: EndUserFields,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Embedded)]
struct EmbedResponse {
    embeddings: Vec<f32>,
}

/// A request as its body describes it, before its adapter is resolved.
pub struct ParsedRequest {
    selector: AdapterSelector,
    options: PoolingOptions,
    texts: Vec<String>,
}

/// Embeds one text.
#[utoipa::path(post, path = "/embed", tag = "LoRAX", request_body = LoraxRequest<String>,
    responses((status = 200, body = EmbedResponse), (status = "4XX", body = LoraxError), (status = "5XX", body = LoraxError)))]
pub async fn embed(State(engine): State<Arc<Engine>>, body: RawBody) -> HandlerResult {
    let ParsedRequest { selector, options, texts } = body.parse(translate_one).await?;
    let pooling = engine.prepare_pooling(selector, texts.len(), options).await?;
    let postprocess = postprocessor(&engine, &pooling, None, None)?;
    let build = move |outputs: Vec<PoolingOutput>| EmbedResponse {
        embeddings: outputs.into_iter().flat_map(|output| postprocess(output.values)).collect(),
    };
    Ok(respond(&engine, run(&engine, pooling, &texts).await?, build).await?)
}

/// Returns the entities of each text. A sequence classifier returns one for the whole text.
#[utoipa::path(post, path = "/classify_batch", tag = "LoRAX", request_body = LoraxRequest<Vec<String>>,
    responses((status = 200, body = Vec<Vec<Entity>>), (status = "4XX", body = LoraxError), (status = "5XX", body = LoraxError)))]
pub async fn classify_batch(State(engine): State<Arc<Engine>>, body: RawBody) -> HandlerResult {
    let parsed = body.parse(|engine, body| {
        translate(engine, &body, body.deserialize()?, |texts: Vec<String>| texts)
    });
    Ok(find_entities(&engine, parsed.await?, |entities| entities).await?)
}

pub async fn classify(engine: &Engine, request: ParsedRequest) -> Result<Response> {
    find_entities(engine, request, |mut entities| entities.pop()).await
}

/// Translates a request that has a single text.
pub fn translate_one(engine: &Engine, body: JsonBody) -> Result<ParsedRequest> {
    translate(engine, &body, body.deserialize()?, |text: String| vec![text])
}

fn translate<T>(
    engine: &Engine,
    body: &JsonBody,
    request: LoraxRequest<T>,
    into_texts: fn(T) -> Vec<String>,
) -> Result<ParsedRequest> {
    let parameters = request.parameters.unwrap_or_default();
    require!(parameters.truncate != Some(0), "`truncate` must be at least 1");
    let selector = AdapterSelector {
        tenant: body.tenant.clone(),
        choice: select_adapter(engine, parameters.adapter_id, parameters.merged_adapters)?,
        source: parameters.adapter_source,
        hub_token: hub_token(engine, parameters.api_token, body),
        routing: parameters.end_user.or(request.end_user).routing(),
        priority: body.priority(request.priority),
        parsed_bytes: body.parsed_bytes,
    };
    let truncation = parameters
        .truncate
        .map(|max_tokens| Truncation { max_tokens, side: TruncationSide::Configured });
    let options = PoolingOptions { truncation, ..PoolingOptions::default() };
    Ok(ParsedRequest { selector, options, texts: into_texts(request.inputs) })
}

async fn run(
    engine: &Engine,
    pooling: PoolingRequest,
    texts: &[String],
) -> Result<PoolingResponse> {
    let inputs = with_prompt(&pooling, None, texts.iter().cloned().map(text_input).collect())?;
    engine.pool(pooling, inputs).await
}

/// Classifies each text, and responds with what `build` makes of the texts' entities.
async fn find_entities<T: Serialize + 'static>(
    engine: &Engine,
    ParsedRequest { selector, options, texts }: ParsedRequest,
    build: fn(Vec<Vec<Entity>>) -> T,
) -> Result<Response> {
    let pooling = engine.prepare_pooling(selector, texts.len(), options).await?;
    let classifier = pooling.classifier()?;
    let response = run(engine, pooling, &texts).await?;
    let entities = move |(mut output, word): (PoolingOutput, String)| {
        if classifier.is_per_token {
            return output.entities(&classifier.labels);
        }
        let label = argmax(&output.values);
        activate(classifier.activation(), &mut output.values);
        vec![Entity {
            entity_group: classifier.labels[label].clone(),
            score: output.values[label],
            start: 0,
            end: word.chars().count(),
            word,
        }]
    };
    respond(engine, response, move |outputs| {
        build(outputs.into_iter().zip(texts).map(entities).collect())
    })
    .await
}
