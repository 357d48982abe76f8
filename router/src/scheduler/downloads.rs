//! Which of the wanted adapters are downloaded now.

use super::adapters::{Adapter, Adapters, Place, State};
use super::batch::Batch;
use super::queues::Queues;
use super::{Handle, Limits, Output, recovery};
use crate::proto::{DownloadRequest, download_request::Origin};
use std::time::Instant;

/// Downloads at once: of folders, of what may be remote, and of merges. A slow kind holds up no other.
const LANES: [usize; 3] = [8, 24, 2];

pub(super) fn plan(
    limits: &Limits,
    adapters: &mut Adapters,
    queues: &Queues,
    batch: &Batch,
    now: Instant,
    outputs: &mut Vec<Output>,
) {
    let asked_for = wanted(adapters);
    if asked_for.is_empty() {
        return;
    }
    asked_for.into_iter().for_each(|handle| adapters.gather_parts(handle, now));
    let backlog = backlog(limits, adapters, queues);
    let mut running = [0; LANES.len()];
    for adapter in adapters.all.values() {
        running[lane(adapter)] += usize::from(matches!(adapter.state, State::Downloading));
    }
    let mut wanted = wanted(adapters);
    wanted.sort_by_cached_key(|handle| {
        let adapter = &adapters.all[handle];
        (adapter.suspicion.is_suspect(), adapter.leases == 0)
    });
    for handle in wanted {
        let adapter = &adapters.all[&handle];
        let State::Wanted { since } = adapter.state else { continue };
        let lane = lane(adapter);
        // What was held before a restart had room then.
        let has_room = adapter.digest.is_some() || backlog.is_none_or(|oldest| since <= oldest);
        let is_ready = running[lane] < LANES[lane]
            && has_room
            && adapter.parts.iter().all(|part| adapters.all[part].place().is_some())
            && (!adapter.suspicion.is_suspect()
                || recovery::may_try_adapter(adapters, queues, batch));
        if is_ready && let Some(adapter) = adapters.all.get_mut(&handle) {
            running[lane] += 1;
            adapter.state = State::Downloading;
            let mut origin = adapter.order.origin.clone();
            if let Origin::Merge(merge) = &mut origin {
                merge.handles.clone_from(&adapter.parts);
            }
            outputs.push(Output::Download(DownloadRequest { handle, origin: Some(origin) }));
        }
    }
}

fn wanted(adapters: &Adapters) -> Vec<Handle> {
    let all = adapters.all.iter();
    let wanted = all.filter(|(_, adapter)| matches!(adapter.state, State::Wanted { .. }));
    wanted.map(|(handle, _)| *handle).collect()
}

/// Adapters in use cannot be evicted. While those waiting for the device overfill the host, this
/// is the arrival of their oldest request, and later ones download nothing more.
fn backlog(limits: &Limits, adapters: &Adapters, queues: &Queues) -> Option<Instant> {
    let waiting =
        || queues.adapters().filter(|handle| adapters.all[handle].place() == Some(Place::Host));
    let is_full =
        waiting().map(|handle| adapters.all[&handle].bytes()).sum::<u64>() > limits.host_bytes;
    let arrivals = waiting().filter_map(|handle| queues.head(handle)).map(|(_, since)| since);
    arrivals.min().filter(|_| is_full)
}

fn lane(adapter: &Adapter) -> usize {
    match &adapter.order.origin {
        Origin::Adapter(source)
            if source.id.starts_with(['/', '.']) || !source.id.contains('/') =>
        {
            0
        }
        Origin::Adapter(_) => 1,
        Origin::Merge(_) => 2,
    }
}
