//! A shard that checks every order against its own books.

use super::cache::Cache;
use super::client::{Client, Trap};
use super::model;
use crate::{AdapterHandle, SchedulerConfig};
use lorabay_types::proto::move_request::Tier;
use lorabay_types::proto::{
    BlockCopy, Image, MoveRequest, RequestOutput, ScheduledRequest, Step, StepResult, Token,
};
use std::collections::BTreeMap;
use std::sync::Arc;

struct RequestState {
    adapter: Option<AdapterHandle>,
    adapter_start: usize,
    images: Vec<Image>,
    pools: bool,
    tokens: Vec<u32>,
    computed: usize,
    /// For each group.
    tables: Vec<Vec<u32>>,
    is_long: bool,
    /// The length of the prompt, where that is to be scored.
    scored: usize,
    has_failed: bool,
}

pub struct Held {
    pub digest: Arc<str>,
    pub bytes: u64,
    pub tier: Tier,
}

pub struct Shard {
    limits: SchedulerConfig,
    pub adapters: BTreeMap<AdapterHandle, Held>,
    rows: BTreeMap<u64, RequestState>,
    caches: Vec<Cache>,
    pub computed_tokens: usize,
    pub rows_started: usize,
    pub snapshots: usize,
    pub restores: usize,
}

impl Shard {
    pub fn new(limits: &SchedulerConfig) -> Self {
        let cache = |group| Cache::new(group, limits.kv_cache.block_size);
        Self {
            limits: limits.clone(),
            adapters: BTreeMap::new(),
            rows: BTreeMap::new(),
            caches: limits.kv_cache.groups.iter().map(cache).collect(),
            computed_tokens: 0,
            rows_started: 0,
            snapshots: 0,
            restores: 0,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    pub fn bytes_in(&self, tier: Tier) -> u64 {
        self.adapters.values().filter(|held| held.tier == tier).map(|held| held.bytes).sum()
    }

    /// Returns false if the adapter is lost, now or earlier.
    pub fn move_adapter(&mut self, order: MoveRequest, fails: bool) -> bool {
        let Some(held) = self.adapters.remove(&order.handle) else { return false };
        assert_ne!(held.tier, order.to());
        if order.to() != Tier::Nowhere && !fails {
            self.adapters.insert(order.handle, Held { tier: order.to(), ..held });
        }
        let active = self.adapters.values().filter(|held| held.tier == Tier::Device).count();
        assert!(active <= self.limits.max_active_adapters);
        assert!(self.bytes_in(Tier::Device) <= self.limits.pool_bytes, "the fractions sum past 1");
        assert!(self.bytes_in(Tier::Disk) <= self.limits.disk_bytes);
        !fails
    }

    /// `None` if the step kills it.
    pub fn step(&mut self, step: Step, clients: &[Client]) -> Option<StepResult> {
        for id in step.finished_request_ids {
            self.rows.remove(&id).expect("a released row exists");
        }
        for new in step.new_requests {
            assert!(
                new.pooling_params.is_none_or(|pooling| new.num_cached_tokens <= pooling.start)
            );
            let row = RequestState {
                adapter: new.adapter,
                adapter_start: new.adapter_start as usize,
                images: new.images,
                pools: new.pooling_params.is_some(),
                scored: if new.logprobs_params.unwrap().prompt_logprobs {
                    new.token_ids.len()
                } else {
                    0
                },
                is_long: self.limits.kv_cache.is_long(new.token_ids.len()),
                tokens: new.token_ids,
                computed: new.num_cached_tokens as usize,
                tables: vec![Vec::new(); self.caches.len()],
                has_failed: false,
            };
            assert!(self.rows.insert(new.id, row).is_none());
            self.rows_started += 1;
        }
        let tokens: usize = step
            .scheduled_requests
            .iter()
            .map(|work| work.num_tokens as usize + work.draft_token_ids.len())
            .sum();
        assert!(self.rows.len() <= self.limits.max_num_batched_tokens);
        assert!(tokens <= self.limits.max_num_batched_tokens + self.limits.max_bidirectional_span);
        self.copy(&step.state_restores);
        let rows =
            step.scheduled_requests.iter().map(|work| self.work(work, &clients[work.id as usize]));
        let rows = rows.collect::<Option<_>>()?;
        self.copy(&step.state_snapshots);
        self.restores += step.state_restores.len();
        self.snapshots += step.state_snapshots.len();
        Some(StepResult { outputs: rows })
    }

    fn copy(&mut self, copies: &[BlockCopy]) {
        self.caches.iter_mut().for_each(Cache::begin_phase);
        copies.iter().for_each(|copy| self.caches[copy.group as usize].copy(copy));
        self.caches.iter_mut().for_each(Cache::begin_phase);
    }

    fn work(
        &mut self,
        work: &ScheduledRequest,
        Client { ask, .. }: &Client,
    ) -> Option<RequestOutput> {
        let mut result = RequestOutput::default();
        let row = self.rows.get_mut(&work.id).expect("a working row exists");
        let held = row.adapter.map(|handle| &self.adapters[&handle]);
        assert!(work.num_tokens > 0 && held.is_none_or(|held| held.tier == Tier::Device));
        if row.has_failed {
            return Some(result);
        }
        row.tables
            .iter_mut()
            .zip(&work.new_block_ids)
            .for_each(|(table, new)| table.extend(&new.ids));
        let (start, end) = (row.computed, row.computed + work.num_tokens as usize);
        let weights = model::weights(held.map(|held| &*held.digest));
        assert!(!(start + 1..end).contains(&row.adapter_start), "a chunk has two sets of weights");
        assert!(ask.units.iter().all(|unit| !(unit.start + 1..unit.end).contains(&end)));
        let inputs =
            model::Inputs { weights, adapter_start: row.adapter_start, images: &row.images };
        assert!(work.draft_token_ids.is_empty() || end == row.tokens.len());
        assert!(row.is_long || !self.limits.kv_cache.is_long(end + work.draft_token_ids.len()));
        let entries = model::entries(
            inputs,
            row.is_long,
            &[&row.tokens[..end], &work.draft_token_ids].concat(),
        );
        let groups = self.caches.iter_mut().zip(&row.tables);
        let seen: Vec<_> =
            groups.map(|(cache, table)| cache.compute(table, &entries, start)).collect();
        (row.computed, self.computed_tokens) = (end, self.computed_tokens + end - start);
        let token = |id| Token { id, ..Token::default() };
        result.prompt_logprobs =
            (start + 1..row.scored.min(end + 1)).map(|at| token(row.tokens[at])).collect();
        if end < row.tokens.len() {
            return Some(result);
        }
        let made = end - ask.prompt.len();
        assert!(made + work.draft_token_ids.len() < ask.count, "a step goes beyond the last token");
        // A guess that is not finite spoils all of its row's work.
        let reach = made..=made + work.draft_token_ids.len();
        match ask.trap {
            Some(Trap::Kills(at)) if reach.contains(&at) => return None,
            Some(Trap::Fails(at)) if reach.contains(&at) => {
                (row.has_failed, result.error) = (true, Some("not finite".into()));
                return Some(result);
            }
            _ => {}
        }
        for (index, mask) in
            [&work.grammar_bitmask].into_iter().chain(&work.draft_grammar_bitmasks).enumerate()
        {
            let own = seen
                .iter()
                .map(|group| group[group.len() - 1 - work.draft_token_ids.len() + index]);
            let id = model::sample(own, mask);
            row.tokens.push(id);
            if work.draft_token_ids.get(index) == Some(&id) {
                result.accepted.push(token(id));
                row.computed += 1;
            } else if row.pools {
                result.pooler_output.push(id as u8);
            } else {
                result.sampled = Some(token(id));
                break;
            }
        }
        Some(result)
    }
}
