//! Adapters from their first lease to their end: what leads to each, and what keeps it.

mod adapter;
mod events;
mod pins;
mod spec;
mod table;

pub(super) use adapter::{Adapter, Residency, State, Turn};
pub use spec::{AdapterInfo, AdapterSpec, DownloadQueue};
pub(super) use table::Group;

use crate::SchedulerConfig;
use lorabay_types::proto::download_request::Origin;
use lorabay_types::{Result, TenantId, Viewer};
use spec::Key;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Instant;
use table::Table;

/// Names one adapter, also across restarts of the shards, and is never used again.
pub type AdapterHandle = u64;

pub(super) struct Adapters {
    pub limits: SchedulerConfig,
    pub all: Table,
    by_key: BTreeMap<Key, AdapterHandle>,
    pub pins: HashMap<String, AdapterHandle>,
    /// When each tenant's oldest waiter last entered the pool.
    pub last_served: HashMap<TenantId, Instant>,
    /// Counts events, to number handles and to order uses.
    clock: u64,
}

impl Adapters {
    pub fn new(limits: SchedulerConfig) -> Self {
        let (all, by_key, pins, last_served) = Default::default();
        Self { limits, all, by_key, pins, last_served, clock: 0 }
    }

    /// The adapter that a spec leads to, unless that is a failure which has expired.
    pub fn find(&self, spec: &AdapterSpec, now: Instant) -> Option<&Adapter> {
        Some(&self.all[*self.by_key.get(&spec.key())?]).filter(|adapter| !adapter.is_expired(now))
    }

    /// Those that are being read, or are entering the pool.
    pub fn under_way(&self) -> impl Iterator<Item = (AdapterHandle, &Adapter)> {
        let groups = [Group::Downloading, Group::Loading].map(|group| self.all.members(group));
        groups.into_iter().flatten().map(|handle| (handle, &self.all[handle]))
    }

    /// One may have begun while a suspect request was paused, and would be blamed in its place.
    pub fn is_trying_one(&self) -> bool {
        self.all.members(Group::Downloading).any(|read| self.all[read].suspicion.is_suspect())
    }

    /// Of all versions of a spec, the newest that some tier has.
    pub fn held_version(&self, spec: &AdapterSpec) -> Option<u64> {
        let (stem, _) = spec.key();
        let versions = self.by_key.range((stem.clone(), 0)..=(stem, u64::MAX));
        let held = versions.filter(|(_, handle)| self.all[**handle].info().is_some());
        held.max_by_key(|(_, handle)| **handle).map(|((_, version), _)| *version)
    }

    pub fn acquire(&mut self, spec: AdapterSpec, now: Instant) -> AdapterHandle {
        if self.find(&spec, now).is_none() {
            self.forget(&spec);
        }
        let key = spec.key();
        let handle = self.by_key.get(&key).copied().unwrap_or_else(|| {
            let members = members(&spec).to_vec();
            let handle = self.insert(Adapter::wanted(spec, now));
            members.into_iter().for_each(|member| self.join(member, handle));
            self.by_key.insert(key, handle);
            handle
        });
        self.lease(handle);
        handle
    }

    fn insert(&mut self, adapter: Adapter) -> AdapterHandle {
        self.clock += 1;
        self.all.insert(self.clock, adapter);
        self.clock
    }

    fn lease(&mut self, handle: AdapterHandle) {
        self.clock += 1;
        self.all.update(handle, |adapter| {
            (adapter.leases, adapter.last_used) = (adapter.leases + 1, self.clock);
        });
    }

    /// Returns the number of leases left.
    pub fn release(&mut self, handle: AdapterHandle) -> usize {
        self.clock += 1;
        let left = self.all.update(handle, |adapter| {
            (adapter.leases, adapter.last_used) = (adapter.leases - 1, self.clock);
            adapter.leases
        });
        left.unwrap_or(0)
    }

    fn join(&mut self, part: AdapterHandle, merge: AdapterHandle) {
        self.lease(part);
        self.all.update(part, |member| member.merges.insert(merge));
        let Adapter { spec, digest, forgotten, .. } = &self.all[part];
        let (member, is_gone) = ((spec.clone(), digest.clone()), *forgotten);
        self.all.update(merge, |merge| {
            merge.members.push(member);
            merge.parts.push(part);
            merge.is_orphan |= is_gone;
        });
    }

    /// A wanted merge fails with its parts. One that is made again gets parts of its own, since
    /// its members may have been updated or unloaded.
    pub fn gather_parts(&mut self, handle: AdapterHandle, now: Instant) {
        let merge = &self.all[handle];
        let failure = |part: &AdapterHandle| {
            let error = self.outcome(*part)?.err()?;
            Some(self.all[*part].spec.redact_error(Viewer::Tenant(merge.spec.tenant), &error))
        };
        if let Some(error) = merge.parts.iter().find_map(failure) {
            self.fail(handle, error, now);
        } else if merge.parts.is_empty() {
            for (spec, digest) in merge.members.clone() {
                let wanted = Adapter::wanted(spec, now);
                let part = self.insert(Adapter { leases: 1, forgotten: true, digest, ..wanted });
                self.all.update(handle, |merge| merge.parts.push(part));
            }
        }
    }

    fn release_parts(&mut self, handle: AdapterHandle) {
        let parts = self.all.update(handle, |merge| std::mem::take(&mut merge.parts));
        parts.into_iter().flatten().for_each(|part| _ = self.release(part));
    }

    pub fn forget(&mut self, spec: &AdapterSpec) {
        if let Some(handle) = self.by_key.get(&spec.key()) {
            self.put_out_of_reach(*handle);
        }
    }

    pub fn put_out_of_reach(&mut self, handle: AdapterHandle) {
        let Some(adapter) = self.all.get(handle).filter(|adapter| !adapter.forgotten) else {
            return;
        };
        self.by_key.remove(&adapter.spec.key());
        for merge in adapter.merges.clone() {
            self.all.update(merge, |merge| merge.is_orphan = true);
        }
        self.all.update(handle, |adapter| adapter.forgotten = true);
        self.unpin(handle);
    }

    pub fn remove(&mut self, handle: AdapterHandle) {
        self.release_parts(handle);
        self.put_out_of_reach(handle);
        if let Some(adapter) = self.all.remove(handle) {
            for member in members(&adapter.spec) {
                self.all.update(*member, |member| member.merges.remove(&handle));
            }
        }
    }

    pub fn outcome(&self, handle: AdapterHandle) -> Option<Result<Arc<AdapterInfo>>> {
        match &self.all.get(handle)?.state {
            State::Wanted { .. } | State::Downloading => None,
            State::Failed { error, .. } => Some(Err(error.clone())),
            State::Held(info, _) => Some(Ok(info.clone())),
        }
    }
}

fn members(spec: &AdapterSpec) -> &[AdapterHandle] {
    if let Origin::Merge(merge) = &spec.origin { &merge.handles } else { &[] }
}
