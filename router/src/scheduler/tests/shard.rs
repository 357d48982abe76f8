//! A shard that checks every order against its own books. Its model hashes what the KV cache
//! holds, so a wrong block, adapter or mask changes the output.

use crate::proto::{Move, RowResult, Step, StepResult, Token, r#move::Tier};
use crate::scheduler::{Handle, Limits};
use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};

/// An adapter's number and its bytes. The base model is `None`.
pub type Weights = Option<(usize, u64)>;

struct Row {
    adapter: Option<Handle>,
    tokens: Vec<u32>,
    computed: usize,
    blocks: Vec<u32>,
}

pub struct Shard {
    limits: Limits,
    pub adapters: HashMap<Handle, (Weights, Tier)>,
    rows: HashMap<u64, Row>,
    /// By block and offset, a hash of the weights and the tokens up to there.
    cache: HashMap<(u32, usize), u64>,
    pub computed_tokens: usize,
    pub rows_started: usize,
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// A grammar's mask for the token at a position.
pub fn mask(position: usize) -> Vec<u8> {
    vec![position as u8]
}

/// What a request must produce, whatever runs beside it.
pub fn expected(weights: Weights, prompt: &[u32], count: usize, is_guided: bool) -> Vec<u32> {
    let mut tokens = prompt.to_vec();
    for _ in 0..count {
        let entries: Vec<_> =
            (1..=tokens.len()).map(|end| hash((weights, &tokens[..end]))).collect();
        let allowed = if is_guided { mask(tokens.len()) } else { Vec::new() };
        tokens.push(hash((entries, allowed)) as u32 % 4);
    }
    tokens.split_off(prompt.len())
}

impl Shard {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            adapters: HashMap::new(),
            rows: HashMap::new(),
            cache: HashMap::new(),
            computed_tokens: 0,
            rows_started: 0,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    pub fn bytes_in(&self, tier: Tier) -> u64 {
        self.adapters
            .values()
            .filter(|(_, at)| *at == tier)
            .map(|(weights, _)| weights.unwrap().1)
            .sum()
    }

    /// Returns false if the adapter is lost, now or earlier.
    pub fn move_adapter(&mut self, order: Move, fails: bool) -> bool {
        let Some((weights, from)) = self.adapters.remove(&order.handle) else { return false };
        assert_ne!(from, order.to());
        if order.to() != Tier::Nowhere && !fails {
            self.adapters.insert(order.handle, (weights, order.to()));
        }
        let active = self.adapters.values().filter(|(_, tier)| *tier == Tier::Device).count();
        assert!(active <= self.limits.max_active_adapters);
        assert!(self.bytes_in(Tier::Device) <= self.limits.pool_bytes, "the fractions sum past 1");
        assert!(self.bytes_in(Tier::Disk) <= self.limits.disk_bytes);
        !fails
    }

    pub fn step(&mut self, step: Step) -> StepResult {
        for id in step.released {
            self.rows.remove(&id).expect("a released row exists");
        }
        for new in step.started {
            let row = Row {
                adapter: new.adapter,
                tokens: new.tokens,
                computed: new.cached as usize,
                blocks: new.blocks,
            };
            assert!(self.rows.insert(new.id, row).is_none());
            self.rows_started += 1;
        }
        assert!(
            step.work.iter().map(|work| work.count as usize).sum::<usize>()
                <= self.limits.step_tokens
        );
        let (size, mut written) = (self.limits.block_size, HashSet::new());
        let rows = step.work.into_iter().map(|work| {
            let row = self.rows.get_mut(&work.id).expect("a working row exists");
            let weights = row.adapter.and_then(|handle| {
                let (weights, tier) = self.adapters[&handle];
                assert_eq!(tier, Tier::Device);
                weights
            });
            row.blocks.extend(work.new_block);
            assert!(
                work.count > 0
                    && row.blocks.iter().all(|block| (*block as usize) < self.limits.block_count)
            );
            let place = |position: usize| (row.blocks[position / size], position % size);
            for position in row.computed..row.computed + work.count as usize {
                assert!(written.insert(place(position)), "two rows write one place");
                self.cache.insert(place(position), hash((weights, &row.tokens[..=position])));
            }
            row.computed += work.count as usize;
            self.computed_tokens += work.count as usize;
            let entries: Vec<_> =
                (0..row.computed).map(|position| self.cache[&place(position)]).collect();
            let sampled = (row.computed == row.tokens.len())
                .then(|| hash((entries, work.allowed)) as u32 % 4);
            row.tokens.extend(sampled);
            RowResult {
                sampled: sampled.map(|id| Token { id, ..Token::default() }),
                ..RowResult::default()
            }
        });
        StepResult { rows: rows.collect() }
    }
}
