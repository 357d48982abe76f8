//! Preempts requests when KV blocks or batch slots run out. A preempted request is recomputed.
//!
//! The victim belongs to the tenant that holds the most for its weight. Of that tenant's requests
//! with the highest `priority` value, it is the youngest of the adapter that holds the most. "Most"
//! counts requests if slots are short. If blocks are, it is the holder's largest fraction of any
//! cache group.
//!
//! If a running request finds no block, the victim is recomputed before any new request of its
//! adapter starts. The adapter stays resident.
//!
//! If a new request finds no room, it preempts the requests of other tenants or adapters. It never
//! preempts a tenant's oldest request, nor the oldest of another adapter of its own tenant, so each
//! makes progress. If its own adapter is already running, it must leave the other with at least as
//! much as it then has itself. Within its own tenant, it may also preempt every request that runs
//! later by its priority, and none that runs sooner.

use super::Batch;
use super::request_state::RequestState;
use crate::kv_cache::BlockTable;
use crate::request::QueueKey;
use std::collections::BTreeMap;

/// What one running request uses of the batch.
struct RequestUsage {
    /// Its index among the running requests.
    index: usize,
    queue_key: QueueKey,
    weight: f64,
    /// Its number of blocks in each cache group.
    blocks: Vec<usize>,
}

/// The requests of one tenant or adapter, oldest first.
type Holding<'a> = Vec<&'a RequestUsage>;

impl Batch {
    /// Returns whether the running requests together need more blocks than are available.
    pub(super) fn lacks_kv_blocks(&self) -> bool {
        let mut missing = vec![0; self.config.kv_cache.groups.len()];
        for req in &self.running {
            for (sum, count) in missing.iter_mut().zip(req.missing_blocks()) {
                *sum += count;
            }
        }
        missing.into_iter().zip(self.kv_cache.available()).any(|(missing, left)| missing > left)
    }

    /// Gives each request that may run the blocks that it needs to continue, and preempts requests
    /// if there are too few.
    pub(super) fn allocate_for_running(&mut self, may_run: impl Fn(&RequestState) -> bool) {
        let needs_blocks = |req: &RequestState| may_run(req) && req.missing_blocks().any(|n| n > 0);
        while let Some(req) = self.running.iter_mut().find(|req| needs_blocks(req)) {
            let length = req.num_tokens_to_allocate();
            if !self.kv_cache.extend(&mut req.block_table, length) {
                let usages = self.usages();
                let weighted_size = |holding: &Holding| self.weighted_size(holding, true);
                let tenant = largest_holding(&usages, |key| key.tenant, weighted_size);
                let victim = tenant.map(|holding| next_to_preempt(&holding, weighted_size).index);
                // If no tenant has a request to spare, the last to arrive yields. The last to be
                // admitted could be the same request every time.
                let newest = || {
                    usages
                        .iter()
                        .map(|usage| usage.index)
                        .max_by_key(|index| self.running[*index].job.id)
                };
                self.preempt(victim.or_else(newest).unwrap_or(self.running.len() - 1));
            }
        }
    }

    /// Makes room for a new request of `length` tokens, of which `prefix_hit` are cached. It
    /// preempts enough requests or none, and returns whether there is room.
    pub(super) fn make_room(
        &mut self,
        queue_key: QueueKey,
        weight: f64,
        prefix_hit: &BlockTable,
        length: usize,
    ) -> bool {
        // There are never more running requests than a step has tokens.
        let has_slot = self.running.len() < self.config.max_num_batched_tokens;
        let mut shortfall = self.kv_cache.shortfall(prefix_hit, length);
        if has_slot && !shortfall.remains() {
            return true;
        }
        let blocks = prefix_hit.missing(length).enumerate();
        let blocks =
            blocks.map(|(group, missing)| missing + prefix_hit.held(group).count()).collect();
        let new = RequestUsage { index: self.running.len(), queue_key, weight, blocks };
        let mut usages = self.usages();
        let mut victims = Vec::new();
        while victims.is_empty() || shortfall.remains() {
            let lacks_blocks = shortfall.remains();
            let weighted_size = |holding: &Holding| self.weighted_size(holding, lacks_blocks);
            let Some(victim) = choose_victim(&usages, &new, weighted_size) else { return false };
            usages.retain(|usage| usage.index != victim);
            victims.push(victim);
            shortfall.subtract_freed(&self.running[victim].block_table);
        }
        if !self.in_flight.is_empty() {
            self.awaits_preemption = true;
            return false;
        }
        victims.sort_unstable();
        for index in victims.into_iter().rev() {
            self.preempt(index);
        }
        true
    }

