//! Which of the wanted adapters are downloaded now.

use crate::adapters::{Adapter, AdapterSpec, Adapters, DownloadQueue, Group, Residency, State};
use crate::batch::Batch;
use crate::queues::Queues;
use crate::request::Job;
use crate::{Action, AdapterHandle, SchedulerConfig};
use lorabay_types::proto::DownloadRequest;
use lorabay_types::proto::download_request::Origin;
use lorabay_types::proto::move_request::Tier;
use std::collections::HashMap;
use std::time::Instant;

impl DownloadQueue {
    /// What the shard calls it, and how many downloads it takes at once.
    fn name_and_width(&self) -> (&str, usize) {
        match self {
            DownloadQueue::Directory(root) => (root, 8),
            DownloadQueue::S3 => ("s3", 24),
            DownloadQueue::Hub => ("hub", 24),
            DownloadQueue::Uploads => ("uploads", 8),
            DownloadQueue::Merges => ("merges", 2),
        }
    }
}

pub(super) fn plan(
    limits: &SchedulerConfig,
    adapters: &mut Adapters,
    queues: &Queues,
    batch: &Batch,
    now: Instant,
    outputs: &mut Vec<Action>,
) {
    if adapters.all.count(Group::Wanted) == 0 {
        return outputs.extend(restore_next(adapters));
    }
    wanted(adapters).into_iter().for_each(|handle| adapters.gather_parts(handle, now));
    let backlog = backlog(limits, adapters, queues);
    let mut running = HashMap::<_, usize>::new();
    for handle in adapters.all.members(Group::Downloading) {
        *running.entry(adapters.all[handle].spec.download_queue.clone()).or_default() += 1;
    }
    for handle in wanted(adapters) {
        let adapter = &adapters.all[handle];
        let State::Wanted { since } = adapter.state else { continue };
        let lane = &adapter.spec.download_queue;
        let ((_, width), running) =
            (lane.name_and_width(), running.entry(lane.clone()).or_default());
        // What was held before had room then.
        let has_room = adapter.digest.is_some() || backlog.is_none_or(|oldest| since <= oldest);
        let is_ready = *running < width
            && has_room
            && adapter.moves == 0
            && (!adapter.suspicion.is_suspect() || may_try_adapter(adapters, queues, batch));
        if is_ready && fetch_parts(adapters, handle, outputs) {
            *running += 1;
            outputs.extend(start(adapters, handle));
        }
    }
}

/// Tenants take turns, each with its oldest first. Suspects come last.
fn wanted(adapters: &Adapters) -> Vec<AdapterHandle> {
    let mut turns = HashMap::<_, usize>::new();
    let mut take_turn = |handle| {
        let AdapterSpec { tenant, download_queue: lane, .. } = &adapters.all[handle].spec;
        *turns.entry((tenant, lane)).and_modify(|turn| *turn += 1).or_default()
    };
    adapters.all.members(Group::Downloading).for_each(|handle| _ = take_turn(handle));
    let mut wanted: Vec<_> = adapters.all.members(Group::Wanted).collect();
    wanted.sort_unstable();
    let key = |handle| (adapters.all[handle].suspicion.is_suspect(), take_turn(handle), handle);
    let mut keys = Vec::from_iter(wanted.into_iter().map(key));
    keys.sort_unstable();
    keys.into_iter().map(|(.., handle)| handle).collect()
}

/// After a restart, idle names are read one at a time, while no request waits for a download.
fn restore_next(adapters: &mut Adapters) -> Option<Action> {
    let latest = adapters.all.members(Group::Restorable).next_back()?;
    (adapters.all.count(Group::Downloading) == 0).then(|| start(adapters, latest))?
}

/// Returns whether a merge's members are all in memory. A file of the disk cache may be gone, and
/// only a move finds that out in time to download it again.
fn fetch_parts(adapters: &mut Adapters, handle: AdapterHandle, outputs: &mut Vec<Action>) -> bool {
    let parts = adapters.all[handle].parts.clone();
    for &part in &parts {
        if adapters.all[part].place() == Some(Residency::Disk) {
            outputs.push(adapters.start_move(part, Tier::Host));
        }
    }
    parts.iter().all(|part| adapters.all[*part].place().is_some() && adapters.all[*part].moves == 0)
}

fn start(adapters: &mut Adapters, handle: AdapterHandle) -> Option<Action> {
    adapters.all.update(handle, |adapter| {
        adapter.state = State::Downloading;
        let mut origin = adapter.spec.origin.clone();
        if let Origin::Merge(merge) = &mut origin {
            merge.handles.clone_from(&adapter.parts);
        }
        Action::Download(DownloadRequest {
            handle,
            origin: Some(origin),
            download_queue: adapter.spec.download_queue.name_and_width().0.into(),
            fingerprint: adapter.spec.fingerprint.clone(),
        })
    })
}

/// Adapters in use cannot be evicted. While those waiting for the device overfill the host, this
/// is the arrival of their oldest request, and later ones download nothing more.
fn backlog(limits: &SchedulerConfig, adapters: &Adapters, queues: &Queues) -> Option<Instant> {
    let waiting = || {
        queues.adapters().filter(|handle| adapters.all[*handle].place() == Some(Residency::Host))
    };
    let is_full =
        waiting().map(|handle| adapters.all[handle].bytes()).sum::<u64>() > limits.host_bytes;
    let arrivals = waiting().filter_map(|handle| queues.head(handle)).map(|job| job.since);
    arrivals.min().filter(|_| is_full)
}

/// A suspect adapter is read once nothing else could be to blame for a death: no other suspect,
/// and none of the adapters that requests on trial may be waiting for.
fn may_try_adapter(adapters: &Adapters, queues: &Queues, batch: &Batch) -> bool {
    let is_rival = |adapter: &Adapter| adapter.suspicion.is_suspect() || adapter.digest.is_some();
    let is_due = |job: &Job| {
        let is_held = |handle| adapters.all[handle].place().is_some();
        job.suspicion.is_suspect() && job.request.adapter.is_none_or(is_held)
    };
    // After a failed move, it is read again as soon as the shards have dropped it.
    let is_returning = |handle: AdapterHandle| adapters.all[handle].moves > 0;
    !adapters.under_way().any(|(_, adapter)| is_rival(adapter))
        && !adapters.all.members(Group::Wanted).any(is_returning)
        && !queues.jobs().chain(batch.jobs()).any(is_due)
}
