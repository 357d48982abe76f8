//! Divides a step's tokens between tenants, by weight. What one leaves is divided again.

use super::{Batch, Entrance};
use crate::RequestId;
use crate::shares::{TenantShare, allot};
use lorabay_types::TenantId;
use std::collections::BTreeMap;

/// A tenant that has work for this step.
pub(super) struct Claim {
    pub share: TenantShare,
    pub may_admit: bool,
    rows: usize,
    oldest: RequestId,
}

impl Batch {
    /// Sets each row's `planned`, and adds rows while `may_admit`.
    pub(super) fn share_step(&mut self, entrance: &mut Entrance, mut may_admit: bool) {
        let mut claims = self.claims(entrance);
        self.turns.retain(|tenant, _| claims.iter().any(|claim| claim.share.tenant == *tenant));
        let mut is_first_round = true;
        while !claims.is_empty() && self.budget() > 0 {
            // A tenant without a row always gets to try, or it could miss each moment with room.
            let least = |claim: &Claim| usize::from(is_first_round && claim.rows == 0);
            let weights =
                Vec::from_iter(claims.iter().map(|claim| (claim.share.weight, least(claim))));
            let mut parts = allot(self.budget(), &weights, self.steps_sent).into_iter();
            claims.retain_mut(|claim| {
                let Some(tokens @ 1..) = parts.next() else { return true };
                claim.may_admit &= may_admit;
                let left = self.share_among_adapters(claim, tokens, entrance);
                // Those behind must leave room for a tenant that has no row.
                may_admit &= claim.may_admit || self.rows_of(claim.share.tenant).next().is_some();
                left == 0
            });
            is_first_round = false;
        }
    }

    /// Those with the fewest rows for their weight come first, and so get the room that is free.
    /// Equals take turns.
    fn claims(&self, entrance: &Entrance) -> Vec<Claim> {
        let mut claims = BTreeMap::<TenantId, Claim>::new();
        let running = self.rows.iter().map(|row| (&row.job, 1));
        for (job, rows) in running.chain(self.candidates(entrance, None).map(|job| (job, 0))) {
            let (share, oldest) = (job.request.share, job.id);
            let claim = claims.entry(share.tenant).or_insert(Claim {
                share,
                may_admit: true,
                rows: 0,
                oldest,
            });
            (claim.share, claim.rows, claim.oldest) =
                (share, claim.rows + rows, claim.oldest.min(oldest));
        }
        let size = |claim: &Claim| claim.rows as f64 / claim.share.weight;
        let mut claims = Vec::from_iter(claims.into_values());
        let wait = |claim: &Claim| (self.last_admitted.get(&claim.share.tenant), claim.oldest);
        claims.sort_by(|one, other| {
            size(one).total_cmp(&size(other)).then(wait(one).cmp(&wait(other)))
        });
        claims
    }

    pub(super) fn budget(&self) -> usize {
        self.limits.max_num_batched_tokens - self.rows.iter().map(|row| row.planned).sum::<usize>()
    }
}
