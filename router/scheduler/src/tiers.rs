//! Evicts adapters from host memory to the disk cache, and from there altogether, least recently
//! used first.

use crate::adapters::{AdapterManager, Group};
use crate::queues::Queues;
use crate::{AdapterHandle, Scheduler};
use lorabay_types::proto::move_request::Tier;
use std::time::{Duration, Instant};

/// Bounds the adapter table, however small the adapters are.
pub const MAX_ADAPTERS_PER_TIER: usize = 20_000;
/// How long the disk cache stays small after the disk was full.
const DISK_BACKOFF: Duration = Duration::from_secs(60);

/// A lower limit for the disk cache, after the disk was full.
#[derive(Clone, Copy)]
pub(super) struct DiskBackoff {
    max_bytes: u64,
    until: Instant,
}

impl Scheduler {
    /// Drops unwanted adapters, and spills unused ones while host memory is over its budget.
    pub(super) fn evict_from_tiers(&mut self, now: Instant) {
        let backoff = self.disk_backoff.filter(|backoff| now < backoff.until);
        let disk_bytes = backoff.map_or(self.config.disk_bytes, |backoff| backoff.max_bytes);
        loop {
            let Self { config, adapters, queues, actions, .. } = self;
            if let Some(handle) = first_idle(adapters, queues, Group::Unwanted) {
                match adapters.table[handle].residency() {
                    Some(_) => actions.push(adapters.start_move(handle, Tier::Nowhere)),
                    None => adapters.remove(handle),
                }
            } else if exceeds(adapters, Group::Host, config.host_bytes, MAX_ADAPTERS_PER_TIER)
                && let Some(handle) = first_idle(adapters, queues, Group::UnusedOnHost)
            {
                // Older adapters leave the disk cache before this one is written to it.
                let room = disk_bytes.checked_sub(adapters.table[handle].bytes());
                let fits = room.is_some_and(|room| self.trim_disk(room));
                let to = if fits { Tier::Disk } else { Tier::Nowhere };
                self.actions.push(self.adapters.start_move(handle, to));
            } else {
                return;
            }
        }
    }

    /// Halves the disk cache, because the disk is full. Returns whether that freed anything.
    pub(super) fn shrink_disk(&mut self, now: Instant) -> bool {
        let before = self.adapters.table.bytes(Group::Disk);
        self.disk_backoff = Some(DiskBackoff { max_bytes: before / 2, until: now + DISK_BACKOFF });
        self.trim_disk(before / 2);
        self.adapters.table.bytes(Group::Disk) < before
    }

    /// Evicts from the disk cache until it is within `bytes` and may take another adapter. Returns
    /// whether it got there.
    fn trim_disk(&mut self, bytes: u64) -> bool {
        while exceeds(&self.adapters, Group::Disk, bytes, MAX_ADAPTERS_PER_TIER - 1) {
            let Some(handle) = first_idle(&self.adapters, &self.queues, Group::UnusedOnDisk) else {
                return false;
            };
            self.actions.push(self.adapters.start_move(handle, Tier::Nowhere));
        }
        true
    }
}

fn exceeds(adapters: &AdapterManager, tier: Group, bytes: u64, count: usize) -> bool {
    adapters.table.bytes(tier) > bytes || adapters.table.count(tier) > count
}

/// Returns the group's least recently used adapter that has no request. Leases alone do not tell,
/// as a request may still have a step in flight when its lease has ended.
fn first_idle(adapters: &AdapterManager, queues: &Queues, group: Group) -> Option<AdapterHandle> {
    adapters.table.members(group).find(|handle| queues.is_idle(*handle))
}
