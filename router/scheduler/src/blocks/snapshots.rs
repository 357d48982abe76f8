//! Copies of a request's recurrent state, from which later requests can go on.
//!
//! A state is large, so a request leaves at most three: where its prompt parts from an earlier one,
//! at its prompt's end, and at the last block that it has filled. It never waits for room for one.

use super::pool::{BlockPool, Moment};
use super::prefixes::{Prefix, Prefixes};
use super::{BlockTable, Blocks};
use crate::request::Job;
use lorabay_types::proto::{BlockCopy, Step};
use std::collections::VecDeque;

/// The positions at which a request's state is copied. Each lies between two blocks.
#[derive(Clone, Copy)]
pub struct Marks {
    lasting: [usize; 2],
    /// From here on every block gets a snapshot, in place of the one before.
    last: usize,
}

/// Those of one request in one group.
pub struct Snapshots {
    /// What it starts from, until its first step is sent.
    source: Option<u32>,
    /// Those that the steps in flight take, each with its position.
    pending: VecDeque<(usize, u32)>,
    /// When the one fell idle that the next replaces.
    replaceable: Option<Moment>,
}

impl Marks {
    /// `shared` is as far as an earlier request had the same tokens.
    pub fn new(block_size: usize, shared: usize, job: &Job) -> Self {
        let (request, prompt_length) = (&job.request, job.prompt_length);
        let before = |end: usize| end.saturating_sub(1) / block_size * block_size;
        // A chat's next turn may lack the prompt's last few tokens, which open a thought.
        let next_turn = before(prompt_length.saturating_sub(block_size / 8));
        // What precedes an aLoRA's invocation serves the base model and every other aLoRA.
        let invocation = Some(request.adapter_start).filter(|at| (1..prompt_length).contains(at));
        let end = invocation.map_or(next_turn, |position| before(position + 1));
        Self { lasting: [shared, end], last: before(request.token_ids.len()) }
    }

    pub fn next(self, position: usize) -> Option<usize> {
        self.lasting.into_iter().chain([self.last]).filter(|mark| *mark > position).min()
    }
}

impl Snapshots {
    pub fn new(source: Option<u32>) -> Self {
        Self { source, pending: VecDeque::new(), replaceable: None }
    }

    pub fn held(&self) -> impl DoubleEndedIterator<Item = u32> {
        self.source.into_iter().chain(self.pending.iter().map(|(_, block)| *block))
    }

    /// The shard has computed `prefix`, which has `length` tokens.
    pub fn publish(
        &mut self,
        (prefix, length): (&Prefix, usize),
        marks: Marks,
        pool: &mut BlockPool,
        prefixes: &mut Prefixes,
    ) {
        if let Prefix::Known(prefix) = prefix
            && let Some((_, block)) = self.pending.pop_front_if(|(at, _)| *at == length)
        {
            pool.publish(block, *prefix, prefixes);
            let idle_since = pool.release(block);
            self.replaceable = (!marks.lasting.contains(&length)).then_some(idle_since);
        }
    }
}

impl Blocks {
    /// Orders the copies around a chunk that ends at `end`. Call this once the step's rows all have
    /// their blocks, since it gives up one that the step still reads.
    pub fn order_copies(&mut self, table: &mut BlockTable, end: usize, step: &mut Step) {
        let Some(marks) = table.marks else { return };
        let is_marked = marks.lasting.contains(&end)
            || (end >= marks.last && end.is_multiple_of(table.block_size));
        let groups = (0..).zip(table.groups.iter_mut().zip(&mut self.pools));
        for (group, (entries, pool)) in groups.filter(|(_, (entries, _))| entries.is_state()) {
            let (own, snapshots) = (entries.blocks[0], &mut entries.snapshots);
            if let Some(source) = snapshots.source.take() {
                step.state_restores.push(BlockCopy { group, source, target: own });
                pool.release(source);
            }
            if !is_marked {
                continue;
            }
            if let Some(idle_since) = snapshots.replaceable.take() {
                pool.evict(idle_since, &mut self.prefixes);
            }
            if let Some(target) = pool.take(&mut self.prefixes) {
                step.state_snapshots.push(BlockCopy { group, source: own, target });
                snapshots.pending.push_back((end, target));
            }
        }
    }
}
