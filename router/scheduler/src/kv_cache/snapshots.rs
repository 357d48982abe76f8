//! Snapshots are copies of a request's recurrent state, from which later requests can continue.
//!
//! A snapshot is taken after a step that ends at a block boundary. A state is large, so a request
//! leaves at most three, and takes none if no block is available:
//!
//! - One is where its prompt diverges from an earlier prompt, so that a shared system prompt is
//!   reused from its third request on.
//! - One is at the last boundary more than 8 tokens before its prompt's end, since a chat's next
//!   turn may lack the tokens that open the reasoning. For an aLoRA, it is at the last boundary
//!   before the invocation instead.
//! - One is at the last boundary that the request has reached, and replaces the one before.

use super::pool::{BlockPool, Timestamp};
use super::prefix_cache::{Prefix, PrefixIndex};
use super::{BlockTable, KvCacheManager};
use crate::request::Job;
use lorabay_types::proto::{BlockCopy, Step};
use std::collections::VecDeque;

/// The positions at which a request's state is copied. Each is a block boundary.
#[derive(Clone, Copy)]
pub struct SnapshotPositions {
    /// These snapshots are kept: at the end of the shared prefix, and near the end of the prompt.
    kept: [usize; 2],
    /// From here on every block gets a snapshot, in place of the one before.
    last: usize,
}

/// The snapshots of one request in one group.
pub struct Snapshots {
    /// The snapshot that the request starts from, until its first step is sent.
    source: Option<u32>,
    pending: VecDeque<PendingSnapshot>,
    /// When the snapshot that the next one replaces became idle.
    replaceable: Option<Timestamp>,
}

/// A snapshot that a step in flight takes.
struct PendingSnapshot {
    position: usize,
    block_id: u32,
}

impl SnapshotPositions {
    /// `shared` is the length of the prefix that an earlier request also had.
    pub fn new(block_size: usize, shared: usize, job: &Job) -> Self {
        let request = &job.request;
        let num_prompt_tokens = job.num_prompt_tokens;
        let boundary_before = |end: usize| end.saturating_sub(1) / block_size * block_size;
        // A chat's next turn may lack the prompt's last few tokens, which open the reasoning.
        let next_turn = boundary_before(num_prompt_tokens.saturating_sub(block_size / 8));
        // What precedes an aLoRA's invocation serves the base model and every other aLoRA.
        let invocation = Some(request.adapter_start)
            .filter(|position| (1..num_prompt_tokens).contains(position));
        let end = invocation.map_or(next_turn, |position| boundary_before(position + 1));
        Self { kept: [shared, end], last: boundary_before(request.token_ids.len()) }
    }

    pub fn next(self, position: usize) -> Option<usize> {
        self.kept.into_iter().chain([self.last]).filter(|candidate| *candidate > position).min()
    }
}

impl Snapshots {
    pub fn new(source: Option<u32>) -> Self {
        Self { source, pending: VecDeque::new(), replaceable: None }
    }

    pub fn held(&self) -> impl DoubleEndedIterator<Item = u32> {
        self.source.into_iter().chain(self.pending.iter().map(|snapshot| snapshot.block_id))
    }

    /// Caches the snapshot at `length` tokens, if there is one, now that the shard has computed
    /// `prefix`.
    pub fn publish(
        &mut self,
        prefix: &Prefix,
        length: usize,
        snapshot_positions: SnapshotPositions,
        pool: &mut BlockPool,
        prefixes: &mut PrefixIndex,
    ) {
        if let Prefix::Known(prefix) = prefix
            && let Some(snapshot) = self.pending.pop_front_if(|next| next.position == length)
        {
            pool.publish(snapshot.block_id, *prefix, prefixes);
            let idle_since = pool.release(snapshot.block_id);
            self.replaceable = (!snapshot_positions.kept.contains(&length)).then_some(idle_since);
        }
    }
}

impl KvCacheManager {
    /// Adds the restore before a chunk, and the snapshot at its `end`, to a step. Call this only
    /// once all the step's requests have their blocks, since it releases one that the step still
    /// reads.
    pub fn schedule_state_copies(&mut self, table: &mut BlockTable, end: usize, step: &mut Step) {
        let Some(snapshot_positions) = table.snapshot_positions else { return };
        let takes_snapshot = snapshot_positions.kept.contains(&end)
            || (end >= snapshot_positions.last && end.is_multiple_of(table.block_size));
        let groups = (0..).zip(table.groups.iter_mut().zip(&mut self.pools));
        for (group, (group_table, pool)) in groups {
            if !group_table.is_state() {
                continue;
            }
            let state_block = group_table.blocks[0];
            let snapshots = &mut group_table.snapshots;
            if let Some(source) = snapshots.source.take() {
                step.state_restores.push(BlockCopy { group, source, target: state_block });
                pool.release(source);
            }
            if !takes_snapshot {
                continue;
            }
            if let Some(idle_since) = snapshots.replaceable.take() {
                pool.evict(idle_since, &mut self.prefixes);
            }
            if let Some(target) = pool.take(&mut self.prefixes) {
                step.state_snapshots.push(BlockCopy { group, source: state_block, target });
                snapshots.pending.push_back(PendingSnapshot { position: end, block_id: target });
            }
        }
    }
}
