//! The scheduler's state of one adapter.

use super::{AdapterInfo, AdapterSpec};
use crate::quarantine::CrashCount;
use crate::{AdapterHandle, RequestId};
use lorabay_types::{Error, Requester, TenantShare};
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

pub enum State {
    /// It waits for its download to start.
    Wanted {
        since: Instant,
    },
    Downloading,
    /// Requests get the error until the given time, and then try again.
    Failed {
        error: Error,
        until: Instant,
    },
    /// The shards have it, in some tier.
    Held(Arc<AdapterInfo>, Residency),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Residency {
    Disk,
    Host,
    /// It is being copied into the pool.
    Loading,
    Resident(Turn),
    /// It admits no new requests, and its running ones are about to be preempted.
    Draining(Turn),
}

/// When an adapter reached the device, and the request that is sure to run in this turn.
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

/// What a merge remembers of a member, so that it can read the member again.
#[derive(Clone)]
pub struct MergeMember {
    pub spec: AdapterSpec,
    pub digest: Option<Arc<str>>,
}

pub struct Adapter {
    pub spec: AdapterSpec,
    pub state: State,
    pub leases: usize,
    /// The tenants that have waited for its download, each with its most urgent priority. The
    /// download counts against the share of the first.
    pub requesters: Vec<Requester>,
    pub last_used: u64,
    /// The request for which it last entered the pool.
    pub loaded_for: Option<RequestId>,
    pub is_pinned: bool,
    /// It was unloaded, or replaced by a later version.
    pub is_invalidated: bool,
    /// A caller with a Hub token tries whether it can be read without one.
    pub is_probe: bool,
    /// Whether it is a merge of which a member is gone. Its spec names the members by handle, so no
    /// request can match it again.
    pub is_orphan: bool,
    /// The digest of its first download. A later download must match it.
    pub digest: Option<Arc<str>>,
    /// It had a name and was in memory when the shards crashed, so it is read again without a
    /// request.
    pub is_restored: bool,
    /// The number of its moves that the shards have yet to answer. Until they have, they might drop
    /// a new download of it.
    pub pending_moves: usize,
    /// The number of failed moves since it was last resident.
    pub failed_moves: usize,
    /// The merges that it is a member of.
    pub merges: BTreeSet<AdapterHandle>,
    /// The members, if it is a merge.
    pub members: Vec<MergeMember>,
    /// The members on which a merge holds leases until it has been computed.
    pub leased_members: Vec<AdapterHandle>,
    pub crash_count: CrashCount,
}

impl Adapter {
    pub fn wanted(spec: AdapterSpec, requester: Requester, now: Instant) -> Self {
        Self {
            spec,
            state: State::Wanted { since: now },
            leases: 0,
            requesters: vec![requester],
            last_used: 0,
            loaded_for: None,
            is_pinned: false,
            is_invalidated: false,
            is_probe: false,
            is_orphan: false,
            digest: None,
            is_restored: false,
            pending_moves: 0,
            failed_moves: 0,
            merges: BTreeSet::new(),
            members: Vec::new(),
            leased_members: Vec::new(),
            crash_count: CrashCount::default(),
        }
    }

    /// Returns the tenant against whose share its download and its tokenizer count.
    pub fn payer(&self) -> TenantShare {
        self.requesters[0].share
    }

    pub fn add_requester(&mut self, new: Requester) {
        match self.requesters.iter_mut().find(|known| known.share.tenant == new.share.tenant) {
            Some(known) => known.priority = known.priority.min(new.priority),
            None => self.requesters.push(new),
        }
    }

    pub fn is_awaited(&self) -> bool {
        matches!(self.state, State::Wanted { .. } | State::Downloading)
    }

    pub fn is_expired(&self, now: Instant) -> bool {
        matches!(self.state, State::Failed { until, .. } if until <= now)
    }

    /// Returns whether its id may be that of a Hub repository which only some callers can read.
    pub fn may_be_private(&self) -> bool {
        let members = self.members.iter().map(|member| &member.spec);
        (self.is_probe && self.digest.is_none())
            || members.chain([&self.spec]).any(AdapterSpec::has_callers_token)
    }

    /// Returns whether it takes its name's pin once it has been read.
    pub fn claims_pin(&self) -> bool {
        self.spec.pinned && !self.is_invalidated
    }

    pub fn resident_since(&self) -> Option<Instant> {
        if let Some(Residency::Resident(turn)) = self.residency() { Some(turn.began) } else { None }
    }

    pub fn residency(&self) -> Option<Residency> {
        if let State::Held(_, residency) = self.state { Some(residency) } else { None }
    }

    pub fn info(&self) -> Option<&Arc<AdapterInfo>> {
        if let State::Held(info, _) = &self.state { Some(info) } else { None }
    }

    pub fn bytes(&self) -> u64 {
        self.info().map_or(0, |info| info.bytes)
    }
}
