//! Divides a tenant's tokens among its adapters. The base model counts as one of them.
//!
//! Half of the tokens are reserved for decodes, so that long prompts cannot stall streams. The
//! adapters share that half evenly, and each is guaranteed at least one decode.
//!
//! The rest goes by deficit round robin, in turns of one step's tokens, which gives a prompt whole
//! chunks. A turn goes to the adapter's further decodes, then to its unfinished prompts, and then
//! to its new requests.
//!
//! Priority comes before all of that: the reserved decodes go to the lowest `priority` first, and
//! only adapters of equal priority take turns.
//!
//! Behind any flood on one adapter, another resident adapter's request therefore starts within 2
//! steps, or 5 with two steps in flight. Its prompt then gets at least a third of the tokens, and
//! its decodes miss no step. This needs a KV cache that holds the request beside one of the
//! flood's, with two recurrent states for each. `tests/fairness.rs` asserts the bound.

use super::request_state::RequestState;
use super::tenants::TenantClaim;
use super::{AdmissionContext, Batch};
use crate::request::{Job, QueueKey};
use lorabay_types::TenantId;
use std::collections::{HashMap, HashSet};

/// An adapter's place in the round robin.
pub struct Turn {
    queue_key: QueueKey,
    /// The tokens that it has used of this turn, which lasts for one step's budget.
    spent: usize,
}

impl Batch {
    /// Schedules up to `tokens` more tokens for a tenant, and returns how many of them are unused.
    pub(super) fn share_among_adapters(
        &mut self,
        claim: &mut TenantClaim,
        tokens: usize,
        context: &mut AdmissionContext,
    ) -> usize {
        let tenant = claim.share.tenant;
        let quantum = self.step_budget;
        let scheduled = |batch: &Self| {
            batch.running_of(tenant).map(|req| req.num_scheduled_tokens).sum::<usize>()
        };
        let limit = scheduled(self) + tokens;
        let remaining = |batch: &Self| limit - scheduled(batch);
        let decodes = self.schedule_guaranteed_decodes(tenant, tokens);
        let mut turns = self.update_turns(tenant, &decodes, context);
        let mut index = 0;
        let mut budget = remaining(self);
        while let Some(turn) = turns.get_mut(index).filter(|_| budget > 0) {
            if turn.spent >= quantum {
                turn.spent -= quantum;
                let priority = turn.queue_key.priority;
                let end = turns.partition_point(|turn| turn.queue_key.priority <= priority);
                turns[index..end].rotate_left(1);
                continue;
            }
            let queue_key = turn.queue_key;
            turn.spent += self.schedule_running(queue_key, budget);
            while claim.may_admit
                && claim.blocked_priority.is_none_or(|blocked| queue_key.priority <= blocked)
                && remaining(self) > 0
                && let Some(job) = self.candidate(queue_key, context)
            {
                if job.crash_count.is_quarantined() || !self.admit(queue_key, context) {
                    // Later adapters must leave room for one that has no running request, or small
                    // requests would starve a large one.
                    claim.may_admit = self.running.iter().any(|req| req.queue_key() == queue_key);
                    claim.blocked_priority = Some(queue_key.priority);
                    break;
                }
                turn.spent += self.schedule_running(queue_key, remaining(self));
            }
            index += 1;
            budget = remaining(self);
        }
        self.turns.insert(tenant, turns);
        budget
    }

    pub(super) fn running_of(&self, tenant: TenantId) -> impl Iterator<Item = &RequestState> {
        self.running.iter().filter(move |req| req.queue_key().tenant == tenant)
    }

    /// Schedules the guaranteed decodes: one for each adapter, then a second for each, and so on.
    /// Those that have waited longest come first. Returns how many each adapter got.
    fn schedule_guaranteed_decodes(
        &mut self,
        tenant: TenantId,
        tokens: usize,
    ) -> HashMap<QueueKey, usize> {
        let tenant_requests =
            self.running.iter_mut().filter(|req| req.queue_key().tenant == tenant);
        let mut decodes: Vec<_> = tenant_requests
            .filter(|req| req.num_scheduled_tokens == 0 && req.token_demand() == 1)
            .collect();
        decodes.sort_by_key(|req| req.last_step);
        let mut counts = HashMap::<_, usize>::new();
        let mut ranked = Vec::with_capacity(decodes.len());
        for req in decodes {
            let count = counts.entry(req.queue_key()).or_default();
            ranked.push((*count, req));
            *count += 1;
        }
        ranked.sort_by_key(|(rank, req)| (req.queue_key().priority, *rank));
        let num_adapters = HashSet::<_>::from_iter(counts.keys().map(|key| key.adapter)).len();
        let mut scheduled = HashMap::new();
        for (_, req) in ranked.into_iter().take(num_adapters.clamp(tokens / 2, tokens)) {
            req.num_scheduled_tokens = 1;
            *scheduled.entry(req.queue_key()).or_default() += 1;
        }
        scheduled
    }

    /// Updates a tenant's round robin. Adapters that want no more tokens leave it, and new ones
    /// join at the end of their priority.
    fn update_turns(
        &mut self,
        tenant: TenantId,
        decodes: &HashMap<QueueKey, usize>,
        context: &AdmissionContext,
    ) -> Vec<Turn> {
        let mut turns = self.turns.remove(&tenant).unwrap_or_default();
        let unfinished =
            self.running_of(tenant).filter(|req| req.num_scheduled_tokens < req.token_demand());
        let waiting = self.candidates(context, Some(tenant)).map(Job::queue_key);
        let wanting: Vec<_> = unfinished.map(RequestState::queue_key).chain(waiting).collect();
        let mut unlisted: HashSet<_> = wanting.iter().copied().collect();
        turns.retain(|turn| unlisted.remove(&turn.queue_key));
        let joining = wanting.into_iter().filter(|queue_key| unlisted.remove(queue_key));
        turns.extend(joining.map(|queue_key| Turn { queue_key, spent: 0 }));
        turns.sort_by_key(|turn| turn.queue_key.priority);
        // Decodes count too, but cost an adapter no more than two turns.
        for turn in &mut turns {
            let spent = turn.spent + decodes.get(&turn.queue_key).unwrap_or(&0);
            turn.spent = spent.min(2 * self.step_budget);
        }
        turns
    }

    /// Schedules an adapter's remaining decodes and then its prefills, oldest first. Returns the
    /// tokens used.
    fn schedule_running(&mut self, queue_key: QueueKey, budget: usize) -> usize {
        let running = self.running.iter_mut().filter(|req| {
            req.queue_key() == queue_key && req.num_scheduled_tokens < req.token_demand()
        });
        let mut running: Vec<_> = running.collect();
        running.sort_by_key(|req| if req.token_demand() == 1 { req.last_step } else { u64::MAX });
        let mut spent = 0;
        for req in running {
            let extra = (req.token_demand() - req.num_scheduled_tokens).min(budget - spent);
            req.num_scheduled_tokens += extra;
            spent += extra;
        }
        spent
    }
}
