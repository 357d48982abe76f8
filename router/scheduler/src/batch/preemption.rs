//! Who makes way when KV blocks or rows run out: the tenant that holds the most for its weight, and
//! its adapter that holds the most, with its youngest request. A tenant's oldest request makes way
//! for no new one, nor an adapter's oldest for one of the same tenant. So each gets on.
//!
//! Of several cache groups, the one counts of which a holder has the largest part.

use super::Batch;
use super::request_state::RequestState;
use crate::blocks::BlockTable;
use crate::request::QueueKey;
use std::collections::BTreeMap;

/// What one row has of the batch.
struct Seat {
    row: usize,
    owner: QueueKey,
    weight: f64,
    /// For each group.
    blocks: Vec<usize>,
}

/// The seats of one tenant or adapter, oldest first.
type Holding<'a> = Vec<&'a Seat>;

impl Batch {
    /// Whether the rows together lack more blocks than are available.
    pub(super) fn is_short(&self) -> bool {
        let mut missing = vec![0; self.limits.kv_cache.groups.len()];
        for row in &self.rows {
            missing.iter_mut().zip(row.missing_blocks()).for_each(|(sum, count)| *sum += count);
        }
        missing.into_iter().zip(self.blocks.available()).any(|(missing, left)| missing > left)
    }

    /// Gives each row the blocks that it needs to go on.
    pub(super) fn grow(&mut self, may_work: impl Fn(&RequestState) -> bool) {
        let is_needy = |row: &RequestState| may_work(row) && row.missing_blocks().any(|n| n > 0);
        while let Some(row) = self.rows.iter_mut().find(|row| is_needy(row)) {
            let length = row.length();
            if self.blocks.extend(&mut row.table, length).is_none() {
                let (seats, size) = (self.seats(), |held: &Holding| self.size(held, true));
                let tenant = richest(&seats, |owner| owner.tenant, size);
                let victim = tenant.map(|held| given_up(&held, size).row);
                self.preempt(victim.unwrap_or(self.rows.len() - 1));
            }
        }
    }

    /// For a new row of `length` tokens, of which `found` are cached. Preempts enough rows or none.
    pub(super) fn make_room(
        &mut self,
        owner: QueueKey,
        weight: f64,
        found: &BlockTable,
        length: usize,
    ) -> Option<()> {
        // There are never more rows than a step has tokens.
        let has_row = self.rows.len() < self.limits.max_num_batched_tokens;
        let mut shortfall = self.blocks.shortfall(found, length);
        if has_row && !shortfall.remains() {
            return Some(());
        }
        let blocks = found.missing(length).enumerate();
        let blocks = blocks.map(|(group, missing)| missing + found.held(group).count()).collect();
        let new = Seat { row: self.rows.len(), owner, weight, blocks };
        let (mut seats, mut victims) = (self.seats(), Vec::new());
        while victims.is_empty() || shortfall.remains() {
            let lacks_blocks = shortfall.remains();
            let victim = victim(&seats, &new, |held| self.size(held, lacks_blocks))?;
            seats.retain(|seat| seat.row != victim);
            victims.push(victim);
            shortfall.leave(&self.rows[victim].table);
        }
        if !self.steps.is_empty() {
            self.awaits_preemption = true;
            return None;
        }
        victims.sort_unstable();
        victims.into_iter().rev().for_each(|index| self.preempt(index));
        Some(())
    }

    fn seats(&self) -> Vec<Seat> {
        let groups = 0..self.limits.kv_cache.groups.len();
        let seat = |(index, row): (usize, &RequestState)| Seat {
            row: index,
            owner: row.owner(),
            weight: row.job.request.share.weight,
            blocks: groups.clone().map(|group| row.table.held(group).count()).collect(),
        };
        self.rows.iter().enumerate().filter(|(_, row)| !row.has_ended).map(seat).collect()
    }

    /// In blocks or in rows, over the holder's weight.
    fn size(&self, held: &Holding, in_blocks: bool) -> f64 {
        let groups = 0..self.limits.kv_cache.groups.len();
        let blocks = groups.map(|group| held.iter().map(|seat| seat.blocks[group]).sum());
        let size = if in_blocks { self.blocks.share(blocks) } else { held.len() as f64 };
        size / held.last().map_or(1.0, |seat| seat.weight)
    }

    pub(super) fn preempt(&mut self, index: usize) {
        let row = self.rows.remove(index);
        self.released.extend((row.last_step > 0).then_some(row.job.id));
        self.blocks.release(row.table);
        self.preempted.push_front(row.job);
    }
}

/// A row of another tenant, or else of another adapter. A holder's first row may displace any that
/// can be spared. A further one must leave the other with as much as it then has itself, or the two
/// would displace each other without end.
fn victim<'a>(
    seats: &'a [Seat],
    new: &'a Seat,
    size: impl Fn(&Holding) -> f64 + Copy,
) -> Option<usize> {
    let fairly = |mut own: Holding<'a>, mut other: Holding| {
        let victim = given_up(&other, size).row;
        other.retain(|seat| seat.row != victim);
        let is_first = own.is_empty();
        own.push(new);
        (is_first || size(&other) >= size(&own)).then_some(victim)
    };
    let (tenant, others): (Holding, Holding) =
        seats.iter().partition(|seat| seat.owner.tenant == new.owner.tenant);
    let (adapter, siblings): (Holding, Holding) =
        tenant.iter().partition(|seat| seat.owner == new.owner);
    (richest(others, |owner| owner.tenant, size).and_then(|other| fairly(tenant, other)))
        .or_else(|| fairly(adapter, richest(siblings, |owner| owner, size)?))
}

/// Of several rows, the youngest of the richest adapter, or of all if each adapter has only one.
fn given_up<'a>(held: &Holding<'a>, size: impl Fn(&Holding) -> f64) -> &'a Seat {
    let adapter = richest(held.iter().copied(), |owner| owner, size);
    let seats = adapter.as_ref().unwrap_or(held);
    seats[seats.len() - 1]
}

/// Among the holders with a row to spare.
fn richest<'a, K: Ord>(
    seats: impl IntoIterator<Item = &'a Seat>,
    holder: impl Fn(QueueKey) -> K,
    size: impl Fn(&Holding) -> f64,
) -> Option<Holding<'a>> {
    let mut holdings = BTreeMap::<K, Holding>::new();
    seats.into_iter().for_each(|seat| holdings.entry(holder(seat.owner)).or_default().push(seat));
    let several =
        holdings.into_values().filter(|held| held.len() > 1).map(|held| (size(&held), held));
    several.max_by(|(one, _), (other, _)| one.total_cmp(other)).map(|(_, held)| held)
}
