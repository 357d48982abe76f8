//! LoRAX's `/embed`, `/classify` and `/classify_batch`.

use super::embeddings::finisher;
use super::{respond, text, with_prompt};
use crate::http::body::Body;
use crate::http::errors::NativeError;
use crate::http::selection::{choose, hub_token};
use axum::extract::State;
use axum::response::Response;
use lorabay_engine::{
    AdapterSelector, Engine, Entity, MergeRecipe, PoolingOptions, PoolingOutput, PoolingRequest,
    PoolingResponse, Truncation, TruncationSide, activate, argmax,
};
use lorabay_types::{Result, require};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use utoipa::ToSchema;

type Reply = std::result::Result<Response, NativeError>;

#[derive(Deserialize, ToSchema)]
pub(super) struct LoraxRequest<T> {
    inputs: T,
    parameters: Option<PoolingParameters>,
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
    /// Keeps only this many of a text's first tokens. Otherwise one past the limit is refused.
    truncate: Option<usize>,
}

#[derive(Serialize, ToSchema)]
struct Embedded {
    embeddings: Vec<f32>,
}

/// Embeds one text.
#[utoipa::path(post, path = "/embed", tag = "LoRAX", request_body = LoraxRequest<String>,
    responses((status = 200, body = Embedded), (status = "4XX", body = NativeError), (status = "5XX", body = NativeError)))]
pub async fn embed(State(engine): State<Arc<Engine>>, body: Body) -> Reply {
    let (pooling, texts) = begin(&engine, body, |text: String| vec![text]).await?;
    let finish = finisher(&engine, &pooling, None, None)?;
    let build = move |outputs: Vec<PoolingOutput>| Embedded {
        embeddings: outputs.into_iter().flat_map(|output| finish(output.values)).collect(),
    };
    Ok(respond(&engine, run(&engine, pooling, &texts).await?, build).await?)
}

/// For each text, its entities. A sequence classifier finds one, which is the whole text.
#[utoipa::path(post, path = "/classify_batch", tag = "LoRAX", request_body = LoraxRequest<Vec<String>>,
    responses((status = 200, body = Vec<Vec<Entity>>), (status = "4XX", body = NativeError), (status = "5XX", body = NativeError)))]
pub async fn classify_batch(State(engine): State<Arc<Engine>>, body: Body) -> Reply {
    let begun = begin(&engine, body, |texts: Vec<String>| texts).await?;
    Ok(entities(&engine, begun, |all| all).await?)
}

pub(super) async fn classify(engine: &Engine, body: Body) -> Result<Response> {
    let begun = begin(engine, body, |text: String| vec![text]).await?;
    entities(engine, begun, |mut all| all.pop()).await
}

async fn begin<T>(
    engine: &Engine,
    body: Body,
    listed: fn(T) -> Vec<String>,
) -> Result<(PoolingRequest, Vec<String>)>
where
    LoraxRequest<T>: DeserializeOwned + ToSchema + 'static,
{
    let LoraxRequest { inputs, parameters } = body.parse()?;
    let (texts, parameters) = (listed(inputs), parameters.unwrap_or_default());
    require!(parameters.truncate != Some(0), "`truncate` must be at least 1");
    let selector = AdapterSelector {
        tenant: body.tenant.clone(),
        choice: choose(engine, parameters.adapter_id, parameters.merged_adapters)?,
        source: parameters.adapter_source,
        hub_token: hub_token(engine, parameters.api_token, &body),
    };
    drop(body);
    let truncation = parameters
        .truncate
        .map(|max_tokens| Truncation { max_tokens, side: TruncationSide::Configured });
    let options = PoolingOptions { truncation, ..PoolingOptions::default() };
    Ok((PoolingRequest::new(engine, selector, texts.len(), options).await?, texts))
}

async fn run(
    engine: &Engine,
    pooling: PoolingRequest,
    texts: &[String],
) -> Result<PoolingResponse> {
    let inputs = with_prompt(&pooling, (None, &[]), texts.iter().cloned().map(text).collect())?;
    pooling.run(engine, inputs).await
}

async fn entities<T: Serialize + 'static>(
    engine: &Engine,
    (pooling, texts): (PoolingRequest, Vec<String>),
    shape: fn(Vec<Vec<Entity>>) -> T,
) -> Result<Response> {
    let classifier = pooling.classifier()?;
    let answers = run(engine, pooling, &texts).await?;
    let entities = move |(mut output, word): (PoolingOutput, String)| {
        if classifier.is_per_token {
            return output.entities(&classifier.labels);
        }
        let best = argmax(&output.values);
        activate(classifier.activation(), &mut output.values);
        let (entity_group, score) = (classifier.labels[best].clone(), output.values[best]);
        vec![Entity { entity_group, score, start: 0, end: word.chars().count(), word }]
    };
    let build =
        move |outputs: Vec<_>| shape(outputs.into_iter().zip(texts).map(entities).collect());
    respond(engine, answers, build).await
}
