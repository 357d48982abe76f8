//! Computes tenants' weighted shares of a step's tokens and of the pool.

use crate::adapters::{AdapterManager, Group};
use crate::{AdapterHandle, SchedulerConfig};
use lorabay_types::TenantId;
use std::collections::HashMap;

/// The fractional parts of its multiples are spread evenly between 0 and 1.
const GOLDEN_RATIO: f64 = 0.618_033_988_749_895;

#[derive(Clone, Copy, Debug)]
pub struct TenantShare {
    pub tenant: TenantId,
    /// The tenant's weight, which is above 0.
    pub weight: f64,
}

impl Default for TenantShare {
    fn default() -> Self {
        Self { tenant: TenantId::OPERATOR, weight: 1.0 }
    }
}

pub(super) struct TokenDemand {
    pub weight: f64,
    /// It gets at least this many tokens, while any are left.
    pub min_tokens: usize,
}

/// Divides all of `tokens` by weight. The rounding changes with the step number, and so evens out
/// over time without any record of debts.
pub(super) fn allot(tokens: usize, demands: &[TokenDemand], step: u64) -> Vec<usize> {
    let phase = (step as f64 * GOLDEN_RATIO).fract();
    let total_weight: f64 = demands.iter().map(|demand| demand.weight).sum();
    let mut parts = Vec::with_capacity(demands.len());
    let mut cumulative_weight = 0.0;
    let mut allotted = 0;
    for demand in demands {
        cumulative_weight += demand.weight;
        let fair_end = (tokens as f64 * (cumulative_weight / total_weight) + phase) as usize;
        let end = fair_end.max(allotted + demand.min_tokens).min(tokens);
        parts.push(end - allotted);
        allotted = end;
    }
    parts
}

/// Returns each tenant's fraction of the pool's bytes or slots, whichever is larger, divided by its
/// weight.
pub(super) fn pool_usage_by_tenant(
    config: &SchedulerConfig,
    adapters: &AdapterManager,
    user: impl Fn(AdapterHandle) -> Option<TenantShare>,
) -> HashMap<TenantId, f64> {
    #[derive(Default)]
    struct WeightedUsage {
        bytes: f64,
        slots: f64,
    }
    let mut usages = HashMap::<_, WeightedUsage>::new();
    for handle in adapters.table.members(Group::Pool) {
        let adapter = &adapters.table[handle];
        if let Some(TenantShare { tenant, weight }) = user(handle).filter(|_| !adapter.is_pinned) {
            let usage = usages.entry(tenant).or_default();
            usage.bytes += adapter.bytes() as f64 / config.pool_bytes as f64 / weight;
            usage.slots += 1.0 / config.max_active_adapters as f64 / weight;
        }
    }
    usages.into_iter().map(|(tenant, usage)| (tenant, usage.bytes.max(usage.slots))).collect()
}

#[test]
fn rounding_evens_out() {
    let mut sums = [0; 3];
    for step in 0..1000 {
        let demands = [1.0, 6.0, 3.0].map(|weight| TokenDemand { weight, min_tokens: 0 });
        let parts = allot(2, &demands, step);
        assert_eq!(parts.iter().sum::<usize>(), 2);
        sums.iter_mut().zip(parts).for_each(|(sum, part)| *sum += part);
    }
    assert!(
        sums.iter().zip([200, 1200, 600]).all(|(sum, due)| sum.abs_diff(due) < due / 10),
        "{sums:?}"
    );
}
