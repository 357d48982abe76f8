//! Reports lorabay's own gauges, for the tiers and for individual adapters.

use super::gauge;
use lorabay_scheduler::{AdapterState, TierStatus};
use prometheus::Registry;
use std::cmp::Reverse;

/// Only this many of the busiest adapters get series, which bounds the cardinality.
pub const MAX_ADAPTERS_IN_METRICS: usize = 100;

pub fn report(
    registry: &Registry,
    status: &TierStatus,
    has_tenants: bool,
) -> prometheus::Result<()> {
    let used =
        gauge(registry, "lorabay_tier_used_bytes", "Bytes of adapters in a tier.", &["tier"])?;
    let budget = gauge(registry, "lorabay_tier_budget_bytes", "The limit of a tier.", &["tier"])?;
    for (tier, used_bytes, budget_bytes) in [
        ("pool", status.used_bytes, status.budget_bytes),
        ("host", status.host_used_bytes, status.host_budget_bytes),
        ("disk", status.disk_used_bytes, status.disk_budget_bytes),
    ] {
        used.with_label_values(&[tier]).set(used_bytes as f64);
        budget.with_label_values(&[tier]).set(budget_bytes as f64);
    }

    let labels = &["adapter", "version", "tenant"][..if has_tenants { 3 } else { 2 }];
    let bytes = gauge(
        registry,
        "lorabay_adapter_bytes",
        "An adapter's size, by its state.",
        &[labels, &["state"]].concat(),
    )?;
    let queued =
        gauge(registry, "lorabay_adapter_requests_queued", "Waiting for an adapter.", labels)?;
    let running =
        gauge(registry, "lorabay_adapter_requests_running", "Running on an adapter.", labels)?;
    let mut adapters: Vec<_> =
        status.adapters.iter().filter(|adapter| adapter.state != AdapterState::Failed).collect();
    adapters.sort_by_key(|adapter| Reverse(adapter.queued + adapter.running));
    // Values are summed, as only uploads have numbers that tell the versions of an id apart.
    for adapter in adapters.into_iter().take(MAX_ADAPTERS_IN_METRICS) {
        let state = format!("{:?}", adapter.state).to_lowercase();
        let version = adapter.version.map(|number| number.to_string()).unwrap_or_default();
        let labels = &[&*adapter.id, &version, adapter.tenant.unwrap_or_default()][..labels.len()];
        bytes.with_label_values(&[labels, &[&state]].concat()).add(adapter.bytes as f64);
        queued.with_label_values(labels).add(adapter.queued as f64);
        running.with_label_values(labels).add(adapter.running as f64);
    }
    Ok(())
}
