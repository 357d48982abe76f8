//! Reports the vLLM gauges that the Gateway API Inference Extension's endpoint picker routes by.

use super::{ServerInfo, gauge};
use lorabay_scheduler::{AdapterState, AdapterStatus, SchedulerStats, TierStatus};
use lorabay_types::unix_time;
use prometheus::Registry;
use std::collections::BTreeSet;

pub fn report(
    registry: &Registry,
    server: &ServerInfo,
    stats: &SchedulerStats,
) -> prometheus::Result<()> {
    let set = |name, help, labels: &[(&str, String)], value: f64| {
        let (names, values): (Vec<_>, Vec<_>) = labels.iter().cloned().unzip();
        gauge(registry, name, help, &names).map(|gauge| gauge.with_label_values(&values).set(value))
    };
    let status = &stats.status;
    let model = [("model_name", server.model_name.clone())];
    set("vllm:num_requests_waiting", "Requests that wait.", &model, stats.num_waiting as f64)?;
    set("vllm:num_requests_running", "Requests in the batch.", &model, stats.num_running as f64)?;
    for name in ["vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"] {
        set(name, "The share of the KV cache in use, from 0 to 1.", &model, stats.kv_cache_usage)?;
    }
    let cache = [
        ("block_size", server.kv_cache.block_size.to_string()),
        ("kv_cache_size_tokens", server.kv_cache.capacity_tokens().to_string()),
        ("num_gpu_blocks", server.kv_cache.num_blocks().to_string()),
    ];
    set("vllm:cache_config_info", "The shape of the KV cache.", &cache, 1.0)?;

    let running = adapter_ids(status, is_resident);
    let waiting = &adapter_ids(status, |adapter| adapter.queued > 0) - &running;
    let max_lora = running.len() + num_free_slots(status, server.max_active_adapters);
    // The legacy parser skips a series with two empty lists, and would keep its stale ones.
    let is_empty = running.is_empty() && waiting.is_empty();
    let join = |names: BTreeSet<&str>| Vec::from_iter(names).join(",");
    let adapters = [
        ("max_lora", max_lora.to_string()),
        ("running_lora_adapters", join(running)),
        ("waiting_lora_adapters", if is_empty { ",".into() } else { join(waiting) }),
    ];
    set(
        "vllm:lora_requests_info",
        "Resident and awaited adapters.",
        &adapters,
        unix_time().as_secs_f64(),
    )
}

fn is_resident(adapter: &AdapterStatus) -> bool {
    matches!(adapter.state, AdapterState::Resident | AdapterState::Draining)
}

/// Returns the ids of the matching adapters. It skips an id with a comma, which the label's list
/// cannot escape, and which would read as several adapters.
fn adapter_ids(status: &TierStatus, filter: impl Fn(&AdapterStatus) -> bool) -> BTreeSet<&str> {
    let listed =
        status.adapters.iter().filter(|adapter| filter(adapter) && !adapter.id.contains(','));
    listed.map(|adapter| &*adapter.id).collect()
}

/// Estimates how many more adapters of the mean size would fit beside the resident ones.
fn num_free_slots(status: &TierStatus, max_active_adapters: usize) -> usize {
    let sizes = status.adapters.iter().map(|adapter| adapter.bytes).filter(|bytes| *bytes > 0);
    let mean_size = sizes.clone().sum::<u64>() / sizes.count().max(1) as u64;
    let residents = status.adapters.iter().filter(|adapter| is_resident(adapter));
    let free_bytes = status.budget_bytes.saturating_sub(status.used_bytes);
    let slots = max_active_adapters.saturating_sub(residents.count());
    free_bytes.checked_div(mean_size).map_or(slots, |count| slots.min(count as usize))
}
