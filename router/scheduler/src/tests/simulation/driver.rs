//! Simulates the driver: it leases adapters, queues requests and executes the scheduler's actions.

use super::{AcquiringClient, Download, PendingBitmask, Simulation};
use crate::tests::client::{End, RequestSpec};
use crate::tests::model;
use crate::{Action, AdapterSpec, TokenOutput};
use lorabay_types::proto::download_request::Origin;
use lorabay_types::proto::{Merge, Step};
use lorabay_types::{Draft, Requester, Result, TenantId};
use std::mem::take;

impl Simulation {
    pub(super) fn acquire(&mut self, id: usize, spec: AdapterSpec) {
        if self.clients[id].end.is_none() {
            let RequestSpec { share, priority, .. } = self.clients[id].spec;
            match self.scheduler.acquire_adapter(spec, Requester { share, priority }, self.now()) {
                Ok(handle) => self.clients[id].leases.push(handle),
                Err(error) => self.end(id, Err(error)),
            }
        }
    }

    /// Runs the scheduler until its actions cause no further event.
    pub(super) fn schedule(&mut self) {
        loop {
            self.submit_ready();
            self.has_events = false;
            let actions = self.scheduler.schedule(self.now());
            self.execute(actions);
            self.submit_ready();
            if !self.has_events {
                self.paused.extend(self.pausing.extract_if(|by| !self.scheduler.is_pausing(*by)));
                return;
            }
        }
    }

    /// Queues the requests whose adapters have been downloaded.
    fn submit_ready(&mut self) {
        for AcquiringClient { id, needs_merge } in take(&mut self.acquiring) {
            let leases = self.clients[id].leases.iter();
            let outcomes: Option<Result<Vec<_>>> =
                leases.map(|handle| self.scheduler.download_result(*handle)).collect();
            self.has_events |= outcomes.is_some();
            match outcomes {
                _ if self.clients[id].end.is_some() => {}
                None => self.acquiring.push(AcquiringClient { id, needs_merge }),
                Some(Err(error)) => self.end(id, Err(error)),
                Some(Ok(_)) if needs_merge => self.merge(id),
                Some(Ok(infos)) => {
                    let now = self.now();
                    let client = &mut self.clients[id];
                    client.weights = model::weights(infos.first().map(|info| &*info.digest));
                    let version = infos.first().and_then(|info| info.digest.split('@').nth(1));
                    if let Some(Ok(version)) = version.map(str::parse::<u64>) {
                        assert_eq!(version, client.upload);
                    }
                    let request = client.request(&self.config.kv_cache);
                    match self.scheduler.check_queue_capacity(request.queue_key()) {
                        Ok(()) => self.scheduler.add_request(id as u64, request, now),
                        Err(error) => self.end(id, Err(error)),
                    }
                }
            }
        }
    }

    /// Exchanges a client's leases on a merge's members for one on the merge.
    fn merge(&mut self, id: usize) {
        let client = &mut self.clients[id];
        let name = client.spec.adapter.unwrap().to_string();
        let handles = take(&mut client.leases);
        let merge = Merge { handles: handles.clone(), strategy: name.clone(), ..Merge::default() };
        let spec = AdapterSpec::for_merge(client.spec.share.tenant, name, merge);
        self.acquire(id, spec);
        for member in handles {
            self.scheduler.release_adapter(member);
        }
        self.acquiring.push(AcquiringClient { id, needs_merge: false });
    }

    fn advance_grammar(&mut self, id: usize, tokens: &[u32], draft: Draft) {
        let client = &mut self.clients[id];
        client.grammar_tokens.extend(tokens);
        assert_eq!(client.grammar_tokens, client.output());
        match client.spec.bitmask_ticks.expect("only a grammar follows") {
            0 => self.send_bitmask(id, draft),
            ticks => self.pending_bitmasks.push(PendingBitmask {
                ready_at: self.tick + ticks,
                client: id,
                draft,
            }),
        }
    }

    pub(super) fn send_bitmask(&mut self, id: usize, mut draft: Draft) {
        let client = &self.clients[id];
        for (position, draft_token) in (client.tokens.len() + 1..).zip(&mut draft.tokens) {
            draft_token.grammar_bitmask = model::bitmask(position);
        }
        self.scheduler.set_grammar_bitmask(id as u64, client.bitmask().unwrap(), draft);
        self.has_events = true;
    }

    pub(super) fn execute(&mut self, actions: Vec<Action>) {
        for action in actions {
            assert!(self.restart.is_none() || matches!(action, Action::Output(..)));
            match action {
                Action::Download(request) => {
                    let (name, upload, members) = match request.origin.unwrap() {
                        Origin::Adapter(source) => (source.id, source.source.unwrap(), Vec::new()),
                        Origin::Merge(merge) => (merge.strategy, "merge".into(), merge.handles),
                    };
                    let adapter: usize = name.parse().unwrap();
                    let ends_at = self.tick + self.sources[adapter].download_ticks;
                    self.downloads.push(Download {
                        ends_at,
                        handle: request.handle,
                        adapter,
                        upload,
                        members,
                    });
                    self.download_count += 1;
                }
                Action::Move { request, .. } => self.moves.push_back(request),
                Action::Step(step) => self.send_step(step),
                Action::GrammarBitmasks(bitmasks) => {
                    assert!(self.steps.len() == 1 && self.shard_awaits_bitmasks());
                    self.shard.bitmasks = Some(bitmasks);
                }
                Action::Output(id, result) => self.receive(id as usize, result),
                Action::AdvanceGrammar { id, token_ids, draft } => {
                    self.advance_grammar(id as usize, &token_ids, draft)
                }
            }
        }
    }

    fn send_step(&mut self, step: Step) {
        assert!(self.steps.len() < self.config.steps_in_flight);
        for new in &step.new_requests {
            let client = &mut self.clients[new.id as usize];
            assert_eq!(new.token_ids, client.tokens);
            client.started_at.get_or_insert(self.tick);
        }
        let mut in_flight = self.steps.iter().flat_map(|earlier| &earlier.scheduled_requests);
        assert!(in_flight.all(|chunk| chunk.draft_token_ids.is_empty()));
        assert!(!self.shard_awaits_bitmasks(), "a step overtakes the bitmasks of the last");
        self.steps.push_back(step);
    }

    fn shard_awaits_bitmasks(&self) -> bool {
        let mut in_flight = self.steps.iter().flat_map(|step| &step.scheduled_requests);
        self.shard.bitmasks.is_none() && in_flight.any(|chunk| chunk.awaits_bitmask)
    }

    fn receive(&mut self, id: usize, result: Result<TokenOutput>) {
        let client = &mut self.clients[id];
        assert!(client.end.is_none(), "an output after the end");
        let token_output = match result {
            Ok(token_output) => token_output,
            Err(error) => return self.end(id, Err(error)),
        };
        let pausers = [TenantId::OPERATOR, client.spec.share.tenant];
        assert!(!pausers.iter().any(|by| self.paused.contains(by)), "a token during a pause");
        client.receive(&token_output, &self.config.kv_cache);
        client.first_token_at.get_or_insert(self.tick);
        if token_output.is_last {
            self.end(id, Ok(End::Finished));
        }
    }

    pub(super) fn end(&mut self, id: usize, end: Result<End>) {
        self.clients[id].end.get_or_insert(end);
        self.scheduler.abort_request(id as u64);
        for handle in take(&mut self.clients[id].leases) {
            self.scheduler.release_adapter(handle);
        }
        self.has_events = true;
    }
}
