//! Tracks each adapter from its first lease to its removal.
//!
//! ```text
//! downloading → host → loading → resident → draining → host → disk → gone
//!       ↓
//!     failed (remembered for 2 s)
//! ```
//!
//! 1. A request takes a lease on its adapter. If no tier has it, the shard fetches, checks and
//!    packs it off its model thread, and reports its digest, resident bytes and memory fraction.
//! 2. The router tokenizes the prompt with the adapter's tokenizer, and the request joins that
//!    adapter's queue.
//! 3. [`crate::residency`] moves the adapter into the pool.
//!
//! The driver releases leases and requests from destructors, so a client that leaves releases each
//! exactly once. A new version of an adapter has another spec, and is a new adapter.

mod adapter;
mod events;
mod pins;
mod spec;
mod table;

pub(super) use adapter::{Adapter, Residency, State, Turn};
pub use spec::{AdapterInfo, AdapterSpec, Allocation, DownloadQueue};
pub(super) use table::Group;

use crate::SchedulerConfig;
use crate::residency::User;
use adapter::MergeMember;
use lorabay_types::proto::download_request::Origin;
use lorabay_types::{Requester, Result, TenantId, Viewer};
use spec::Key;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Instant;
use table::Table;

/// Identifies one adapter, also across restarts of the shards. A handle is never reused.
pub type AdapterHandle = u64;

pub(super) struct AdapterManager {
    pub config: SchedulerConfig,
    pub table: Table,
    by_key: BTreeMap<Key, AdapterHandle>,
    pub pins: HashMap<String, AdapterHandle>,
    /// When each tenant's oldest waiter last entered the pool.
    pub last_served: HashMap<TenantId, Instant>,
    /// Who has used each resident within the last cycle, while others waited for the pool.
    pub recent_users: HashMap<AdapterHandle, User>,
    /// Counts events, to number handles and to order uses.
    clock: u64,
}

impl AdapterManager {
    pub fn new(config: SchedulerConfig) -> Self {
        Self {
            config,
            table: Table::default(),
            by_key: BTreeMap::new(),
            pins: HashMap::new(),
            last_served: HashMap::new(),
            recent_users: HashMap::new(),
            clock: 0,
        }
    }

    /// Returns the adapter of a spec, unless it is a failure that has expired.
    pub fn find(&self, spec: &AdapterSpec, now: Instant) -> Option<&Adapter> {
        let handle = *self.by_key.get(&spec.key())?;
        let adapter = &self.table[handle];
        (!adapter.is_expired(now)).then_some(adapter)
    }

    /// Returns the adapters that are being read, or are entering the pool.
    pub fn in_progress(&self) -> impl Iterator<Item = (AdapterHandle, &Adapter)> {
        let groups = [Group::Downloading, Group::Loading].map(|group| self.table.members(group));
        groups.into_iter().flatten().map(|handle| (handle, &self.table[handle]))
    }

    /// Returns whether a quarantined adapter is being read. That may have begun while a quarantined
    /// request was paused, and the adapter would be blamed for that request's crash.
    pub fn is_reading_quarantined(&self) -> bool {
        self.table
            .members(Group::Downloading)
            .any(|handle| self.table[handle].crash_count.is_quarantined())
    }

    /// Returns the newest version of a spec that some tier has.
    pub fn cached_version(&self, spec: &AdapterSpec) -> Option<u64> {
        let first = Key { version: 0, ..spec.key() };
        let last = Key { version: u64::MAX, ..first.clone() };
        let versions = self.by_key.range(first..=last);
        let cached = versions.filter(|(_, handle)| self.table[**handle].info().is_some());
        cached.max_by_key(|(_, handle)| **handle).map(|(key, _)| key.version)
    }

    /// Takes a lease on the adapter of a spec, and adds the adapter if it is unknown.
    pub fn acquire(
        &mut self,
        spec: AdapterSpec,
        requester: Requester,
        now: Instant,
    ) -> AdapterHandle {
        if self.find(&spec, now).is_none() {
            self.invalidate(&spec);
        }
        let key = spec.key();
        let handle = self.by_key.get(&key).copied().unwrap_or_else(|| {
            let members = members(&spec).to_vec();
            let handle = self.insert(Adapter::wanted(spec, requester, now));
            for member in members {
                self.add_merge_member(member, handle);
            }
            self.by_key.insert(key, handle);
            handle
        });
        // A download that has begun may be lost, and must then be repeated for this requester too.
        if self.table[handle].is_awaited() {
            self.table.update(handle, |adapter| adapter.add_requester(requester));
        }
        self.lease(handle);
        handle
    }

