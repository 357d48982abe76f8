//! The admitted requests, and the next step for them.

use super::adapters::{Adapters, Place};
use super::blocks::{Blocks, Chain};
use super::queues::{Owner, Queues};
use super::{Handle, Limits, Output, RequestId};
use crate::error::Kind;
use crate::proto::{NewRow, Sampling, Scoring, Step, StepResult, Token, Work};
use std::collections::{HashMap, HashSet, VecDeque};
use std::mem::take;
use std::time::Instant;

pub struct Request {
    pub adapter: Option<Handle>,
    /// The prompt, and then the output too. Together they must fit the KV cache.
    pub tokens: Vec<u32>,
    /// At least one.
    pub tokens_left: usize,
    pub eos_ids: Vec<u32>,
    pub sampling: Sampling,
    pub scoring: Scoring,
    pub mask: Mask,
}

/// The tokens that may come next.
#[derive(PartialEq)]
pub enum Mask {
    Free,
    /// The request follows a grammar, and sits out steps until [`Batch::allow`].
    Awaited,
    Ready(Vec<u8>),
}

impl Request {
    pub(super) fn cost(&self) -> usize {
        self.tokens.len() + self.tokens_left
    }
}

#[derive(Debug)]
pub struct Generated {
    pub token: Token,
    pub is_last: bool,
    /// With the first token, if asked for: the scores of the prompt from its second token on.
    pub prompt: Vec<Token>,
    pub admission: Admission,
}

#[derive(Clone, Copy, Debug)]
pub struct Admission {
    pub at: Instant,
    /// When the adapter reached the device.
    pub adapter_ready: Option<Instant>,
    /// The tokens that the prefix cache supplied.
    pub cached: usize,
}

struct Row {
    id: RequestId,
    request: Request,
    chain: Chain,
    admission: Admission,
    computed: usize,
    /// Its tokens in the step that the shard is running.
    in_flight: usize,
    prompt_scores: Vec<Token>,
}

impl Row {
    fn uncomputed(&self) -> usize {
        self.request.tokens.len() - self.computed
    }

    /// The tokens that it could compute in the next step.
    fn due(&self) -> usize {
        if self.request.mask == Mask::Awaited { 0 } else { self.uncomputed() }
    }
}

pub(super) struct Batch {
    limits: Limits,
    pub blocks: Blocks,
    /// Oldest first. A step's work is in this order too.
    rows: Vec<Row>,
    /// They keep their adapters resident, and are admitted before anything new.
    preempted: VecDeque<(RequestId, Request)>,
    released: Vec<RequestId>,
    is_running: bool,
    /// Rows to end once the running step has.
    cancelled: HashSet<RequestId>,
}

