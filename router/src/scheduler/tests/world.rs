//! Plays the driver and the clients. A step takes one tick.

use super::shard::{Shard, expected, mask};
use crate::error::{Kind, Result};
use crate::proto::{AdapterSource, Move, Moved, Step, download_request::Origin, r#move::Tier};
use crate::scheduler::{
    AdapterInfo, AdapterState, Handle, Limits, Mask, Order, Output, Request, Scheduler,
};
use crate::text::Vocabulary;
use std::collections::VecDeque;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};
use tokenizers::{Tokenizer, models::bpe::BPE};

pub const TICK: Duration = Duration::from_millis(10);
pub const ROOMY: Limits = Limits {
    pool_bytes: 100,
    host_bytes: 1000,
    disk_bytes: 0,
    max_active_adapters: 100,
    cycle_time: Duration::from_millis(200),
    block_size: 4,
    block_count: 1000,
    step_tokens: 64,
};

#[derive(Clone, Copy, Debug, Default)]
pub struct Source {
    pub bytes: u64,
    pub download_ticks: usize,
    pub is_broken: bool,
    pub pinned: bool,
}

#[derive(Default)]
pub struct Client {
    pub adapter: Option<usize>,
    prompt: Vec<u32>,
    count: usize,
    /// For a request that follows a grammar, the ticks that each mask takes.
    mask_ticks: Option<usize>,
    lease: Option<Handle>,
    is_submitted: bool,
    pub output: Vec<u32>,
    pub first_token_at: Option<usize>,
    /// `Ok(false)` after a cancellation.
    pub end: Option<Result<bool>>,
}

pub struct World {
    pub scheduler: Scheduler,
    pub shard: Shard,
    pub clients: Vec<Client>,
    pub tick: usize,
    pub download_count: usize,
    /// Moves that are still to fail.
    pub failing_moves: usize,
    sources: Vec<Source>,
    start: Instant,
    /// With the tick at which each ends.
    downloads: Vec<(usize, Handle, usize)>,
    /// The tick at which each is ready, and its client.
    masks: Vec<(usize, usize)>,
    moves: VecDeque<Move>,
    step: Option<Step>,
}

impl World {
    pub fn new(limits: Limits, sources: Vec<Source>) -> Self {
        Self {
            scheduler: Scheduler::new(limits),
            shard: Shard::new(limits),
            clients: Vec::new(),
            tick: 0,
            download_count: 0,
            failing_moves: 0,
            sources,
            start: Instant::now(),
            downloads: Vec::new(),
            masks: Vec::new(),
            moves: VecDeque::new(),
            step: None,
        }
    }

    pub fn with_sizes(limits: Limits, sizes: &[u64]) -> Self {
        Self::new(
            limits,
            sizes.iter().map(|&bytes| Source { bytes, ..Source::default() }).collect(),
        )
    }

    pub fn order(&self, adapter: usize) -> Order {
        let origin =
            Origin::Adapter(AdapterSource { id: adapter.to_string(), ..AdapterSource::default() });
        Order { id: adapter.to_string(), origin, version: 0, pinned: self.sources[adapter].pinned }
    }

    pub fn send(&mut self, adapter: Option<usize>, prompt: &[u32], count: usize) -> usize {
        self.send_guided(adapter, prompt, count, None)
    }

    pub fn send_guided(
        &mut self,
        adapter: Option<usize>,
        prompt: &[u32],
        count: usize,
        mask_ticks: Option<usize>,
    ) -> usize {
        let lease = adapter.map(|adapter| self.scheduler.acquire(self.order(adapter), self.now()));
        self.clients.push(Client {
            adapter,
            prompt: prompt.to_vec(),
            count,
            mask_ticks,
            lease,
            ..Client::default()
        });
        self.settle();
        self.clients.len() - 1
    }

    pub fn cancel(&mut self, client: usize) {
        self.end(client, Ok(false));
        self.settle();
    }

    pub fn forget(&mut self, adapter: usize) {
        self.scheduler.forget(&self.order(adapter));
        self.settle();
    }

    pub fn state(&self, adapter: usize) -> Option<AdapterState> {
        let status = self.scheduler.status().adapters;
        status.iter().find(|status| status.id == adapter.to_string()).map(|status| status.state)
    }

    pub fn open(&self, adapter: Option<usize>) -> usize {
        self.clients
            .iter()
            .filter(|client| client.end.is_none() && client.adapter == adapter)
            .count()
    }

