//! Divides a tenant's tokens between its adapters. Decodes are sure of half of them, so that streams
//! keep their pace. The rest goes by deficit round robin, which gives a prompt whole chunks.

use super::request_state::RequestState;
use super::tenants::Claim;
use super::{Batch, Entrance};
use crate::request::{Job, QueueKey};
use lorabay_types::TenantId;
use std::collections::{HashMap, HashSet, VecDeque};

pub struct Turn {
    owner: QueueKey,
    /// A turn lasts for as many tokens as a step has.
    spent: usize,
}

impl Batch {
    /// Plans up to `tokens` more for a tenant, and returns how many of them it leaves.
    pub(super) fn share_among_adapters(
        &mut self,
        claim: &mut Claim,
        tokens: usize,
        entrance: &mut Entrance,
    ) -> usize {
        let (tenant, quantum) = (claim.share.tenant, self.limits.max_num_batched_tokens);
        let planned = |batch: &Self| batch.rows_of(tenant).map(|row| row.planned).sum::<usize>();
        let limit = planned(self) + tokens;
        let left = |batch: &Self| limit - planned(batch);
        let decodes = self.plan_sure_decodes(tenant, tokens);
        let mut turns = self.take_turns(tenant, &decodes, entrance);
        let (mut index, mut budget) = (0, left(self));
        while let Some(turn) = turns.get_mut(index).filter(|_| budget > 0) {
            if turn.spent >= quantum {
                turn.spent -= quantum;
                let over = turns.remove(index);
                turns.extend(over);
                continue;
            }
            let owner = turn.owner;
            turn.spent += self.plan_rows(owner, budget);
            while claim.may_admit
                && left(self) > 0
                && let Some(job) = self.candidate(owner, entrance)
            {
                if job.suspicion.is_suspect() || !self.admit(owner, entrance) {
                    // Those behind must leave room for an adapter that has no row, or small
                    // requests would starve a large one.
                    claim.may_admit = self.rows.iter().any(|row| row.owner() == owner);
                    break;
                }
                turn.spent += self.plan_rows(owner, left(self));
            }
            (index, budget) = (index + 1, left(self));
        }
        self.turns.insert(tenant, turns);
        budget
    }

    pub(super) fn rows_of(&self, tenant: TenantId) -> impl Iterator<Item = &RequestState> {
        self.rows.iter().filter(move |row| row.owner().tenant == tenant)
    }

    /// One for each adapter, then a second for each, and so on. Those that sat out come first.
    /// Returns how many each adapter got.
    fn plan_sure_decodes(&mut self, tenant: TenantId, tokens: usize) -> HashMap<QueueKey, usize> {
        let own = self.rows.iter_mut().filter(|row| row.owner().tenant == tenant);
        let mut decodes: Vec<_> = own.filter(|row| row.planned == 0 && row.due() == 1).collect();
        decodes.sort_by_key(|row| row.last_step);
        let mut counts = HashMap::<_, usize>::new();
        let mut ranked: Vec<_> = (decodes.into_iter())
            .map(|row| (*counts.entry(row.owner()).and_modify(|n| *n += 1).or_default(), row))
            .collect();
        ranked.sort_by_key(|(rank, _)| *rank);
        let mut planned = HashMap::new();
        for (_, row) in ranked.into_iter().take(counts.len().clamp(tokens / 2, tokens)) {
            row.planned = 1;
            *planned.entry(row.owner()).or_default() += 1;
        }
        planned
    }

    /// Adapters that want nothing more leave the round, and new ones join at its end.
    fn take_turns(
        &mut self,
        tenant: TenantId,
        decodes: &HashMap<QueueKey, usize>,
        entrance: &Entrance,
    ) -> VecDeque<Turn> {
        let mut turns = self.turns.remove(&tenant).unwrap_or_default();
        let unfinished = self.rows_of(tenant).filter(|row| row.planned < row.due());
        let waiting = self.candidates(entrance, Some(tenant)).map(Job::owner);
        let wanting: Vec<_> = unfinished.map(RequestState::owner).chain(waiting).collect();
        let mut new: HashSet<_> = wanting.iter().copied().collect();
        turns.retain(|turn| new.remove(&turn.owner));
        let joining = wanting.into_iter().filter(|owner| new.remove(owner));
        turns.extend(joining.map(|owner| Turn { owner, spent: 0 }));
        // Decodes count too, but cost an adapter no more than two turns.
        for turn in &mut turns {
            let spent = turn.spent + decodes.get(&turn.owner).unwrap_or(&0);
            turn.spent = spent.min(2 * self.limits.max_num_batched_tokens);
        }
        turns
    }

    /// An adapter's further decodes, then its prompts, oldest first. Returns the tokens it takes.
    fn plan_rows(&mut self, owner: QueueKey, budget: usize) -> usize {
        let rows =
            self.rows.iter_mut().filter(|row| row.owner() == owner && row.planned < row.due());
        let mut rows: Vec<_> = rows.collect();
        rows.sort_by_key(|row| if row.due() == 1 { row.last_step } else { u64::MAX });
        rows.into_iter().fold(0, |spent, row| {
            let more = (row.due() - row.planned).min(budget - spent);
            row.planned += more;
            spent + more
        })
    }
}
