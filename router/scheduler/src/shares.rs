//! What tenants are due, by their weights.

use crate::adapters::{Adapters, Group};
use crate::{AdapterHandle, SchedulerConfig};
use lorabay_types::TenantId;
use std::collections::HashMap;

const GOLDEN_RATIO: f64 = 0.618_033_988_749_895;

#[derive(Clone, Copy, Debug)]
pub struct TenantShare {
    pub tenant: TenantId,
    /// Above 0.
    pub weight: f64,
}

impl Default for TenantShare {
    fn default() -> Self {
        Self { tenant: TenantId::OPERATOR, weight: 1.0 }
    }
}

/// Divides all of `tokens` between claims, each a weight and the least that it gets while any are
/// left. The rounding changes with the step, and so evens out without a record of debts.
pub(super) fn allot(tokens: usize, claims: &[(f64, usize)], step: u64) -> Vec<usize> {
    let phase = (step as f64 * GOLDEN_RATIO).fract();
    let total: f64 = claims.iter().map(|(weight, _)| weight).sum();
    let (mut weights, mut given) = (0.0, 0);
    let allot_next = |(weight, least): &(f64, usize)| {
        weights += weight;
        let end =
            ((tokens as f64 * (weights / total) + phase) as usize).max(given + least).min(tokens);
        end - std::mem::replace(&mut given, end)
    };
    claims.iter().map(allot_next).collect()
}

/// For each tenant, the part of the pool's bytes or slots that it uses, over its weight.
pub(super) fn of_pool(
    limits: &SchedulerConfig,
    adapters: &Adapters,
    user: impl Fn(AdapterHandle) -> Option<TenantShare>,
) -> HashMap<TenantId, f64> {
    let mut parts = HashMap::<_, (f64, f64)>::new();
    for handle in adapters.all.members(Group::Pool) {
        let adapter = &adapters.all[handle];
        if let Some(TenantShare { tenant, weight }) = user(handle).filter(|_| !adapter.is_pinned) {
            let (bytes, slots) = parts.entry(tenant).or_default();
            *bytes += adapter.bytes() as f64 / limits.pool_bytes as f64 / weight;
            *slots += 1.0 / limits.max_active_adapters as f64 / weight;
        }
    }
    parts.into_iter().map(|(tenant, (bytes, slots))| (tenant, bytes.max(slots))).collect()
}

#[test]
fn rounding_evens_out() {
    let mut sums = [0; 3];
    for step in 0..1000 {
        let parts = allot(2, &[(1.0, 0), (6.0, 0), (3.0, 0)], step);
        assert_eq!(parts.iter().sum::<usize>(), 2);
        sums.iter_mut().zip(parts).for_each(|(sum, part)| *sum += part);
    }
    assert!(
        sums.iter().zip([200, 1200, 600]).all(|(sum, due)| sum.abs_diff(due) < due / 10),
        "{sums:?}"
    );
}
