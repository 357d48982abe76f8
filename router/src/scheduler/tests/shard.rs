//! A shard that checks every order against its own books.

use super::client::{Client, Trap};
use super::model;
use crate::proto::{Move, RowResult, Step, StepResult, Token, Work, r#move::Tier};
use crate::scheduler::{Handle, Limits};
use std::collections::BTreeMap;
use std::sync::Arc;

struct Row {
    adapter: Option<Handle>,
    tokens: Vec<u32>,
    computed: usize,
    blocks: Vec<u32>,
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
    limits: Limits,
    pub adapters: BTreeMap<Handle, Held>,
    rows: BTreeMap<u64, Row>,
    /// Each entry with the number of the step that wrote it.
    cache: Vec<(u64, usize)>,
    steps: usize,
    pub computed_tokens: usize,
    pub rows_started: usize,
}

impl Shard {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            adapters: BTreeMap::new(),
            rows: BTreeMap::new(),
            cache: vec![(0, 0); limits.block_count * limits.block_size],
            steps: 0,
            computed_tokens: 0,
            rows_started: 0,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    pub fn bytes_in(&self, tier: Tier) -> u64 {
        self.adapters.values().filter(|held| held.tier == tier).map(|held| held.bytes).sum()
    }

    /// Returns false if the adapter is lost, now or earlier.
    pub fn move_adapter(&mut self, order: Move, fails: bool) -> bool {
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
        self.steps += 1;
        for id in step.released {
            self.rows.remove(&id).expect("a released row exists");
        }
        for new in step.started {
            let row = Row {
                adapter: new.adapter,
                scored: if new.scoring.unwrap().prompt { new.tokens.len() } else { 0 },
                tokens: new.tokens,
                computed: new.cached as usize,
                blocks: new.blocks,
                has_failed: false,
            };
            assert!(self.rows.insert(new.id, row).is_none());
            self.rows_started += 1;
        }
        let tokens: usize = step.work.iter().map(|work| work.count as usize).sum();
        assert!(tokens.max(self.rows.len()) <= self.limits.step_tokens);
        let rows = step.work.iter().map(|work| self.work(work, &clients[work.id as usize]));
        Some(StepResult { rows: rows.collect::<Option<_>>()? })
    }

    fn work(&mut self, work: &Work, Client { ask, .. }: &Client) -> Option<RowResult> {
        let (size, mut result) = (self.limits.block_size, RowResult::default());
        let row = self.rows.get_mut(&work.id).expect("a working row exists");
        let held = row.adapter.map(|handle| &self.adapters[&handle]);
        assert!(work.count > 0 && held.is_none_or(|held| held.tier == Tier::Device));
        if row.has_failed {
            return Some(result);
        }
        row.blocks.extend(work.new_block);
        let (start, end) = (row.computed, row.computed + work.count as usize);
        let place = |position: usize| row.blocks[position / size] as usize * size + position % size;
        let entries =
            model::entries(model::weights(held.map(|held| &*held.digest)), &row.tokens[..end]);
        for (position, entry) in entries.enumerate().skip(start) {
            let (_, written) =
                std::mem::replace(&mut self.cache[place(position)], (entry, self.steps));
            assert_ne!(written, self.steps, "two rows write one place");
        }
        (row.computed, self.computed_tokens) = (end, self.computed_tokens + end - start);
        let token = |id| Token { id, ..Token::default() };
        result.prompt =
            (start + 1..row.scored.min(end + 1)).map(|at| token(row.tokens[at])).collect();
        if end < row.tokens.len() {
            return Some(result);
        }
        let made = end - ask.prompt.len();
        assert!(made < ask.count, "a step goes beyond the last token");
        match ask.trap {
            Some(Trap::Kills(at)) if at == made => return None,
            Some(Trap::Fails(at)) if at == made => {
                (row.has_failed, result.error) = (true, Some("not finite".into()));
            }
            _ => {
                let entries = (0..end).map(|position| self.cache[place(position)].0);
                let id = model::sample(entries, &work.allowed);
                row.tokens.push(id);
                result.sampled = Some(token(id));
            }
        }
        Some(result)
    }
}