    fn usages(&self) -> Vec<RequestUsage> {
        let groups = 0..self.config.kv_cache.groups.len();
        let usage = |(index, req): (usize, &RequestState)| RequestUsage {
            index,
            queue_key: req.queue_key(),
            weight: req.job.request.share.weight,
            blocks: groups.clone().map(|group| req.block_table.held(group).count()).collect(),
        };
        self.running.iter().enumerate().filter(|(_, req)| !req.has_ended).map(usage).collect()
    }

    /// Returns a holder's blocks or its number of requests, divided by its weight.
    fn weighted_size(&self, holding: &Holding, in_blocks: bool) -> f64 {
        let groups = 0..self.config.kv_cache.groups.len();
        let blocks = groups.map(|group| holding.iter().map(|usage| usage.blocks[group]).sum());
        let size =
            if in_blocks { self.kv_cache.largest_fraction(blocks) } else { holding.len() as f64 };
        size / holding.last().map_or(1.0, |usage| usage.weight)
    }

    pub(super) fn preempt(&mut self, index: usize) {
        let req = self.running.remove(index);
        if req.last_step > 0 {
            self.finished_request_ids.push(req.job.id);
        }
        self.kv_cache.release(req.block_table);
        self.preempted.push_front(req.job);
    }
}

/// Chooses the request that a new one preempts: another tenant's, or else one of its own tenant's
/// that runs later by its priority, or else another adapter's.
///
/// A tenant or adapter with nothing running may preempt any that has several requests. Otherwise it
/// must not end up with more than the other keeps, or the two would preempt each other for ever.
fn choose_victim<'a>(
    usages: &'a [RequestUsage],
    new: &'a RequestUsage,
    weighted_size: impl Fn(&Holding) -> f64 + Copy,
) -> Option<usize> {
    let preempt_if_fair = |mut newcomer: Holding<'a>, mut incumbent: Holding| {
        let victim = next_to_preempt(&incumbent, weighted_size).index;
        incumbent.retain(|usage| usage.index != victim);
        let is_first = newcomer.is_empty();
        newcomer.push(new);
        (is_first || weighted_size(&incumbent) >= weighted_size(&newcomer)).then_some(victim)
    };
    let (tenant, others): (Holding, Holding) =
        usages.iter().partition(|usage| usage.queue_key.tenant == new.queue_key.tenant);
    let other_tenant = largest_holding(others, |key| key.tenant, weighted_size);
    if let Some(victim) =
        other_tenant.and_then(|incumbent| preempt_if_fair(tenant.clone(), incumbent))
    {
        return Some(victim);
    }
    let priority = new.queue_key.priority;
    if tenant.iter().any(|usage| usage.queue_key.priority > priority) {
        return Some(next_to_preempt(&tenant, weighted_size).index);
    }
    let equals = tenant.into_iter().filter(|usage| usage.queue_key.priority == priority);
    let (adapter, siblings): (Holding, Holding) =
        equals.partition(|usage| usage.queue_key == new.queue_key);
    preempt_if_fair(adapter, largest_holding(siblings, |key| key, weighted_size)?)
}

/// Of a tenant's requests that run last by their priority, returns the youngest of the largest
/// adapter, or the youngest of all if each adapter has only one.
fn next_to_preempt<'a>(
    holding: &Holding<'a>,
    weighted_size: impl Fn(&Holding) -> f64,
) -> &'a RequestUsage {
    let last_priority = holding.iter().map(|usage| usage.queue_key.priority).max();
    let mut last = holding.clone();
    last.retain(|usage| Some(usage.queue_key.priority) == last_priority);
    let usages = largest_holding(last.iter().copied(), |key| key, weighted_size).unwrap_or(last);
    usages[usages.len() - 1]
}

/// Groups requests by `holder`, and returns the largest group that has a request to spare.
fn largest_holding<'a, K: Ord>(
    usages: impl IntoIterator<Item = &'a RequestUsage>,
    holder: impl Fn(QueueKey) -> K,
    weighted_size: impl Fn(&Holding) -> f64,
) -> Option<Holding<'a>> {
    let mut holdings = BTreeMap::<K, Holding>::new();
    for usage in usages {
        holdings.entry(holder(usage.queue_key)).or_default().push(usage);
    }
    let with_spare = holdings
        .into_values()
        .filter(|holding| holding.len() > 1)
        .map(|holding| (weighted_size(&holding), holding));
    with_spare.max_by(|(a, _), (b, _)| a.total_cmp(b)).map(|(_, holding)| holding)
}
