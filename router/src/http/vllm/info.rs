//! Describes the server in vLLM's terms, as far as RL trainers need it.

use axum::Json;
use axum::extract::State;
use lorabay_engine::Engine;
use lorabay_engine::config::LogprobsMode;
use serde_json::{Value, json};
use std::sync::Arc;

/// The first release of vLLM that has all the routes which trainers call here.
const VLLM_VERSION: &str = "0.28.0";

/// Returns the parts of vLLM's config that trainers read.
#[utoipa::path(get, path = "/server_info", tag = "Training", responses((status = 200, body = Value)))]
pub async fn server_info(State(engine): State<Arc<Engine>>) -> Json<Value> {
    let config = engine.config();
    let shard = &engine.info().shard;
    let is_raw = config.generation.logprobs_mode == LogprobsMode::Raw;
    Json(json!({"vllm_config": {
        "model_config": {
            "model": config.model_id,
            "served_model_name": config.served_model_name,
            "dtype": format!("torch.{}", shard.dtype),
            "max_model_len": shard.max_total_tokens,
            "logprobs_mode": if is_raw { "raw_logprobs" } else { "processed_logprobs" },
            "return_sampling_mask": !is_raw,
        },
        // Only the adapter pool's size limits the rank.
        "lora_config": {"max_lora_rank": i32::MAX, "max_loras": config.adapters.max_active_adapters},
        "parallel_config": {"data_parallel_size": 1},
        "weight_transfer_config": null,
    }}))
}

/// Returns the version of vLLM that these routes follow, and lorabay's version.
#[utoipa::path(get, path = "/version", tag = "Training", responses((status = 200, body = Value)))]
pub async fn version() -> Json<Value> {
    Json(json!({"version": VLLM_VERSION, "lorabay_version": env!("CARGO_PKG_VERSION")}))
}
