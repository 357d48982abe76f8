//! Decides which of the wanted adapters are downloaded now.
//!
//! Each `--adapter-dir`, uploads, the Hub, S3 and merges have a download queue each, so a source
//! that hangs delays no other. A shard packs two adapters of a queue at a time. While the adapters
//! that wait for the pool overfill host memory, no download starts for a later request.

use crate::adapters::{
    Adapter, AdapterManager, AdapterSpec, DownloadQueue, Group, Residency, State,
};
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
    /// Returns the name by which the shard knows this queue.
    fn name(&self) -> &str {
        match self {
            DownloadQueue::Directory(root) => root,
            DownloadQueue::S3 => "s3",
            DownloadQueue::Hub => "hub",
            DownloadQueue::Uploads => "uploads",
            DownloadQueue::Merges => "merges",
        }
    }

    fn max_concurrent(&self) -> usize {
        match self {
            DownloadQueue::Directory(_) | DownloadQueue::Uploads => 8,
            DownloadQueue::S3 | DownloadQueue::Hub => 24,
            DownloadQueue::Merges => 2,
        }
    }
}

/// Starts the downloads that their queues and host memory allow.
pub(super) fn schedule(
    config: &SchedulerConfig,
    adapters: &mut AdapterManager,
    queues: &Queues,
    batch: &Batch,
    now: Instant,
    actions: &mut Vec<Action>,
) {
    if adapters.table.count(Group::Wanted) == 0 {
        return actions.extend(restore_next(adapters));
    }
    for handle in wanted(adapters) {
        adapters.lease_members(handle, now);
    }
    let backlog_since = backlog_since(config, adapters, queues);
    let mut running = HashMap::<_, usize>::new();
    for handle in adapters.table.members(Group::Downloading) {
        *running.entry(adapters.table[handle].spec.download_queue.clone()).or_default() += 1;
    }
    for handle in wanted(adapters) {
        let adapter = &adapters.table[handle];
        let State::Wanted { since } = adapter.state else { continue };
        let queue = &adapter.spec.download_queue;
        let num_running = running.entry(queue.clone()).or_default();
        // The backlog does not delay an adapter that is being read again, as it had room before.
        let has_room =
            adapter.digest.is_some() || backlog_since.is_none_or(|oldest| since <= oldest);
        let is_ready = *num_running < queue.max_concurrent()
            && has_room
            && adapter.pending_moves == 0
            && (!adapter.crash_count.is_quarantined()
                || may_read_quarantined(adapters, queues, batch));
        if is_ready && fetch_members(adapters, handle, actions) {
            *num_running += 1;
            actions.extend(start(adapters, handle));
        }
    }
}

/// Returns the wanted adapters in download order. Within each queue tenants take turns, each with
/// its oldest adapter first. Quarantined adapters come last.
fn wanted(adapters: &AdapterManager) -> Vec<AdapterHandle> {
    let mut turns = HashMap::<_, usize>::new();
    let mut take_turn = |handle| {
        let AdapterSpec { tenant, download_queue, .. } = &adapters.table[handle].spec;
        *turns.entry((tenant, download_queue)).and_modify(|turn| *turn += 1).or_default()
    };
    for handle in adapters.table.members(Group::Downloading) {
        take_turn(handle);
    }
    let mut wanted: Vec<_> = adapters.table.members(Group::Wanted).collect();
    wanted.sort_unstable();
    let key =
        |handle| (adapters.table[handle].crash_count.is_quarantined(), take_turn(handle), handle);
    let mut keys = Vec::from_iter(wanted.into_iter().map(key));
    keys.sort_unstable();
    keys.into_iter().map(|(.., handle)| handle).collect()
}

/// Starts to read one idle name again after a restart. They are read one at a time, and only while
/// no request waits for a download.
fn restore_next(adapters: &mut AdapterManager) -> Option<Action> {
    let latest = adapters.table.members(Group::Restorable).next_back()?;
    if adapters.table.count(Group::Downloading) > 0 {
        return None;
    }
    start(adapters, latest)
}

/// Moves a merge's members out of the disk cache, and returns whether they are all in memory. A
/// file of that cache may be gone, and only a move finds that out in time to download it again.
fn fetch_members(
    adapters: &mut AdapterManager,
    handle: AdapterHandle,
    actions: &mut Vec<Action>,
) -> bool {
    let member_handles = adapters.table[handle].leased_members.clone();
    for &member_handle in &member_handles {
        if adapters.table[member_handle].residency() == Some(Residency::Disk) {
            actions.push(adapters.start_move(member_handle, Tier::Host));
        }
    }
    let mut members = member_handles.iter().map(|member_handle| &adapters.table[*member_handle]);
    members.all(|member| member.residency().is_some() && member.pending_moves == 0)
}

fn start(adapters: &mut AdapterManager, handle: AdapterHandle) -> Option<Action> {
    adapters.table.update(handle, |adapter| {
        adapter.state = State::Downloading;
        let mut origin = adapter.spec.origin.clone();
        if let Origin::Merge(merge) = &mut origin {
            merge.handles.clone_from(&adapter.leased_members);
        }
        Action::Download(DownloadRequest {
            handle,
            origin: Some(origin),
            download_queue: adapter.spec.download_queue.name().into(),
            fingerprint: adapter.spec.fingerprint.clone(),
        })
    })
}

/// If the adapters that wait for the pool overfill host memory, returns when their oldest request
/// arrived. They are in use and cannot be evicted, so no later request may start a download.
fn backlog_since(
    config: &SchedulerConfig,
    adapters: &AdapterManager,
    queues: &Queues,
) -> Option<Instant> {
    let waiting = || {
        queues
            .adapters()
            .filter(|handle| adapters.table[*handle].residency() == Some(Residency::Host))
    };
    let is_full =
        waiting().map(|handle| adapters.table[handle].bytes()).sum::<u64>() > config.host_bytes;
    let arrivals = waiting().filter_map(|handle| queues.head(handle)).map(|job| job.since);
    arrivals.min().filter(|_| is_full)
}

/// Returns whether a quarantined adapter may be read. It waits until nothing else could be to blame
/// for a crash: no other quarantined adapter, and none that a quarantined request may need.
fn may_read_quarantined(adapters: &AdapterManager, queues: &Queues, batch: &Batch) -> bool {
    let could_be_blamed =
        |adapter: &Adapter| adapter.crash_count.is_quarantined() || adapter.digest.is_some();
    let is_runnable_in_quarantine = |job: &Job| {
        let is_cached = |handle| adapters.table[handle].residency().is_some();
        job.crash_count.is_quarantined() && job.request.adapter.is_none_or(is_cached)
    };
    // After a failed move, an adapter is read again as soon as the shards have dropped it.
    let is_returning = |handle: AdapterHandle| adapters.table[handle].pending_moves > 0;
    !adapters.in_progress().any(|(_, adapter)| could_be_blamed(adapter))
        && !adapters.table.members(Group::Wanted).any(is_returning)
        && !queues.jobs().chain(batch.jobs()).any(is_runnable_in_quarantine)
}
