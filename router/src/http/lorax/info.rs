//! LoRAX's `/startup` and `/info`.

use crate::http::errors::LoraxError;
use axum::extract::State;
use axum::{Extension, Json};
use lorabay_engine::{
    AdapterSelector, Engine, GenerateRequest, PoolingInput, PoolingOptions, Prompt,
};
use lorabay_types::Caller;
use lorabay_types::proto::tasks::Pooled;
use serde::Serialize;
use std::sync::Arc;
use utoipa::ToSchema;

/// Checks that the base model works, by running it on one token.
#[utoipa::path(get, path = "/startup", tag = "Status", responses((status = 200), (status = 429, body = LoraxError), (status = 500, body = LoraxError)))]
pub async fn startup(
    State(engine): State<Arc<Engine>>,
    Extension(Caller { tenant, .. }): Extension<Caller>,
) -> Result<(), LoraxError> {
    let selector = AdapterSelector { tenant, ..AdapterSelector::default() };
    if !engine.info().tasks.generates {
        let request = engine.prepare_pooling(selector, 1, PoolingOptions::default()).await?;
        engine.pool(request, vec![PoolingInput::Tokens(vec![0])]).await?;
        return Ok(());
    }
    let request = GenerateRequest {
        selector,
        prompts: vec![Prompt::Tokens(vec![0])],
        n: 1,
        max_new_tokens: Some(1),
        skip_special_tokens: true,
        ..GenerateRequest::default()
    };
    engine.generate(request).await?.collect().await?;
    Ok(())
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
    /// A quantised checkpoint's `quant_method`, or the method of `--quantize`.
    quantization: Option<String>,
    /// The size of one shard's weights.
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
    /// What is wrong with the `--tenants` file at present. Only the admin sees this.
    #[serde(skip_serializing_if = "Option::is_none")]
    tenants_file_error: Option<String>,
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

/// Describes the model and the server's limits.
#[utoipa::path(get, path = "/info", tag = "Status", responses((status = 200, body = Info)))]
pub async fn info(
    State(engine): State<Arc<Engine>>,
    Extension(caller): Extension<Caller>,
) -> Json<Info> {
    let config = engine.config();
    let shard = &engine.info().shard;
    Json(Info {
        model_id: config.model_id.clone(),
        served_model_name: config.served_model_name.clone(),
        model_sha: shard.model_sha.clone(),
        model_impl: shard.model_impl.clone(),
        model_dtype: format!("torch.{}", shard.dtype),
        quantization: shard.quantization.clone(),
        weight_bytes: shard.weight_bytes,
        model_device_type: shard.device.clone(),
        model_pipeline_tag: match &engine.info().tasks.pooled {
            _ if shard.vision.is_some() => "image-text-to-text",
            _ if engine.info().tasks.generates => "text-generation",
            Some(Pooled::Classifier(classifier)) if classifier.is_per_token => {
                "token-classification"
            }
            Some(Pooled::Classifier(_)) => "text-classification",
            _ => "feature-extraction",
        },
        kernels: shard.kernels.clone(),
        threads: shard.threads,
        vocab_size: engine.info().text_processor.vocab_size,
        max_concurrent_requests: config.limits.max_concurrent_requests,
        max_best_of: config.limits.max_best_of,
        max_stop_sequences: config.limits.max_lorax_stop_sequences(),
        max_input_length: engine.info().max_input_length,
        max_total_tokens: shard.max_total_tokens,
        max_batch_prefill_tokens: shard.max_num_batched_tokens as usize,
        max_batch_total_tokens: engine.info().kv_cache.capacity_tokens(),
        max_active_adapters: config.adapters.max_active_adapters,
        version: env!("CARGO_PKG_VERSION"),
        tenants_file_error: config.access.tenants.file_error().filter(|_| caller.has_full_view),
        eager_prefill: true,
        ..Info::default()
    })
}
