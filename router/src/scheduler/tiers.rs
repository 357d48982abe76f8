//! What enters and leaves host memory and the disk cache.

use super::adapters::{Adapter, Adapters, Place, State};
use super::queues::Queues;
use super::{Handle, Limits, Output};
use crate::proto::r#move::Tier;
use std::time::Instant;

/// Bounds the table, however small the adapters are.
const MAX_ADAPTERS_PER_TIER: usize = 20_000;

pub(super) fn plan(
    limits: &Limits,
    adapters: &mut Adapters,
    queues: &Queues,
    now: Instant,
    outputs: &mut Vec<Output>,
) {
    drop_unwanted(adapters, queues, now, outputs);
    for handle in overflow(adapters, queues, Place::Host, limits.host_bytes) {
        let room = limits.disk_bytes.checked_sub(adapters.all[&handle].bytes());
        if let Some(room) = room {
            // Older files go before this one is written.
            let evicted = overflow(adapters, queues, Place::Disk, room);
            outputs.extend(
                evicted.into_iter().map(|handle| adapters.start_move(handle, Tier::Nowhere)),
            );
        }
        let fits = room.is_some_and(|room| adapters.bytes_in(|place| place == Place::Disk) <= room);
        outputs.push(adapters.start_move(handle, if fits { Tier::Disk } else { Tier::Nowhere }));
    }
}

fn is_unused(handle: Handle, adapter: &Adapter, adapters: &Adapters, queues: &Queues) -> bool {
    adapter.leases == 0 && queues.is_idle(handle) && !adapters.is_pinned(handle)
}

fn drop_unwanted(
    adapters: &mut Adapters,
    queues: &Queues,
    now: Instant,
    outputs: &mut Vec<Output>,
) {
    let is_unwanted = |adapter: &Adapter| match adapter.state {
        State::Wanted { .. } => !adapter.is_restored || adapter.forgotten,
        State::Downloading | State::Held(_, Place::Loading) => false,
        State::Failed { until, .. } => until <= now || adapters.is_out_of_reach(adapter),
        State::Held(..) => adapters.is_out_of_reach(adapter),
    };
    let unwanted = adapters.all.iter().filter(|(handle, adapter)| {
        is_unwanted(adapter) && is_unused(**handle, adapter, adapters, queues)
    });
    for (handle, is_held) in
        unwanted.map(|(handle, adapter)| (*handle, adapter.place().is_some())).collect::<Vec<_>>()
    {
        if is_held {
            outputs.push(adapters.start_move(handle, Tier::Nowhere));
        } else {
            adapters.remove(handle);
        }
    }
}

/// The least recently used adapters that must leave for a tier to keep its limit.
fn overflow(adapters: &Adapters, queues: &Queues, tier: Place, limit: u64) -> Vec<Handle> {
    let members = || adapters.placed(|place| place == tier);
    let (mut count, mut bytes) =
        members().fold((0, 0), |(count, bytes), (_, adapter)| (count + 1, bytes + adapter.bytes()));
    if bytes <= limit && count <= MAX_ADAPTERS_PER_TIER {
        return Vec::new();
    }
    let mut unused: Vec<_> = members()
        .filter(|(handle, adapter)| is_unused(*handle, adapter, adapters, queues))
        .collect();
    unused.sort_by_key(|(_, adapter)| adapter.last_used);
    let leaving = unused.into_iter().take_while(|(_, adapter)| {
        let is_over = bytes > limit || count > MAX_ADAPTERS_PER_TIER;
        (count, bytes) = (count - 1, bytes - adapter.bytes());
        is_over
    });
    leaving.map(|(handle, _)| handle).collect()
}
