//! Checks what must hold at the end of every schedule.

use super::random::MAX_OUTPUT;
use super::schedule::Schedule;
use crate::TenantShare;
use crate::tests::client::{Client, End, Fault, RequestSpec};
use crate::tests::simulation::Source;
use lorabay_types::proto::move_request::Tier;
use lorabay_types::{Error, ErrorKind, TenantId};

/// Far more than a schedule's requests need, even one token at a time.
const STARVATION_TICKS: usize = 20_000;

impl Schedule {
    /// Keeps two queues busy, and checks that the requests which are open still end.
    pub fn check_no_starvation(&mut self, paused: Option<TenantId>) {
        let Self { rng, sim, shares, .. } = self;
        let is_harmless = |adapter: &usize| {
            let source = sim.sources[*adapter];
            source.members.is_none()
                && !source.crashes_shard
                && !source.is_broken
                && source.bytes <= 100
        };
        let mut flooded =
            [(); 2].map(|()| Some(rng.usize(..sim.sources.len())).filter(is_harmless));
        let num_earlier = sim.clients.len();
        let deadline = sim.tick + STARVATION_TICKS;
        let mut connections = [[None; 2]; 2];
        let share = if shares.is_empty() { TenantShare::default() } else { shares[rng.usize(..2)] };
        // The flood may starve its own tenant's background requests, but no other tenant's.
        let is_open = |client: &Client| {
            let tenant = client.spec.share.tenant;
            let yields = tenant == share.tenant && client.spec.priority.is_background();
            client.end.is_none() && paused != Some(tenant) && !yields
        };
        while sim.clients[..num_earlier].iter().any(is_open) {
            assert!(sim.tick < deadline, "a request starves");
            for (adapter, connections) in flooded.iter_mut().zip(&mut connections) {
                for connection in connections {
                    let end = connection
                        .map_or(Some(Ok(End::Finished)), |id: usize| sim.clients[id].end.clone());
                    if let Some(end) = end {
                        // An adapter that fails would compete for nothing.
                        *adapter = adapter.filter(|_| end.is_ok());
                        let spec = RequestSpec::new(*adapter, &[1], rng.usize(4..=MAX_OUTPUT));
                        *connection = Some(sim.submit(RequestSpec { share, ..spec }));
                    }
                }
            }
            sim.advance();
        }
    }

    /// Checks that an injected fault explains each failed request, and the number of crashes.
    pub fn check_failures(&self) {
        let sim = &self.sim;
        for client in &sim.clients {
            if let Some(Err(error)) = &client.end {
                assert!(self.has_cause(client, error), "{error}");
            }
        }
        let ways_to_crash = |client: &Client| {
            usize::from(matches!(client.spec.fault, Some(Fault::Crashes(_))))
                + self.sources_of(client).filter(|source| source.crashes_shard).count()
        };
        // A culprit causes three crashes, but each other cause may leave bystanders to be blamed
        // first.
        let culprits: usize = sim.clients.iter().map(ways_to_crash).sum();
        assert!(
            sim.crashes
                <= self.injected_crashes + 3 * culprits * (culprits + self.injected_crashes)
        );
    }

    fn has_cause(&self, client: &Client, error: &Error) -> bool {
        let sim = &self.sim;
        let num_generated = client.output().len();
        let mut sources = self.sources_of(client);
        match error.kind {
            ErrorKind::AdapterNotFound => {
                self.has_changed_files || sources.any(|source| source.is_broken)
            }
            ErrorKind::AdapterUnusable => {
                client.spec.fault == Some(Fault::Fails(num_generated))
                    || sources.any(|source| source.bytes > sim.config.pool_bytes)
                    || (client.spec.adapter.is_some()
                        && sim.sources.iter().any(|source| source.pinned))
            }
            ErrorKind::Unavailable => {
                let is_lost = sim.crashes > 0 || sim.disk_size < u64::MAX;
                // What was lost must be read again, which a full disk prevents.
                let lacks_room = sim.disk_size < u64::MAX
                    && error.to_string().ends_with("reading it again failed: full");
                client.spec.adapter.is_some()
                    && (self.has_failed_moves
                        || lacks_room
                        || sim.crashes >= 3
                        || (self.has_changed_files && is_lost))
            }
            // What is in use stays in the disk cache.
            ErrorKind::DiskFull => sim.disk_size < u64::MAX,
            // If only requests cause crashes, no other request is ever blamed.
            ErrorKind::Internal => {
                let has_others = self.injected_crashes > 0
                    || sim.sources.iter().any(|source| source.crashes_shard);
                sim.crashes >= 3
                    && (has_others || matches!(client.spec.fault, Some(Fault::Crashes(_))))
            }
            ErrorKind::Overloaded => {
                (self.has_tight_queues || error.message.contains("paused")) && num_generated == 0
            }
            _ => false,
        }
    }

    fn sources_of(&self, client: &Client) -> impl Iterator<Item = Source> {
        let sources = &self.sim.sources;
        let source = client.spec.adapter.map(|adapter| sources[adapter]);
        let members = source.and_then(|source| source.members).into_iter().flatten();
        source.into_iter().chain(members.map(|member| sources[member]))
    }

    /// Checks that no block, adapter or pin is left once everything has ended.
    pub fn check_no_leaks(&mut self) {
        let sim = &mut self.sim;
        sim.expire();
        sim.finish();
        let status = sim.status();
        let config = &sim.scheduler.config;
        assert!(sim.shard.is_empty() && status.host_used_bytes <= config.host_bytes);
        sim.scheduler.batch.kv_cache.assert_unused();
        assert_eq!(
            [status.used_bytes, status.host_used_bytes, status.disk_used_bytes],
            [Tier::Device, Tier::Host, Tier::Disk].map(|tier| sim.shard.bytes_in(tier))
        );
        for adapter in 0..sim.sources.len() {
            sim.invalidate(adapter);
        }
        sim.finish();
        assert!(sim.shard.adapters.is_empty() && sim.status().adapters.is_empty());
        assert!(sim.scheduler.adapters.pins.is_empty());
    }
}