impl Batch {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            blocks: Blocks::new(limits.block_size, limits.block_count),
            rows: Vec::new(),
            preempted: VecDeque::new(),
            released: Vec::new(),
            is_running: false,
            cancelled: HashSet::new(),
        }
    }

    pub fn cancel(&mut self, id: RequestId, queues: &mut Queues) {
        if let Some(index) = self.preempted.iter().position(|(preempted, _)| *preempted == id) {
            queues.ended(self.preempted[index].1.adapter);
            self.preempted.remove(index);
        } else if let Some(index) = self.rows.iter().position(|row| row.id == id) {
            if self.is_running {
                self.cancelled.insert(id);
            } else {
                let row = self.rows.remove(index);
                queues.ended(self.release(row).adapter);
            }
        }
    }

    pub fn allow(&mut self, id: RequestId, mask: Vec<u8>) {
        let rows = self.rows.iter_mut().map(|row| (row.id, &mut row.request));
        let preempted = self.preempted.iter_mut().map(|(id, request)| (*id, request));
        if let Some((_, request)) = rows.chain(preempted).find(|(other, _)| *other == id) {
            request.mask = Mask::Ready(mask);
        }
    }

    /// The running requests and the preempted ones.
    pub fn counts(&self) -> (usize, usize) {
        (self.rows.len(), self.preempted.len())
    }

    /// For each adapter in use, the most tokens that one of its requests may still generate.
    pub fn steps_left(&self) -> HashMap<Handle, usize> {
        let mut steps = HashMap::new();
        let preempted = self.preempted.iter().map(|(_, request)| request);
        for request in self.rows.iter().map(|row| &row.request).chain(preempted) {
            let Some(handle) = request.adapter else { continue };
            let most = steps.entry(handle).or_default();
            *most = request.tokens_left.max(*most);
        }
        steps
    }

    /// Decodes come first, then unfinished prompts, then new requests.
    pub fn plan(&mut self, adapters: &Adapters, queues: &mut Queues, now: Instant) -> Option<Step> {
        if self.is_running {
            return None;
        }
        let mut new_blocks = self.grow();
        // Each row had at least one token of some step, so there are never more rows than tokens.
        let mut budget =
            self.limits.step_tokens - self.rows.iter().filter(|row| row.due() == 1).count();
        for row in &mut self.rows {
            row.in_flight = if row.due() == 1 { 1 } else { spend(&mut budget, row.due()) };
        }
        let mut started = Vec::new();
        while budget > 0 && self.rows.len() < self.limits.step_tokens {
            let Some(mut row) = self.admit(adapters, queues, now) else { break };
            row.in_flight = spend(&mut budget, row.uncomputed());
            started.push(NewRow {
                id: row.id,
                adapter: row.request.adapter,
                tokens: row.request.tokens.clone(),
                sampling: Some(row.request.sampling.clone()),
                scoring: Some(row.request.scoring),
                cached: row.computed as u32,
                blocks: row.chain.blocks.clone(),
            });
            self.rows.push(row);
        }
        let working = self.rows.iter().filter(|row| row.in_flight > 0);
        let work: Vec<_> = working
            .map(|row| Work {
                id: row.id,
                count: row.in_flight as u32,
                new_block: new_blocks.remove(&row.id),
                allowed: match &row.request.mask {
                    Mask::Ready(mask) if row.in_flight == row.uncomputed() => mask.clone(),
                    _ => Vec::new(),
                },
            })
            .collect();
        self.is_running = !work.is_empty() || !self.released.is_empty();
        self.is_running.then(|| Step { released: take(&mut self.released), started, work })
    }

    pub fn stepped(&mut self, result: StepResult, queues: &mut Queues, outputs: &mut Vec<Output>) {
        self.is_running = false;
        let mut results = result.rows.into_iter();
        for mut row in take(&mut self.rows) {
            let result = if row.in_flight > 0 {
                results.next().unwrap_or_default()
            } else {
                Default::default()
            };
            row.computed += take(&mut row.in_flight);
            self.blocks.publish(&mut row.chain, &row.request.tokens[..row.computed]);
            row.prompt_scores.extend(result.prompt);

            let mut has_ended = self.cancelled.remove(&row.id);
            if let Some(reason) = result.error.filter(|_| !has_ended) {
                outputs.push(Output::Reply(row.id, Err(Kind::AdapterUnusable.error(reason))));
                has_ended = true;
            }
            if let Some(token) = result.sampled.filter(|_| !has_ended) {
                let request = &mut row.request;
                request.tokens.push(token.id);
                request.tokens_left -= 1;
                request.scoring.prompt = false;
                if request.mask != Mask::Free {
                    request.mask = Mask::Awaited;
                }
                has_ended = request.tokens_left == 0 || request.eos_ids.contains(&token.id);
                let generated = Generated {
                    token,
                    is_last: has_ended,
                    prompt: take(&mut row.prompt_scores),
                    admission: row.admission,
                };
                outputs.push(Output::Reply(row.id, Ok(generated)));
            }
            if has_ended {
                queues.ended(self.release(row).adapter);
            } else {
                self.rows.push(row);
            }
        }
    }

    /// Gives a block to each row that has filled its last. The youngest rows make way for that.
    fn grow(&mut self) -> HashMap<RequestId, u32> {
        let (mut new_blocks, mut index) = (HashMap::new(), 0);
        while let Some(row) = self.rows.get_mut(index) {
            if row.due() == 0 || row.computed < row.chain.blocks.len() * self.limits.block_size {
                index += 1;
            } else if let Some(block) = self.blocks.extend(&mut row.chain) {
                new_blocks.insert(row.id, block);
            } else if let Some(youngest) = self.rows.pop() {
                let preempted = (youngest.id, self.release(youngest));
                self.preempted.push_front(preempted);
            }
        }
        new_blocks
    }

    fn admit(&mut self, adapters: &Adapters, queues: &mut Queues, now: Instant) -> Option<Row> {
        let resident_since = |handle| match adapters.all[&handle].place() {
            Some(Place::Resident(turn)) => Some(turn.began),
            _ => None,
        };
        let can_run = |owner: Owner| owner.is_none_or(|handle| resident_since(handle).is_some());
        let (id, request) = match self.preempted.front() {
            Some((_, request)) if request.mask == Mask::Awaited => return None,
            Some((id, request)) => (*id, request),
            None => queues.next(can_run)?,
        };
        let digest = request
            .adapter
            .and_then(|handle| adapters.all[&handle].info())
            .map(|info| info.digest.clone());
        // The last token is always computed, for its logits, and a scored prompt is in full.
        let reusable = if request.scoring.prompt { 0 } else { request.tokens.len() - 1 };
        let (chain, cached) = self.blocks.allocate(digest, &request.tokens, reusable)?;
        let request =
            self.preempted.pop_front().map(|(_, request)| request).or_else(|| queues.admit(id))?;
        let adapter_ready = request.adapter.and_then(resident_since);
        Some(Row {
            id,
            request,
            chain,
            admission: Admission { at: now, adapter_ready, cached },
            computed: cached,
            in_flight: 0,
            prompt_scores: Vec::new(),
        })
    }

    fn release(&mut self, row: Row) -> Request {
        self.released.push(row.id);
        self.blocks.release(row.chain);
        row.request
    }
}

fn spend(budget: &mut usize, wanted: usize) -> usize {
    let granted = wanted.min(*budget);
    *budget -= granted;
    granted
}
