//! Divides a step's tokens among the tenants by weight. What one leaves unused is divided again.
//! Without tenants, the operator is the only one.

use super::{AdmissionContext, Batch};
use crate::RequestId;
use crate::shares::{TokenDemand, allot};
use lorabay_types::{Priority, TenantId, TenantShare};
use std::collections::BTreeMap;

/// A tenant that has work for this step.
pub(super) struct TenantClaim {
    pub share: TenantShare,
    pub may_admit: bool,
    /// A request of this priority found no room, so none that runs later may take any.
    pub blocked_priority: Option<Priority>,
    num_running: usize,
    oldest: RequestId,
}

impl Batch {
    /// Sets each request's `num_scheduled_tokens`, and admits new requests if `may_admit`.
    pub(super) fn share_among_tenants(
        &mut self,
        context: &mut AdmissionContext,
        mut may_admit: bool,
    ) {
        let mut claims = self.claims(context);
        self.turns.retain(|tenant, _| claims.iter().any(|claim| claim.share.tenant == *tenant));
        let mut is_first_round = true;
        while !claims.is_empty() && self.remaining_budget() > 0 {
            // A tenant with no running request gets at least one token. Rounding could otherwise
            // deny it admission in every step that has room.
            let demand = |claim: &TenantClaim| TokenDemand {
                weight: claim.share.weight,
                min_tokens: usize::from(is_first_round && claim.num_running == 0),
            };
            let demands = Vec::from_iter(claims.iter().map(demand));
            let mut parts = allot(self.remaining_budget(), &demands, self.steps_sent).into_iter();
            claims.retain_mut(|claim| {
                let Some(tokens @ 1..) = parts.next() else { return true };
                claim.may_admit &= may_admit;
                let unused = self.share_among_adapters(claim, tokens, context);
                // Later tenants must leave room for one that has no running request.
                may_admit &=
                    claim.may_admit || self.running_of(claim.share.tenant).next().is_some();
                unused == 0
            });
            is_first_round = false;
        }
    }

    /// Returns the tenants that have work. Those with the fewest running requests for their weight
    /// come first, and so get the free room. Equals take turns.
    fn claims(&self, context: &AdmissionContext) -> Vec<TenantClaim> {
        let mut claims = BTreeMap::<TenantId, TenantClaim>::new();
        let running = self.running.iter().map(|req| (&req.job, 1));
        let waiting = self.candidates(context, None).map(|job| (job, 0));
        for (job, num_running) in running.chain(waiting) {
            let share = job.request.share;
            let claim = claims.entry(share.tenant).or_insert(TenantClaim {
                share,
                may_admit: true,
                blocked_priority: None,
                num_running: 0,
                oldest: job.id,
            });
            claim.share = share;
            claim.num_running += num_running;
            claim.oldest = claim.oldest.min(job.id);
        }
        let load = |claim: &TenantClaim| claim.num_running as f64 / claim.share.weight;
        let mut claims = Vec::from_iter(claims.into_values());
        let seniority =
            |claim: &TenantClaim| (self.last_admitted.get(&claim.share.tenant), claim.oldest);
        claims.sort_by(|a, b| load(a).total_cmp(&load(b)).then(seniority(a).cmp(&seniority(b))));
        claims
    }

    /// Returns the step's tokens that are not yet scheduled.
    pub(super) fn remaining_budget(&self) -> usize {
        let num_scheduled = self.running.iter().map(|req| req.num_scheduled_tokens).sum();
        self.step_budget.saturating_sub(num_scheduled)
    }
}
