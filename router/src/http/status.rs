//! The routes that describe the server.

use super::errors::NativeError;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::{Extension, Json};
use lorabay_engine::{
    AdapterSelector, Engine, GenerateRequest, PoolingInput, PoolingOptions, PoolingRequest, Prompt,
    TokenizeOptions,
};
use lorabay_types::proto::tasks::Pooled;
use lorabay_types::{Caller, Error};
use serde::Serialize;
use std::sync::Arc;
use utoipa::ToSchema;

/// Fails while the shards are stuck or restarting, and once the server is stopping.
#[utoipa::path(get, path = "/health", tag = "Status", responses((status = 200), (status = 503, body = NativeError)))]
pub async fn health(State(engine): State<Arc<Engine>>) -> Result<(), NativeError> {
    let health = if engine.limiter.is_closed() {
        Err(Error::shutting_down())
    } else {
        engine.driver.health().await
    };
    health.map_err(|cause| NativeError {
        error: "unhealthy".into(),
        error_type: "healthcheck",
        status: StatusCode::SERVICE_UNAVAILABLE,
        cause,
    })
}

/// The same as /health.
#[utoipa::path(get, path = "/", operation_id = "root_health", tag = "Status", responses((status = 200), (status = 503, body = NativeError)))]
pub async fn root(engine: State<Arc<Engine>>) -> Result<(), NativeError> {
    health(engine).await
}

/// The same as /health.
#[utoipa::path(get, path = "/ping", tag = "Status", responses((status = 200), (status = 503, body = NativeError)))]
pub async fn ping(engine: State<Arc<Engine>>) -> Result<(), NativeError> {
    health(engine).await
}

/// Has the base model compute one token.
#[utoipa::path(get, path = "/startup", tag = "Status", responses((status = 200), (status = 429, body = NativeError), (status = 500, body = NativeError)))]
pub async fn startup(
    State(engine): State<Arc<Engine>>,
    Extension(Caller { tenant, .. }): Extension<Caller>,
) -> Result<(), NativeError> {
    let selector = AdapterSelector { tenant, ..AdapterSelector::default() };
    if !engine.tasks.generates {
        let pooling = PoolingRequest::new(&engine, selector, 1, PoolingOptions::default()).await?;
        return Ok(pooling.run(&engine, vec![PoolingInput::Tokens(vec![0])]).await.map(drop)?);
    }
    let generation = GenerateRequest {
        selector,
        prompts: vec![Prompt::Tokens(vec![0])],
        tokenize_options: TokenizeOptions { add_special_tokens: false, truncate: None },
        n: 1,
        seed: None,
        max_new_tokens: Some(1),
        stopping: Default::default(),
        skip_special_tokens: true,
        sampling_params: Default::default(),
        logit_bias: Default::default(),
        logprobs_params: Default::default(),
        ..Default::default()
    };
    generation.start(&engine).await?.collect().await?;
    Ok(())
}

/// Prometheus's text format. On a server with keys, a request without one gets only totals.
#[utoipa::path(get, path = "/metrics", tag = "Status", responses((status = 200, body = String)))]
pub async fn metrics(
    State(engine): State<Arc<Engine>>,
    Extension(caller): Extension<Caller>,
) -> Result<impl IntoResponse, NativeError> {
    let mut load =
        engine.driver.stats(lorabay_engine::MAX_ADAPTERS_IN_METRICS, caller.viewer()).await?;
    if !engine.config.policy.access.shows_adapters_in_metrics(&caller) {
        load.status.adapters.clear();
    }
    let text = engine.metrics.scrape(&load, caller.viewer())?;
    Ok(([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text))
}

#[derive(Default, Serialize, ToSchema)]
pub struct Info {
    model_id: String,
    served_model_name: String,
    /// The commit of a model from the Hub.
    model_sha: Option<String>,
    /// `native` or `transformers`.
    model_impl: String,
    model_dtype: String,
    /// A quantised checkpoint's `quant_method`, or what `--quantize` made.
    quantization: Option<String>,
    /// What one shard's weights take.
    weight_bytes: u64,
    model_device_type: String,
    model_pipeline_tag: &'static str,
    kernels: String,
    threads: u32,
    vocab_size: u32,
    max_concurrent_requests: usize,
    max_best_of: usize,
    max_stop_sequences: usize,
    max_input_length: usize,
    max_total_tokens: u32,
    max_batch_prefill_tokens: usize,
    max_batch_total_tokens: u64,
    max_active_adapters: usize,
    version: &'static str,
    /// Always true: a new request joins the next step that has room.
    eager_prefill: bool,
    /// This and the fields below are LoRAX's, and are always 0 or null.
    max_waiting_tokens: usize,
    waiting_served_ratio: f32,
    validation_workers: usize,
    sha: Option<String>,
    docker_label: Option<String>,
    request_logger_url: Option<String>,
}

/// The model and the limits.
#[utoipa::path(get, path = "/info", tag = "Status", responses((status = 200, body = Info)))]
pub async fn info(State(engine): State<Arc<Engine>>) -> Json<Info> {
    let (config, shard) = (&engine.config, &engine.shard_info);
    Json(Info {
        model_id: config.model_id.clone(),
        served_model_name: config.served_model_name.clone(),
        model_sha: shard.model_sha.clone(),
        model_impl: shard.model_impl.clone(),
        model_dtype: format!("torch.{}", shard.dtype),
        quantization: shard.quantization.clone(),
        weight_bytes: shard.weight_bytes,
        model_device_type: shard.device.clone(),
        model_pipeline_tag: match &engine.tasks.pooled {
            _ if shard.vision.is_some() => "image-text-to-text",
            _ if engine.tasks.generates => "text-generation",
            Some(Pooled::Classifier(own)) if own.is_per_token => "token-classification",
            Some(Pooled::Classifier(_)) => "text-classification",
            _ => "feature-extraction",
        },
        kernels: shard.kernels.clone(),
        threads: shard.threads,
        vocab_size: engine.text_processor.vocab_size,
        max_concurrent_requests: config.max_concurrent_requests,
        max_best_of: config.policy.max_best_of,
        max_stop_sequences: config.policy.max_stop_sequences,
        max_input_length: engine.max_input_length,
        max_total_tokens: shard.max_total_tokens,
        max_batch_prefill_tokens: shard.max_num_batched_tokens as usize,
        max_batch_total_tokens: engine.kv_cache.capacity_tokens(),
        max_active_adapters: config.max_active_adapters,
        version: env!("CARGO_PKG_VERSION"),
        eager_prefill: true,
        ..Info::default()
    })
}
