//! A simulated shard, which checks every move and step against its own records and budgets.

use super::cache::Cache;
use super::client::{Client, Fault};
use super::model;
use crate::{AdapterHandle, SchedulerConfig};
use lorabay_types::proto::move_request::Tier;
use lorabay_types::proto::{
    BlockCopy, GrammarBitmasks, Image, MoveRequest, RequestOutput, ScheduledRequest, Step,
    StepResult, Token,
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
    /// A block table for each cache group.
    tables: Vec<Vec<u32>>,
    is_long: bool,
    /// The length of the prompt if its logprobs are wanted, and otherwise 0.
    num_prompt_logprobs: usize,
    num_top_logprobs: u32,
    has_failed: bool,
}

pub struct Held {
    pub digest: Arc<str>,
    pub bytes: u64,
    pub tier: Tier,
}

pub struct Shard {
    config: SchedulerConfig,
    pub adapters: BTreeMap<AdapterHandle, Held>,
    requests: BTreeMap<u64, RequestState>,
    caches: Vec<Cache>,
    pub computed_tokens: usize,
    /// The sum of the computed tokens' context lengths.
    pub attended_tokens: usize,
    pub requests_started: usize,
    pub snapshots: usize,
    pub restores: usize,
    /// The bitmasks that have followed their steps, and the samples that got none.
    pub followed_bitmasks: usize,
    pub discarded_samples: usize,
    /// The bitmasks that have arrived for the next step.
    pub bitmasks: Option<GrammarBitmasks>,
}

