//! Decides which of the wanted adapters are downloaded now.
//!
//! Each `--adapter-dir`, uploads, the Hub, S3 and merges have a download queue each, so a source
//! that hangs delays no other. Tenants share each queue by the rule of [`Holdings`], so one tenant's
//! slow downloads delay no other's. While the adapters that wait for the pool overfill host memory,
//! no download starts for a later request of the tenants that wait for them.

use crate::adapters::{Adapter, AdapterManager, DownloadQueue, Group, Residency, State};
use crate::batch::Batch;
use crate::queues::Queues;
use crate::request::Job;
use crate::{Action, AdapterHandle, SchedulerConfig};
use lorabay_types::fair::{Capacity, Demand, Holdings};
use lorabay_types::proto::DownloadRequest;
use lorabay_types::proto::download_request::Origin;
use lorabay_types::proto::move_request::Tier;
use lorabay_types::{Priority, Requester, TenantId};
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

    fn capacity(&self) -> Capacity {
        Capacity::jobs(match self {
            DownloadQueue::Directory(_) | DownloadQueue::Uploads => 8,
            DownloadQueue::S3 | DownloadQueue::Hub => 24,
            DownloadQueue::Merges => 2,
        })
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
    for handle in Vec::from_iter(adapters.table.members(Group::Wanted)) {
        adapters.lease_members(handle, now);
    }
    let backlogs = backlogs(config, adapters, queues);
    let backlog_since = |Requester { share, priority }| {
        let sooner = backlogs.get(&share.tenant)?.iter().filter(|(other, _)| **other <= priority);
        sooner.map(|(_, arrived_at)| *arrived_at).min()
    };
    let mut running = HashMap::<_, Holdings>::new();
    for handle in adapters.table.members(Group::Downloading) {
        let adapter = &adapters.table[handle];
        running.entry(adapter.spec.download_queue.clone()).or_default().add(adapter.payer(), 1);
    }
    for (handle, requester) in wanted(adapters, running.clone()) {
        let adapter = &adapters.table[handle];
        let State::Wanted { since } = adapter.state else { continue };
        let queue = &adapter.spec.download_queue;
        let holdings = running.entry(queue.clone()).or_default();
        // The backlog does not delay an adapter that is being read again, as it had room before.
        let has_room = adapter.digest.is_some()
            || backlog_since(requester).is_none_or(|oldest| since <= oldest);
        let is_ready = holdings.admits(queue.capacity(), requester.share, Demand::ONE_JOB)
            && has_room
            && adapter.pending_moves == 0
            && (!adapter.crash_count.is_quarantined()
                || may_read_quarantined(adapters, queues, batch));
        if is_ready && fetch_members(adapters, handle, actions) {
            holdings.add(requester.share, 1);
            actions.extend(start(adapters, handle, requester));
        }
    }
}

/// Returns the wanted adapters in download order, once for each tenant that wants them. Within each
/// queue tenants take turns by weight, each by priority and then with its oldest adapter first.
/// Quarantined adapters come last.
fn wanted(
    adapters: &AdapterManager,
    mut holdings: HashMap<DownloadQueue, Holdings>,
) -> Vec<(AdapterHandle, Requester)> {
    let mut wanted = Vec::new();
    for handle in adapters.table.members(Group::Wanted) {
        wanted.extend(adapters.table[handle].requesters.iter().map(|by| (handle, *by)));
    }
    wanted.sort_by_key(|(handle, requester)| (requester.priority, *handle));
    let mut turns = Vec::new();
    for (handle, requester) in wanted {
        let adapter = &adapters.table[handle];
        let holdings = holdings.entry(adapter.spec.download_queue.clone()).or_default();
        // The bits of a float that is not negative sort as its value does.
        let load = holdings.load(requester.share).to_bits();
        holdings.add(requester.share, 1);
        turns.push(((adapter.crash_count.is_quarantined(), load, handle), (handle, requester)));
    }
    turns.sort_by_key(|(turn, _)| *turn);
    turns.into_iter().map(|(_, download)| download).collect()
}

/// Starts to read one idle name again after a restart. They are read one at a time, and only while
/// no request waits for a download.
fn restore_next(adapters: &mut AdapterManager) -> Option<Action> {
    let latest = adapters.table.members(Group::Restorable).next_back()?;
    if adapters.table.count(Group::Downloading) > 0 {
        return None;
    }
    let requester = adapters.table[latest].requesters[0];
    start(adapters, latest, requester)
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

fn start(
    adapters: &mut AdapterManager,
    handle: AdapterHandle,
    requester: Requester,
) -> Option<Action> {
    adapters.table.update(handle, |adapter| {
        adapter.requesters.sort_by_key(|other| other.share.tenant != requester.share.tenant);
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
            requester: Some(requester.into()),
        })
    })
}

/// If the adapters that wait for the pool overfill host memory, returns when each tenant's oldest
/// request of each priority arrived. They are in use and cannot be evicted, so a request that comes
/// after those may start no download.
fn backlogs(
    config: &SchedulerConfig,
    adapters: &AdapterManager,
    queues: &Queues,
) -> HashMap<TenantId, HashMap<Priority, Instant>> {
    let waiting = || {
        queues
            .adapters()
            .filter(|handle| adapters.table[*handle].residency() == Some(Residency::Host))
    };
    let mut backlogs = HashMap::<_, HashMap<_, Instant>>::new();
    if waiting().map(|handle| adapters.table[handle].bytes()).sum::<u64>() > config.host_bytes {
        for Job { request, arrived_at, .. } in waiting().flat_map(|handle| queues.heads(handle)) {
            let backlog = backlogs.entry(request.share.tenant).or_default();
            let oldest = backlog.entry(request.priority).or_insert(*arrived_at);
            *oldest = (*oldest).min(*arrived_at);
        }
    }
    backlogs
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