    /// Only an event leads to a plan, as in the driver.
    pub fn advance(&mut self) {
        self.tick += 1;
        let now = self.now();
        let finished: Vec<_> =
            self.downloads.extract_if(.., |(end, ..)| *end <= self.tick).collect();
        let masks: Vec<_> = self.masks.extract_if(.., |(end, _)| *end <= self.tick).collect();
        let has_event = !finished.is_empty()
            || !masks.is_empty()
            || !self.moves.is_empty()
            || self.step.is_some();
        for (_, handle, adapter) in finished {
            let outcome = self.download(handle, adapter);
            self.scheduler.downloaded(handle, outcome, now);
        }
        masks.into_iter().for_each(|(_, client)| self.allow(client));
        // Before the step, so that an eviction which is ordered too early is caught.
        if let Some(order) = self.moves.pop_front() {
            let fails = self.failing_moves > 0 && order.to() != Tier::Nowhere;
            self.failing_moves -= usize::from(fails);
            let error = (!self.shard.move_adapter(order, fails)).then(|| "lost".into());
            self.scheduler.moved(Moved { r#move: Some(order), error }, now);
        }
        if let Some(step) = self.step.take() {
            let outputs = self.scheduler.stepped(self.shard.step(step));
            self.carry_out(outputs);
        }
        if has_event {
            self.settle();
        }
    }

    pub fn run_until(&mut self, is_done: impl Fn(&Self) -> bool) {
        let deadline = self.tick + 100_000;
        while !is_done(self) {
            assert!(self.tick < deadline, "no progress");
            self.advance();
        }
    }

    pub fn finish(&mut self) {
        self.run_until(|world| {
            world.downloads.is_empty()
                && world.masks.is_empty()
                && world.moves.is_empty()
                && world.step.is_none()
        });
        assert!(
            self.clients.iter().all(|client| client.end.is_some()),
            "a request waits for nothing"
        );
    }

    fn now(&self) -> Instant {
        self.start + TICK * self.tick as u32
    }

    fn download(&mut self, handle: Handle, adapter: usize) -> Result<AdapterInfo> {
        static TOKENIZER: LazyLock<Arc<Tokenizer>> =
            LazyLock::new(|| Arc::new(Tokenizer::new(BPE::default())));
        let Source { bytes, is_broken, .. } = self.sources[adapter];
        if is_broken {
            return Err(Kind::AdapterNotFound.error("broken"));
        }
        self.shard.adapters.insert(handle, (Some((adapter, bytes)), Tier::Host));
        let vocabulary = Vocabulary {
            size: 4,
            tokenizer: TOKENIZER.clone(),
            eos_ids: Vec::new(),
            templates: Default::default(),
        };
        Ok(AdapterInfo {
            digest: adapter.to_string().into(),
            source: String::new(),
            bytes,
            memory_fraction: 0.0,
            rank: 1,
            vocabulary,
        })
    }

    fn settle(&mut self) {
        loop {
            (0..self.clients.len()).for_each(|client| self.submit(client));
            let outputs = self.scheduler.plan(self.now());
            let status = self.scheduler.status();
            assert!(
                status.used_bytes <= status.budget_bytes
                    && status.disk_used_bytes <= status.disk_budget_bytes
            );
            if !self.carry_out(outputs) {
                return;
            }
        }
    }

    fn allow(&mut self, id: usize) {
        let client = &self.clients[id];
        self.scheduler.allow(id as u64, mask(client.prompt.len() + client.output.len()));
    }

    /// Returns whether a request has ended.
    fn carry_out(&mut self, outputs: Vec<Output>) -> bool {
        let mut has_ended = false;
        for output in outputs {
            match output {
                Output::Download(request) => {
                    let Some(Origin::Adapter(source)) = request.origin else { unreachable!() };
                    let adapter: usize = source.id.parse().unwrap();
                    self.downloads.push((
                        self.tick + self.sources[adapter].download_ticks,
                        request.handle,
                        adapter,
                    ));
                    self.download_count += 1;
                }
                Output::Move { order, .. } => self.moves.push_back(order),
                Output::Step(step) => assert!(self.step.replace(step).is_none()),
                Output::Reply(id, reply) => {
                    has_ended |= self
                        .receive(id as usize, reply.map(|reply| (reply.token.id, reply.is_last)))
                }
            }
        }
        has_ended
    }

    fn submit(&mut self, id: usize) {
        let (now, client) = (self.now(), &mut self.clients[id]);
        if client.is_submitted || client.end.is_some() {
            return;
        }
        match client.lease.map(|handle| self.scheduler.outcome(handle)) {
            Some(None) => {}
            Some(Some(Err(error))) => self.end(id, Err(error)),
            None | Some(Some(Ok(_))) => {
                client.is_submitted = true;
                let request = Request {
                    adapter: client.lease,
                    tokens: client.prompt.clone(),
                    tokens_left: client.count,
                    eos_ids: Vec::new(),
                    sampling: Default::default(),
                    scoring: Default::default(),
                    mask: client
                        .mask_ticks
                        .map_or(Mask::Free, |_| Mask::Ready(mask(client.prompt.len()))),
                };
                self.scheduler.submit(id as u64, request, now);
            }
        }
    }

    /// Returns whether the request has ended.
    fn receive(&mut self, id: usize, reply: Result<(u32, bool)>) -> bool {
        let client = &mut self.clients[id];
        assert!(client.end.is_none(), "a reply after the end");
        if let Ok((token, is_last)) = reply {
            client.output.push(token);
            client.first_token_at.get_or_insert(self.tick);
            if !is_last {
                match client.mask_ticks {
                    Some(0) => self.allow(id),
                    Some(ticks) => self.masks.push((self.tick + ticks, id)),
                    None => {}
                }
                return false;
            }
            let weights = client.adapter.map(|adapter| (adapter, self.sources[adapter].bytes));
            assert_eq!(
                client.output,
                expected(weights, &client.prompt, client.count, client.mask_ticks.is_some())
            );
        }
        self.end(id, reply.map(|_| true));
        true
    }

    fn end(&mut self, id: usize, end: Result<bool>) {
        self.clients[id].end.get_or_insert(end);
        self.scheduler.cancel(id as u64);
        if let Some(handle) = self.clients[id].lease.take() {
            self.scheduler.release(handle);
        }
    }
}
