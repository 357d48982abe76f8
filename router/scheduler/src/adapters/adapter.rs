//! All that the scheduler knows of one adapter.

use super::{AdapterInfo, AdapterSpec};
use crate::quarantine::CrashCount;
use crate::{AdapterHandle, RequestId};
use lorabay_types::Error;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

pub enum State {
    Wanted { since: Instant },
    Downloading,
    Failed { error: Error, until: Instant },
    Held(Arc<AdapterInfo>, Residency),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Residency {
    Disk,
    Host,
    Loading,
    Resident(Turn),
    /// Finishes what runs, and takes nothing new.
    Draining(Turn),
}

/// When an adapter reached the device, and the request that was then first in its queue.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Turn {
    pub began: Instant,
    pub first: Option<RequestId>,
}

impl Residency {
    pub fn takes_pool(self) -> bool {
        !matches!(self, Residency::Disk | Residency::Host)
    }
}

pub struct Adapter {
    pub spec: AdapterSpec,
    pub state: State,
    pub leases: usize,
    pub last_used: u64,
    pub is_pinned: bool,
    /// It was unloaded, or replaced by a later version.
    pub forgotten: bool,
    /// A caller with a Hub token tries whether it can be read without one.
    pub is_probe: bool,
    /// For a merge: a member is gone. Its spec names them by handle, so none will come again.
    pub is_orphan: bool,
    /// Of its first download. A later one must match it.
    pub digest: Option<Arc<str>>,
    /// It had a name and was in memory when the shards were lost, so it is read again unasked.
    pub is_restored: bool,
    /// The shards have yet to answer these. Until then they might drop a new download of it.
    pub moves: usize,
    /// Since it was last resident.
    pub failed_moves: usize,
    /// The merges that it is a member of.
    pub merges: BTreeSet<AdapterHandle>,
    /// For a merge: how to get its members again, and their digests.
    pub members: Vec<(AdapterSpec, Option<Arc<str>>)>,
    /// For a merge: its members, on which it holds leases until it is made.
    pub parts: Vec<AdapterHandle>,
    pub suspicion: CrashCount,
}

impl Adapter {
    pub fn wanted(spec: AdapterSpec, now: Instant) -> Self {
        Self {
            spec,
            state: State::Wanted { since: now },
            leases: 0,
            last_used: 0,
            is_pinned: false,
            forgotten: false,
            is_probe: false,
            is_orphan: false,
            digest: None,
            is_restored: false,
            moves: 0,
            failed_moves: 0,
            merges: BTreeSet::new(),
            members: Vec::new(),
            parts: Vec::new(),
            suspicion: CrashCount::default(),
        }
    }

    pub fn is_awaited(&self) -> bool {
        matches!(self.state, State::Wanted { .. } | State::Downloading)
    }

    pub fn is_expired(&self, now: Instant) -> bool {
        matches!(self.state, State::Failed { until, .. } if until <= now)
    }

    /// Whether its id may be that of a Hub repository which only some callers can read.
    pub fn may_be_private(&self) -> bool {
        let members = self.members.iter().map(|(member, _)| member);
        (self.is_probe && self.digest.is_none())
            || members.chain([&self.spec]).any(AdapterSpec::has_callers_token)
    }

    /// Whether it takes its name's pin when it has been read.
    pub fn claims_pin(&self) -> bool {
        self.spec.pinned && !self.forgotten
    }

    pub fn resident_since(&self) -> Option<Instant> {
        if let Some(Residency::Resident(turn)) = self.place() { Some(turn.began) } else { None }
    }

    pub fn place(&self) -> Option<Residency> {
        if let State::Held(_, place) = self.state { Some(place) } else { None }
    }

    pub fn info(&self) -> Option<&AdapterInfo> {
        if let State::Held(info, _) = &self.state { Some(info) } else { None }
    }

    pub fn bytes(&self) -> u64 {
        self.info().map_or(0, |info| info.bytes)
    }
}
