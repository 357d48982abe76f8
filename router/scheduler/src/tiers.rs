//! What enters and leaves host memory and the disk cache.

use crate::adapters::{Adapters, Group};
use crate::queues::Queues;
use crate::{AdapterHandle, Scheduler};
use lorabay_types::proto::move_request::Tier;
use std::time::{Duration, Instant};

/// Bounds the table, however small the adapters are.
pub const MAX_ADAPTERS_PER_TIER: usize = 20_000;
/// How long the disk cache stays small after the disk was full.
const DISK_RESPITE: Duration = Duration::from_secs(60);

impl Scheduler {
    pub(super) fn plan_tiers(&mut self, now: Instant) {
        let shrunk = self.shrunk_disk.filter(|(_, until)| now < *until);
        let disk_bytes = shrunk.map_or(self.limits.disk_bytes, |(bytes, _)| bytes);
        loop {
            let Self { limits, adapters, queues, outputs, .. } = self;
            if let Some(handle) = first_idle(adapters, queues, Group::Unwanted) {
                match adapters.all[handle].place() {
                    Some(_) => outputs.push(adapters.start_move(handle, Tier::Nowhere)),
                    None => adapters.remove(handle),
                }
            } else if exceeds(adapters, Group::Host, limits.host_bytes, MAX_ADAPTERS_PER_TIER)
                && let Some(handle) = first_idle(adapters, queues, Group::UnusedOnHost)
            {
                // Older files go before this one is written.
                let room = disk_bytes.checked_sub(adapters.all[handle].bytes());
                let fits = room.is_some_and(|room| self.trim_disk(room));
                let to = if fits { Tier::Disk } else { Tier::Nowhere };
                self.outputs.push(self.adapters.start_move(handle, to));
            } else {
                return;
            }
        }
    }

    /// The disk is full, so the cache gives up half of what it has. Returns whether it had any.
    pub(super) fn shrink_disk(&mut self, now: Instant) -> bool {
        let before = self.adapters.all.bytes(Group::Disk);
        self.shrunk_disk = Some((before / 2, now + DISK_RESPITE));
        self.trim_disk(before / 2);
        self.adapters.all.bytes(Group::Disk) < before
    }

    /// Returns whether the cache is then within `bytes`, and may take another adapter.
    fn trim_disk(&mut self, bytes: u64) -> bool {
        while exceeds(&self.adapters, Group::Disk, bytes, MAX_ADAPTERS_PER_TIER - 1) {
            let Some(handle) = first_idle(&self.adapters, &self.queues, Group::UnusedOnDisk) else {
                return false;
            };
            self.outputs.push(self.adapters.start_move(handle, Tier::Nowhere));
        }
        true
    }
}

fn exceeds(adapters: &Adapters, tier: Group, bytes: u64, count: usize) -> bool {
    adapters.all.bytes(tier) > bytes || adapters.all.count(tier) > count
}

/// A request may still have a step in flight when its lease has ended.
fn first_idle(adapters: &Adapters, queues: &Queues, group: Group) -> Option<AdapterHandle> {
    adapters.all.members(group).find(|handle| queues.is_idle(*handle))
}
