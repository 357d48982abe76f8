//! Who makes way when KV blocks or rows run out: the adapter that holds the most, with its youngest
//! request. An adapter's oldest request makes way for no new one, so each adapter gets on.

use super::Batch;
use super::row::Row;
use crate::scheduler::blocks::Chain;
use crate::scheduler::queues::Owner;
use std::collections::{BTreeMap, HashMap};

/// What one adapter has of the batch.
#[derive(Default)]
struct Holding {
    /// Indices, oldest first.
    rows: Vec<usize>,
    blocks: usize,
}

impl Batch {
    /// Gives a block to each row that has filled its last.
    pub(super) fn grow(&mut self, may_work: impl Fn(&Row) -> bool) {
        let size = self.limits.block_size;
        while let Some(row) =
            self.rows.iter_mut().find(|row| may_work(row) && row.needs_block(size))
        {
            if self.blocks.extend(&mut row.chain).is_none() {
                let several = self.holdings().into_values().filter(|held| held.rows.len() > 1);
                let youngest =
                    several.max_by_key(|held| held.blocks).and_then(|mut held| held.rows.pop());
                self.preempt(youngest.unwrap_or(self.rows.len() - 1));
            }
        }
    }

    /// For a new row of `length` tokens, of which `found` are cached. Preempts enough rows or none.
    pub(super) fn make_room(&mut self, owner: Owner, found: &Chain, length: usize) -> Option<()> {
        // There are never more rows than a step has tokens.
        if self.rows.len() < self.limits.step_tokens && self.blocks.shortfall(found, length) == 0 {
            return Some(());
        }
        let mut victims = self.victims(owner, found, length)?;
        if !self.steps.is_empty() {
            self.awaits_preemption = true;
            return None;
        }
        victims.sort_unstable();
        victims.into_iter().rev().for_each(|index| self.preempt(index));
        Some(())
    }

    /// An adapter's first row may displace any but another's oldest. A further one must leave the
    /// other with as much as it then has itself, or the two would displace each other without end.
    fn victims(&self, owner: Owner, found: &Chain, length: usize) -> Option<Vec<usize>> {
        let mut holdings = self.holdings();
        let own = holdings.remove(&owner);
        let (mut victims, mut leaving) = (Vec::new(), HashMap::<u32, usize>::new());
        let mut shortfall = self.blocks.shortfall(found, length);
        while victims.is_empty() || shortfall > 0 {
            let (size, added): (fn(&Holding) -> usize, _) = match shortfall {
                0 => (|held| held.rows.len(), 1),
                _ => (|held| held.blocks, length.div_ceil(self.limits.block_size)),
            };
            let several = holdings.values_mut().filter(|held| held.rows.len() > 1);
            let richest = several.max_by_key(|held| size(held))?;
            let victim = richest.rows.pop()?;
            let blocks = &self.rows[victim].chain.blocks;
            richest.blocks -= blocks.len();
            if own.as_ref().is_some_and(|own| size(richest) < size(own) + added) {
                return None;
            }
            victims.push(victim);
            for (position, block) in blocks.iter().enumerate() {
                let left = leaving.entry(*block).and_modify(|count| *count += 1).or_insert(1);
                let is_freed =
                    *left == self.blocks.users(*block) && found.blocks.get(position) != Some(block);
                shortfall = shortfall.saturating_sub(is_freed.into());
            }
        }
        Some(victims)
    }

    fn holdings(&self) -> BTreeMap<Owner, Holding> {
        let mut holdings = BTreeMap::<_, Holding>::new();
        for (index, row) in self.rows.iter().enumerate().filter(|(_, row)| !row.has_ended) {
            let held = holdings.entry(row.owner()).or_default();
            held.rows.push(index);
            held.blocks += row.chain.blocks.len();
        }
        holdings
    }

    fn preempt(&mut self, index: usize) {
        let row = self.rows.remove(index);
        self.released.extend((row.last_step > 0).then_some(row.job.id));
        self.blocks.release(row.chain);
        self.preempted.push_front(row.job);
    }
}
