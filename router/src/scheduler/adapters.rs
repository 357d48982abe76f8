//! The one table of adapters. Byte counts are derived from its states, so no refund can be missed.

use super::queues::Queues;
use super::recovery::Suspicion;
use super::{Limits, Output, RequestId};
use crate::error::{Error, Kind, Result};
use crate::proto::{self, download_request::Origin, r#move::Tier};
use crate::text::Vocabulary;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A bad id is neither fetched for every request nor refused for ever.
const FAILURE_MEMORY: Duration = Duration::from_secs(2);

/// Names one adapter, also across restarts of the shards, and is never used again.
pub type Handle = u64;

/// What to download. Equal origins of equal version are one adapter.
#[derive(Clone)]
pub struct Order {
    /// What users call it.
    pub id: String,
    pub origin: Origin,
    /// 0 unless `id` is a registered name.
    pub version: u64,
    /// Keeps it on the device, in place of any earlier version.
    pub pinned: bool,
}

type Key = (Vec<u8>, u64);

impl Order {
    fn key(&self) -> Key {
        let mut bytes = Vec::new();
        self.origin.encode(&mut bytes);
        (bytes, self.version)
    }
}

pub struct AdapterInfo {
    pub digest: Arc<str>,
    /// `local`, `s3` or `hub`. Empty for a merge.
    pub source: String,
    pub bytes: u64,
    pub memory_fraction: f64,
    pub rank: u32,
    pub vocabulary: Vocabulary,
}

pub(super) enum State {
    Wanted { since: Instant },
    Downloading,
    Failed { error: Error, until: Instant },
    Held(Arc<AdapterInfo>, Place),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Place {
    Disk,
    Host,
    Loading,
    Resident(Turn),
    /// Finishes what runs, and takes nothing new.
    Draining(Turn),
}

/// When an adapter reached the device, and the request that was then first in its queue.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Turn {
    pub began: Instant,
    pub first: Option<RequestId>,
}

impl Place {
    pub fn takes_pool(self) -> bool {
        !matches!(self, Place::Disk | Place::Host)
    }
}

pub(super) struct Adapter {
    pub order: Order,
    pub state: State,
    pub leases: usize,
    pub last_used: u64,
    /// It was unloaded, or replaced by a later version.
    pub forgotten: bool,
    /// Of its first download. One after a restart must match it.
    pub digest: Option<Arc<str>>,
    /// It had a name and was in memory when the shards were lost, so it is read again unasked.
    pub is_restored: bool,
    /// For a merge: how to get its members again, and their digests.
    members: Vec<(Order, Option<Arc<str>>)>,
    /// For a merge: its members, on which it holds leases until it is made.
    pub parts: Vec<Handle>,
    pub suspicion: Suspicion,
}

impl Adapter {
    fn wanted(order: Order, now: Instant) -> Self {
        Self {
            order,
            state: State::Wanted { since: now },
            leases: 0,
            last_used: 0,
            forgotten: false,
            digest: None,
            is_restored: false,
            members: Vec::new(),
            parts: Vec::new(),
            suspicion: Suspicion::default(),
        }
    }

    pub fn is_awaited(&self) -> bool {
        matches!(self.state, State::Wanted { .. } | State::Downloading)
    }

    pub fn resident_since(&self) -> Option<Instant> {
        if let Some(Place::Resident(turn)) = self.place() { Some(turn.began) } else { None }
    }

    pub fn place(&self) -> Option<Place> {
        if let State::Held(_, place) = self.state { Some(place) } else { None }
    }

    pub fn info(&self) -> Option<&AdapterInfo> {
        if let State::Held(info, _) = &self.state { Some(info) } else { None }
    }

    pub fn bytes(&self) -> u64 {
        self.info().map_or(0, |info| info.bytes)
    }
}

pub(super) struct Adapters {
    pub limits: Limits,
    pub all: BTreeMap<Handle, Adapter>,
    by_key: HashMap<Key, Handle>,
    pub pins: BTreeMap<String, Handle>,
    /// Counts events, to number handles and to order uses.
    clock: u64,
}

impl Adapters {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            all: BTreeMap::new(),
            by_key: HashMap::new(),
            pins: BTreeMap::new(),
            clock: 0,
        }
    }

    /// The adapter that an order leads to, unless that is a failure which has expired.
    pub fn find(&self, order: &Order, now: Instant) -> Option<&Adapter> {
        let adapter = &self.all[self.by_key.get(&order.key())?];
        (!matches!(adapter.state, State::Failed { until, .. } if until <= now)).then_some(adapter)
    }

    pub fn acquire(&mut self, order: Order, now: Instant) -> Handle {
        if self.find(&order, now).is_none() {
            self.forget(&order);
        }
        let handle = self.by_key.get(&order.key()).copied().unwrap_or_else(|| {
            let (key, mut adapter) = (order.key(), Adapter::wanted(order, now));
            if let Origin::Merge(merge) = &adapter.order.origin {
                for &part in &merge.handles {
                    let member = self.lease(part);
                    adapter.members.push((member.order.clone(), member.digest.clone()));
                    adapter.parts.push(part);
                }
            }
            let handle = self.insert(adapter);
            self.by_key.insert(key, handle);
            handle
        });
        self.lease(handle);
        handle
    }

    fn insert(&mut self, adapter: Adapter) -> Handle {
        self.clock += 1;
        self.all.insert(self.clock, adapter);
        self.clock
    }

    fn lease(&mut self, handle: Handle) -> &Adapter {
        self.clock += 1;
        let adapter = self.all.get_mut(&handle).expect("it is new, named by a key, or leased");
        (adapter.leases, adapter.last_used) = (adapter.leases + 1, self.clock);
        adapter
    }

    /// A wanted merge fails with its parts. One that is made again after a restart gets parts of
    /// its own, since its members may have been updated or unloaded.
    pub fn gather_parts(&mut self, handle: Handle, now: Instant) {
        let merge = &self.all[&handle];
        if let Some(error) = merge.parts.iter().find_map(|part| self.outcome(*part)?.err()) {
            self.fail(handle, error, now);
        } else if merge.parts.is_empty() {
            for (order, digest) in merge.members.clone() {
                let wanted = Adapter::wanted(order, now);
                let part = self.insert(Adapter { leases: 1, forgotten: true, digest, ..wanted });
                self.all.entry(handle).and_modify(|merge| merge.parts.push(part));
            }
        }
    }

    fn release_parts(&mut self, handle: Handle) {
        let parts = self.all.get_mut(&handle).map(|merge| std::mem::take(&mut merge.parts));
        parts.into_iter().flatten().for_each(|part| _ = self.release(part));
    }

    pub fn release(&mut self, handle: Handle) -> usize {
        self.clock += 1;
        let Some(adapter) = self.all.get_mut(&handle) else { return 0 };
        (adapter.leases, adapter.last_used) = (adapter.leases - 1, self.clock);
        adapter.leases
    }

    pub fn knows(&self, order: &Order) -> bool {
        self.by_key.get(&order.key()).is_some_and(|handle| self.all[handle].info().is_some())
    }

    pub fn forget(&mut self, order: &Order) {
        let Some(handle) = self.by_key.remove(&order.key()) else { return };
        self.all.entry(handle).and_modify(|adapter| adapter.forgotten = true);
        self.unpin(handle);
    }

    /// Whether no order can lead to it any more. A merge's order names its members by handle.
    pub fn is_out_of_reach(&self, adapter: &Adapter) -> bool {
        let is_gone = |member| self.all.get(member).is_none_or(|member| member.forgotten);
        adapter.forgotten
            || matches!(&adapter.order.origin, Origin::Merge(merge) if merge.handles.iter().any(is_gone))
    }

    pub fn outcome(&self, handle: Handle) -> Option<Result<Arc<AdapterInfo>>> {
        match &self.all.get(&handle)?.state {
            State::Wanted { .. } | State::Downloading => None,
            State::Failed { error, .. } => Some(Err(error.clone())),
            State::Held(info, _) => Some(Ok(info.clone())),
        }
    }

    pub fn downloaded(
        &mut self,
        handle: Handle,
        outcome: Result<AdapterInfo>,
        now: Instant,
        outputs: &mut Vec<Output>,
    ) {
        self.release_parts(handle);
        let Some(adapter) = self.all.get_mut(&handle) else { return };
        let is_reload = adapter.digest.is_some();
        let lost = |reason| Kind::Unavailable.error(format!("the shards restarted, and {reason}"));
        let info = match outcome {
            Ok(info) => info,
            Err(error) if is_reload => {
                return self.fail(handle, lost(format!("reading it again failed: {error}")), now);
            }
            Err(error) => return self.fail(handle, error, now),
        };
        adapter.suspicion.adapter_read();
        let has_changed = *adapter.digest.get_or_insert_with(|| info.digest.clone()) != info.digest;
        adapter.state = State::Held(Arc::new(info), Place::Host);
        let pin = (adapter.order.pinned && !adapter.forgotten).then(|| adapter.order.id.clone());
        let changed = has_changed.then(|| lost("its files have changed since it was read".into()));
        if let Some(error) = changed.or_else(|| self.can_ever_fit(handle).err()) {
            self.fail(handle, error, now);
            let order = proto::Move { handle, to: Tier::Nowhere.into() };
            outputs.push(Output::Move { order, from: Tier::Nowhere });
        } else if let Some(id) = pin.filter(|id| !is_reload || !self.pins.contains_key(id)) {
            self.pins.insert(id, handle);
        }
    }

    /// The next plan refuses the requests in its queue.
    pub fn fail(&mut self, handle: Handle, error: Error, now: Instant) {
        let Some(adapter) = self.all.get_mut(&handle) else { return };
        let error = error.about_adapter(&adapter.order.id);
        adapter.state = State::Failed { error, until: now + FAILURE_MEMORY };
        self.unpin(handle);
        self.release_parts(handle);
    }

    /// If an update is given up, the pin goes back to the version that still has the name.
    fn unpin(&mut self, handle: Handle) {
        if !self.is_pinned(handle) {
            return;
        }
        let id = self.all[&handle].order.id.clone();
        self.pins.remove(&id);
        let is_heir = |adapter: &Adapter| {
            adapter.order.pinned && adapter.order.id == id && !adapter.forgotten
        };
        let heir =
            self.placed(|_| true).find(|(_, adapter)| is_heir(adapter)).map(|(heir, _)| heir);
        if let Some(heir) = heir.filter(|heir| self.can_ever_fit(*heir).is_ok()) {
            self.pins.insert(id, heir);
        }
    }

    pub fn loaded(&mut self, handle: Handle, queues: &Queues, now: Instant) {
        let first = queues.head(handle).map(|(id, _)| id);
        self.set_place(handle, Place::Resident(Turn { began: now, first }));
        self.all.entry(handle).and_modify(|adapter| adapter.suspicion = Suspicion::default());
    }

    /// Whether it fits beside the pinned adapters. A new version may take its predecessor's pin.
    pub fn can_ever_fit(&self, handle: Handle) -> Result<()> {
        let adapter = &self.all[&handle];
        let replaces =
            |id: &String| adapter.order.pinned && !adapter.forgotten && *id == adapter.order.id;
        let others = self.pins.iter().filter(|(id, _)| !replaces(id));
        let pinned = others.clone().map(|(_, handle)| self.all[handle].bytes()).sum();
        if adapter.bytes() + pinned > self.limits.pool_bytes {
            return Err(Error::too_large(adapter.bytes(), self.limits.pool_bytes, pinned));
        }
        if others.count() >= self.limits.max_active_adapters {
            return Err(Kind::AdapterUnusable.error("pinned adapters fill --max-active-adapters"));
        }
        Ok(())
    }

    pub fn is_pinned(&self, handle: Handle) -> bool {
        let order = &self.all[&handle].order;
        order.pinned && self.pins.get(&order.id) == Some(&handle)
    }

    /// The shard carries out moves in order, so the bytes that one frees count as free at once.
    pub fn start_move(&mut self, handle: Handle, to: Tier) -> Output {
        let from = match self.all[&handle].place() {
            None => Tier::Nowhere,
            Some(Place::Disk) => Tier::Disk,
            Some(Place::Host) => Tier::Host,
            Some(_) => Tier::Device,
        };
        match to {
            Tier::Device => self.set_place(handle, Place::Loading),
            Tier::Host => self.set_place(handle, Place::Host),
            Tier::Disk => self.set_place(handle, Place::Disk),
            Tier::Nowhere => self.remove(handle),
        }
        Output::Move { order: proto::Move { handle, to: to.into() }, from }
    }

    pub fn set_place(&mut self, handle: Handle, to: Place) {
        if let Some(State::Held(_, place)) =
            self.all.get_mut(&handle).map(|adapter| &mut adapter.state)
        {
            *place = to;
        }
    }

    pub fn remove(&mut self, handle: Handle) {
        self.release_parts(handle);
        if let Some(adapter) = self.all.remove(&handle).filter(|adapter| !adapter.forgotten) {
            self.by_key.remove(&adapter.order.key());
        }
    }

    pub fn placed(
        &self,
        filter: impl Fn(Place) -> bool,
    ) -> impl Iterator<Item = (Handle, &Adapter)> {
        let all = self.all.iter().map(|(handle, adapter)| (*handle, adapter));
        all.filter(move |(_, adapter)| adapter.place().is_some_and(&filter))
    }

    pub fn bytes_in(&self, filter: impl Fn(Place) -> bool) -> u64 {
        self.placed(filter).map(|(_, adapter)| adapter.bytes()).sum()
    }
}
