//! The table of adapters, indexed so that scheduling never looks at an idle one.
//!
//! Each adapter has one state. The table sorts adapters into groups by it, such as those that are
//! wanted or those that are unused in host memory, and sums each group's bytes. Every change passes
//! through [`Table::update`], so no code path can forget to give bytes back.

use super::{Adapter, Residency, State};
use crate::AdapterHandle;
use crate::tokenizer_memory::TokenizerUsage;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Index;

/// An index of the table. An adapter is in several at once.
#[derive(Clone, Copy)]
pub enum Group {
    /// It waits for a download, and is leased or pinned.
    Wanted,
    /// It is to be read again after a restart, though nothing waits for it.
    Restorable,
    Downloading,
    /// It is wanted or downloading, and has never been read.
    New,
    Failed,
    Disk,
    Host,
    Pool,
    Loading,
    Draining,
    /// It is in that tier, and has no lease and no pin.
    UnusedOnDisk,
    UnusedOnHost,
    /// Nothing uses it, and nothing will.
    Unwanted,
    Pinned,
    PinnedOutsidePool,
    /// It is leased, or in the pool.
    Active,
    Idle,
}

fn groups(adapter: &Adapter) -> impl Iterator<Item = Group> + use<> {
    let residency = adapter.residency();
    let is_unused = adapter.leases == 0 && !adapter.is_pinned;
    let is_wanted = matches!(adapter.state, State::Wanted { .. });
    let is_reachable = !adapter.is_invalidated && !adapter.is_orphan;
    let is_kept = match adapter.state {
        State::Wanted { .. } => adapter.is_restored && is_reachable,
        State::Downloading | State::Held(_, Residency::Loading) => true,
        State::Failed { .. } | State::Held(..) => is_reachable,
    };
    let takes_pool = residency.is_some_and(Residency::takes_pool);
    let memberships = [
        (Group::Wanted, is_wanted && !is_unused),
        (Group::Restorable, is_wanted && is_unused && is_kept),
        (Group::Downloading, matches!(adapter.state, State::Downloading)),
        (Group::New, adapter.is_awaited() && adapter.digest.is_none()),
        (Group::Failed, matches!(adapter.state, State::Failed { .. })),
        (Group::Disk, residency == Some(Residency::Disk)),
        (Group::Host, residency == Some(Residency::Host)),
        (Group::Pool, takes_pool),
        (Group::Loading, residency == Some(Residency::Loading)),
        (Group::Draining, matches!(residency, Some(Residency::Draining(_)))),
        (Group::UnusedOnDisk, residency == Some(Residency::Disk) && is_unused),
        (Group::UnusedOnHost, residency == Some(Residency::Host) && is_unused),
        (Group::Unwanted, is_unused && !is_kept),
        (Group::Pinned, adapter.is_pinned),
        (Group::PinnedOutsidePool, adapter.is_pinned && residency.is_some() && !takes_pool),
        (Group::Active, adapter.leases > 0 || takes_pool),
        (Group::Idle, adapter.leases == 0 && !takes_pool),
    ];
    memberships.into_iter().filter_map(|(group, is_member)| is_member.then_some(group))
}

#[derive(Default)]
struct Members {
    by_last_use: BTreeSet<(u64, AdapterHandle)>,
    bytes: u64,
}

#[derive(Default)]
struct Groups([Members; Group::Idle as usize + 1]);

impl Groups {
    fn enter(&mut self, handle: AdapterHandle, adapter: &Adapter) {
        for group in groups(adapter) {
            let members = &mut self.0[group as usize];
            members.by_last_use.insert((adapter.last_used, handle));
            members.bytes += adapter.bytes();
        }
    }

    fn leave(&mut self, handle: AdapterHandle, adapter: &Adapter) {
        for group in groups(adapter) {
            let members = &mut self.0[group as usize];
            members.by_last_use.remove(&(adapter.last_used, handle));
            members.bytes -= adapter.bytes();
        }
    }
}

#[derive(Default)]
pub struct Table {
    adapters: BTreeMap<AdapterHandle, Box<Adapter>>,
    groups: Groups,
    tokenizer_usage: TokenizerUsage,
}

impl Table {
    pub fn insert(&mut self, handle: AdapterHandle, adapter: Adapter) {
        self.groups.enter(handle, &adapter);
        self.adapters.insert(handle, Box::new(adapter));
    }

    /// Edits an adapter and updates its groups. Returns `None` if the adapter is gone.
    pub fn update<T>(
        &mut self,
        handle: AdapterHandle,
        edit: impl FnOnce(&mut Adapter) -> T,
    ) -> Option<T> {
        let adapter = self.adapters.get_mut(&handle)?;
        self.groups.leave(handle, adapter);
        let held_before = adapter.info().cloned();
        let result = edit(adapter);
        self.tokenizer_usage.replace(adapter.payer(), held_before.as_ref(), adapter.info());
        self.groups.enter(handle, adapter);
        Some(result)
    }

    pub(super) fn remove(&mut self, handle: AdapterHandle) -> Option<Box<Adapter>> {
        let adapter = self.adapters.remove(&handle)?;
        self.groups.leave(handle, &adapter);
        self.tokenizer_usage.replace(adapter.payer(), adapter.info(), None);
        Some(adapter)
    }

    pub fn tokenizer_usage(&self) -> &TokenizerUsage {
        &self.tokenizer_usage
    }

    pub fn get(&self, handle: AdapterHandle) -> Option<&Adapter> {
        self.adapters.get(&handle).map(|adapter| &**adapter)
    }

    /// Returns all adapters, oldest first. Scheduling must not call this, as there may be very
    /// many.
    pub fn handles(&self) -> impl Iterator<Item = AdapterHandle> {
        self.adapters.keys().copied()
    }

    /// Returns a group's adapters, least recently used first.
    pub fn members(&self, group: Group) -> impl DoubleEndedIterator<Item = AdapterHandle> {
        self.groups.0[group as usize].by_last_use.iter().map(|(_, handle)| *handle)
    }

    pub fn count(&self, group: Group) -> usize {
        self.groups.0[group as usize].by_last_use.len()
    }

    pub fn bytes(&self, group: Group) -> u64 {
        self.groups.0[group as usize].bytes
    }
}

impl Index<AdapterHandle> for Table {
    type Output = Adapter;

    fn index(&self, handle: AdapterHandle) -> &Adapter {
        &self.adapters[&handle]
    }
}