    fn insert(&mut self, adapter: Adapter) -> AdapterHandle {
        self.clock += 1;
        self.table.insert(self.clock, adapter);
        self.clock
    }

    fn lease(&mut self, handle: AdapterHandle) {
        self.clock += 1;
        self.table.update(handle, |adapter| {
            adapter.leases += 1;
            adapter.last_used = self.clock;
        });
    }

    /// Releases a lease, and returns the number of leases left.
    pub fn release(&mut self, handle: AdapterHandle) -> usize {
        self.clock += 1;
        let left = self.table.update(handle, |adapter| {
            adapter.leases -= 1;
            adapter.last_used = self.clock;
            adapter.leases
        });
        left.unwrap_or(0)
    }

    fn add_merge_member(&mut self, member_handle: AdapterHandle, merge: AdapterHandle) {
        self.lease(member_handle);
        self.table.update(member_handle, |member| member.merges.insert(merge));
        let Adapter { spec, digest, is_invalidated, .. } = &self.table[member_handle];
        let member = MergeMember { spec: spec.clone(), digest: digest.clone() };
        let is_gone = *is_invalidated;
        self.table.update(merge, |merge| {
            merge.members.push(member);
            merge.leased_members.push(member_handle);
            merge.is_orphan |= is_gone;
        });
    }

    /// Makes sure that a wanted merge has leases on its members, and fails it if one has failed. A
    /// merge that is computed again reads its own copies of them, since they may have been updated
    /// or unloaded.
    pub fn lease_members(&mut self, handle: AdapterHandle, now: Instant) {
        let merge = &self.table[handle];
        let failure = |member_handle: &AdapterHandle| {
            let error = self.download_result(*member_handle)?.err()?;
            let member = &self.table[*member_handle];
            Some(member.spec.redact_error(Viewer::Tenant(merge.spec.tenant), &error))
        };
        if let Some(error) = merge.leased_members.iter().find_map(failure) {
            self.fail(handle, error, now);
        } else if merge.leased_members.is_empty() {
            let requester = merge.requesters[0];
            for MergeMember { spec, digest } in merge.members.clone() {
                let wanted = Adapter::wanted(spec, requester, now);
                let member_handle =
                    self.insert(Adapter { leases: 1, is_invalidated: true, digest, ..wanted });
                self.table.update(handle, |merge| merge.leased_members.push(member_handle));
            }
        }
    }

    fn release_members(&mut self, handle: AdapterHandle) {
        let member_handles =
            self.table.update(handle, |merge| std::mem::take(&mut merge.leased_members));
        for member_handle in member_handles.into_iter().flatten() {
            self.release(member_handle);
        }
    }

    pub fn invalidate(&mut self, spec: &AdapterSpec) {
        if let Some(handle) = self.by_key.get(&spec.key()) {
            self.invalidate_handle(*handle);
        }
    }

    /// Makes an adapter unreachable by its spec. Its existing leases stay valid.
    pub fn invalidate_handle(&mut self, handle: AdapterHandle) {
        let Some(adapter) = self.table.get(handle).filter(|adapter| !adapter.is_invalidated) else {
            return;
        };
        self.by_key.remove(&adapter.spec.key());
        for merge in adapter.merges.clone() {
            self.table.update(merge, |merge| merge.is_orphan = true);
        }
        self.table.update(handle, |adapter| adapter.is_invalidated = true);
        self.unpin(handle);
    }

    pub fn remove(&mut self, handle: AdapterHandle) {
        self.release_members(handle);
        self.invalidate_handle(handle);
        if let Some(adapter) = self.table.remove(handle) {
            for member in members(&adapter.spec) {
                self.table.update(*member, |member| member.merges.remove(&handle));
            }
        }
    }

    pub fn download_result(&self, handle: AdapterHandle) -> Option<Result<Arc<AdapterInfo>>> {
        match &self.table.get(handle)?.state {
            State::Wanted { .. } | State::Downloading => None,
            State::Failed { error, .. } => Some(Err(error.clone())),
            State::Held(info, _) => Some(Ok(info.clone())),
        }
    }
}

fn members(spec: &AdapterSpec) -> &[AdapterHandle] {
    if let Origin::Merge(merge) = &spec.origin { &merge.handles } else { &[] }
}
