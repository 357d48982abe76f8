//! The gauges by which the endpoint picker of the Gateway API Inference Extension routes.

use super::{ServerInfo, gauge};
use lorabay_scheduler::{AdapterState, AdapterStatus, SchedulerStats, TierStatus};
use lorabay_types::unix_time;
use prometheus::Registry;
use std::collections::BTreeSet;

pub fn report(
    registry: &Registry,
    server: &ServerInfo,
    load: &SchedulerStats,
) -> prometheus::Result<()> {
    let set = |name, help, labels: &[(&str, String)], value: f64| {
        let (names, values): (Vec<_>, Vec<_>) = labels.iter().cloned().unzip();
        gauge(registry, name, help, &names).map(|gauge| gauge.with_label_values(&values).set(value))
    };
    let status = &load.status;
    let model = [("model_name", server.model_name.clone())];
    set("vllm:num_requests_waiting", "Requests that wait.", &model, load.num_waiting as f64)?;
    set("vllm:num_requests_running", "Requests in the batch.", &model, load.num_running as f64)?;
    for name in ["vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"] {
        set(name, "The share of the KV cache in use, from 0 to 1.", &model, load.kv_cache_usage)?;
    }
    let cache = [
        ("block_size", server.kv_cache.block_size.to_string()),
        ("kv_cache_size_tokens", server.kv_cache.capacity_tokens().to_string()),
        ("num_gpu_blocks", server.kv_cache.num_blocks().to_string()),
    ];
    set("vllm:cache_config_info", "The shape of the KV cache.", &cache, 1.0)?;

    let running = names(status, is_resident);
    let waiting = &names(status, |adapter| adapter.queued > 0) - &running;
    let max_lora = running.len() + room(status, server.max_active_adapters);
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

/// The lists have no escape for a comma, so a name with one would read as other adapters.
fn names(status: &TierStatus, filter: impl Fn(&AdapterStatus) -> bool) -> BTreeSet<&str> {
    let listed =
        status.adapters.iter().filter(|adapter| filter(adapter) && !adapter.id.contains(','));
    listed.map(|adapter| &*adapter.id).collect()
}

/// How many adapters of the usual size would fit beside the resident ones.
fn room(status: &TierStatus, max_active: usize) -> usize {
    let sizes = status.adapters.iter().map(|adapter| adapter.bytes).filter(|bytes| *bytes > 0);
    let usual = sizes.clone().sum::<u64>() / sizes.count().max(1) as u64;
    let residents = status.adapters.iter().filter(|adapter| is_resident(adapter));
    let free = status.budget_bytes.saturating_sub(status.used_bytes);
    let slots = max_active.saturating_sub(residents.count());
    free.checked_div(usual).map_or(slots, |count| slots.min(count as usize))
}