impl Shard {
    pub fn new(config: &SchedulerConfig) -> Self {
        let cache = |group| Cache::new(group, config.kv_cache.block_size);
        Self {
            config: config.clone(),
            adapters: BTreeMap::new(),
            requests: BTreeMap::new(),
            caches: config.kv_cache.groups.iter().map(cache).collect(),
            computed_tokens: 0,
            attended_tokens: 0,
            requests_started: 0,
            snapshots: 0,
            restores: 0,
            followed_bitmasks: 0,
            discarded_samples: 0,
            bitmasks: None,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    pub fn bytes_in(&self, tier: Tier) -> u64 {
        self.adapters
            .values()
            .filter(|adapter| adapter.tier == tier)
            .map(|adapter| adapter.bytes)
            .sum()
    }

    /// Returns false if the adapter is lost, now or earlier.
    pub fn move_adapter(&mut self, request: MoveRequest, fails: bool) -> bool {
        let Some(adapter) = self.adapters.remove(&request.handle) else { return false };
        assert_ne!(adapter.tier, request.to());
        if request.to() != Tier::Nowhere && !fails {
            self.adapters.insert(request.handle, Held { tier: request.to(), ..adapter });
        }
        let active = self.adapters.values().filter(|adapter| adapter.tier == Tier::Device).count();
        assert!(active <= self.config.max_active_adapters);
        assert!(self.bytes_in(Tier::Device) <= self.config.pool_bytes, "the pool is overfull");
        assert!(self.bytes_in(Tier::Disk) <= self.config.disk_bytes);
        !fails
    }

    /// Executes a step. Returns `None` if the step crashes the shard.
    pub fn step(&mut self, step: Step, clients: &[Client]) -> Option<StepResult> {
        for id in step.finished_request_ids {
            self.requests.remove(&id).expect("a finished request exists");
        }
        for new in step.new_requests {
            assert!(
                new.pooling_params.is_none_or(|pooling| new.num_cached_tokens <= pooling.start)
            );
            let request = RequestState {
                adapter: new.adapter,
                adapter_start: new.adapter_start as usize,
                images: new.images,
                pools: new.pooling_params.is_some(),
                num_prompt_logprobs: if new.logprobs_params.unwrap().prompt_logprobs {
                    new.token_ids.len()
                } else {
                    0
                },
                num_top_logprobs: new.logprobs_params.unwrap().num_top_logprobs,
                is_long: self.config.kv_cache.is_long(new.token_ids.len()),
                tokens: new.token_ids,
                computed: new.num_cached_tokens as usize,
                tables: vec![Vec::new(); self.caches.len()],
                has_failed: false,
            };
            assert!(self.requests.insert(new.id, request).is_none());
            self.requests_started += 1;
        }
        let tokens: usize = step
            .scheduled_requests
            .iter()
            .map(|chunk| chunk.num_tokens as usize + chunk.draft_token_ids.len())
            .sum();
        assert!(self.requests.len() <= self.config.max_num_batched_tokens);
        assert!(tokens <= self.config.max_num_batched_tokens + self.config.max_bidirectional_span);
        self.copy(&step.state_restores);
        let results = step
            .scheduled_requests
            .iter()
            .map(|chunk| self.execute_chunk(chunk, &clients[chunk.id as usize]));
        let results = results.collect::<Option<_>>()?;
        let unused = self.bitmasks.take().unwrap_or_default().by_request_id;
        assert!(unused.is_empty(), "a bitmask that no request awaits");
        self.copy(&step.state_snapshots);
        self.restores += step.state_restores.len();
        self.snapshots += step.state_snapshots.len();
        Some(StepResult { outputs: results })
    }

    fn copy(&mut self, copies: &[BlockCopy]) {
        self.caches.iter_mut().for_each(Cache::begin_phase);
        copies.iter().for_each(|copy| self.caches[copy.group as usize].copy(copy));
        self.caches.iter_mut().for_each(Cache::begin_phase);
    }

    fn execute_chunk(
        &mut self,
        chunk: &ScheduledRequest,
        Client { spec, .. }: &Client,
    ) -> Option<RequestOutput> {
        let mut result = RequestOutput::default();
        let request = self.requests.get_mut(&chunk.id).expect("a scheduled request exists");
        let adapter = request.adapter.map(|handle| &self.adapters[&handle]);
        assert!(chunk.num_tokens > 0 && adapter.is_none_or(|adapter| adapter.tier == Tier::Device));
        let bitmask = if chunk.awaits_bitmask {
            assert!(chunk.num_tokens == 1 && chunk.draft_token_ids.is_empty());
            let bitmasks = self.bitmasks.as_mut().expect("the shard waits for ever");
            self.followed_bitmasks += usize::from(bitmasks.by_request_id.contains_key(&chunk.id));
            bitmasks.by_request_id.remove(&chunk.id)
        } else {
            Some(chunk.grammar_bitmask.clone())
        };
        if request.has_failed {
            return Some(result);
        }
        request
            .tables
            .iter_mut()
            .zip(&chunk.new_block_ids)
            .for_each(|(table, new)| table.extend(&new.ids));
        let start = request.computed;
        let end = request.computed + chunk.num_tokens as usize;
        let weights = model::weights(adapter.map(|adapter| &*adapter.digest));
        assert!(
            !(start + 1..end).contains(&request.adapter_start),
            "a chunk has two sets of weights"
        );
        assert!(spec.spans.iter().all(|span| !(span.start + 1..span.end).contains(&end)));
        let inputs = model::Inputs {
            weights,
            adapter_start: request.adapter_start,
            images: &request.images,
        };
        assert!(chunk.draft_token_ids.is_empty() || end == request.tokens.len());
        assert!(
            request.is_long || !self.config.kv_cache.is_long(end + chunk.draft_token_ids.len())
        );
        let entries = model::entries(
            inputs,
            request.is_long,
            &[&request.tokens[..end], &chunk.draft_token_ids].concat(),
        );
        let groups = self.caches.iter_mut().zip(&request.tables);
        let seen: Vec<_> =
            groups.map(|(cache, table)| cache.compute(table, &entries, start)).collect();
        request.computed = end;
        self.computed_tokens += end - start;
        self.attended_tokens += (start..end).sum::<usize>();
        let token = |id| Token { id, ..Token::default() };
        result.prompt_logprobs = (start + 1..request.num_prompt_logprobs.min(end + 1))
            .map(|at| {
                let id = request.tokens[at];
                model::prompt_logprob(inputs, entries[at - 1], id, request.num_top_logprobs)
            })
            .collect();
        if end < request.tokens.len() {
            return Some(result);
        }
        let num_generated = end - spec.prompt.len();
        assert!(
            num_generated + chunk.draft_token_ids.len() < spec.max_tokens,
            "a step goes beyond the last token"
        );
        let Some(bitmask) = bitmask else {
            request.computed = start;
            self.discarded_samples += 1;
            return Some(result);
        };
        // A draft token whose logits are not finite fails its request's whole chunk.
        let positions = num_generated..=num_generated + chunk.draft_token_ids.len();
        match spec.fault {
            Some(Fault::Crashes(at)) if positions.contains(&at) => return None,
            Some(Fault::Fails(at)) if positions.contains(&at) => {
                request.has_failed = true;
                result.error = Some("not finite".into());
                return Some(result);
            }
            _ => {}
        }
        for (index, bitmask) in
            [&bitmask].into_iter().chain(&chunk.draft_grammar_bitmasks).enumerate()
        {
            let group_hashes = seen
                .iter()
                .map(|group| group[group.len() - 1 - chunk.draft_token_ids.len() + index]);
            let id = model::sample(group_hashes, bitmask);
            request.tokens.push(id);
            if chunk.draft_token_ids.get(index) == Some(&id) {
                result.accepted.push(token(id));
                request.computed += 1;
            } else if request.pools {
                result.pooler_output.push(id as u8);
            } else {
                result.sampled = Some(token(id));
                break;
            }
        }
        Some(result)
    }
}
