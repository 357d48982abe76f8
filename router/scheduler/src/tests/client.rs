//! One request, and the check of each token that it gets.

use super::model;
use super::model::EOS;
use crate::{
    AdapterHandle, GrammarBitmask, KvCacheConfig, SchedulerRequest, TenantShare, TokenOutput,
};
use lorabay_types::Result;
use lorabay_types::proto::{Image, LogprobsParams, PoolingParams};
use std::ops::Range;

/// What the shard does in place of sampling an output's nth token.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trap {
    Fails(usize),
    Kills(usize),
}

#[derive(Clone, Debug, Default)]
pub struct Ask {
    pub adapter: Option<usize>,
    pub share: TenantShare,
    /// Of an upload, in place of the current one.
    pub version: Option<u64>,
    pub prompt: Vec<u32>,
    pub count: usize,
    pub heeds_eos: bool,
    pub scores_prompt: bool,
    /// For a request that follows a grammar, the ticks that each mask takes.
    pub mask_ticks: Option<usize>,
    pub trap: Option<Trap>,
    pub cache_salt: Option<&'static str>,
    pub adapter_start: usize,
    pub images: Vec<Image>,
    pub units: Vec<Range<usize>>,
    /// The first token that it pools. Its one token then comes as a byte of `pooled`.
    pub pools_from: Option<usize>,
    /// It predicts its output, but gets the tokens at the bits of this number wrong.
    pub mispredicts: Option<u64>,
}

impl Ask {
    pub fn new(adapter: Option<usize>, prompt: &[u32], count: usize) -> Self {
        Self { adapter, prompt: prompt.to_vec(), count, ..Self::default() }
    }
}

#[derive(Default)]
pub struct Client {
    pub ask: Ask,
    /// On its adapter, or first on the members of its merge.
    pub leases: Vec<AdapterHandle>,
    /// The version that it was promised.
    pub upload: u64,
    /// As they were when it was submitted.
    pub weights: u64,
    /// The prompt and the output so far.
    pub tokens: Vec<u32>,
    /// What its grammar has been told of the output.
    pub followed: Vec<u32>,
    pub accepted: usize,
    pub rejected: usize,
    /// The tick at which its first step was sent.
    pub started_at: Option<usize>,
    pub first_token_at: Option<usize>,
    /// `Ok(false)` after a cancellation.
    pub end: Option<Result<bool>>,
}

impl Client {
    pub fn output(&self) -> &[u32] {
        &self.tokens[self.ask.prompt.len()..]
    }

    pub fn mask(&self) -> Option<Vec<u8>> {
        self.ask.mask_ticks.map(|_| model::mask(self.tokens.len()))
    }

    fn next_token(&self, tokens: &[u32], layout: &KvCacheConfig) -> u32 {
        let Ask { adapter_start, ref images, mask_ticks, .. } = self.ask;
        let inputs = model::Inputs { weights: self.weights, adapter_start, images };
        let mask = mask_ticks.map(|_| model::mask(tokens.len())).unwrap_or_default();
        model::next_token(layout, inputs, tokens, &mask)
    }

    pub fn request(&self, layout: &KvCacheConfig) -> SchedulerRequest {
        let mut tokens = self.tokens.clone();
        let prediction = self
            .ask
            .mispredicts
            .into_iter()
            .flat_map(|bits| (0..self.ask.count).map(move |at| bits >> (at % 64) & 1));
        let prediction = prediction.map(|error| {
            tokens.push(self.next_token(&tokens, layout));
            tokens[tokens.len() - 1] ^ error as u32
        });
        SchedulerRequest {
            predicted_token_ids: prediction.collect(),
            adapter: self.leases.first().copied(),
            share: self.ask.share,
            token_ids: self.tokens.clone(),
            num_remaining_tokens: self.ask.count,
            cache_salt: self.ask.cache_salt.map(Into::into),
            eos_token_ids: self.ask.heeds_eos.then_some(EOS).into_iter().collect(),
            sampling_params: Default::default(),
            logprobs_params: LogprobsParams {
                prompt_logprobs: self.ask.scores_prompt,
                ..LogprobsParams::default()
            },
            grammar_bitmask: self
                .mask()
                .map_or(GrammarBitmask::Unconstrained, GrammarBitmask::Ready),
            adapter_start: self.ask.adapter_start,
            pooling_params: self
                .ask
                .pools_from
                .map(|start| PoolingParams { start: start as u32, ..<_>::default() }),
            images: self.ask.images.clone(),
            bidirectional_spans: self.ask.units.clone(),
        }
    }

    /// It must be what the request would get alone and undisturbed.
    pub fn receive(&mut self, generated: &TokenOutput, layout: &KvCacheConfig) {
        let ask = &self.ask;
        let token =
            ask.pools_from.map_or(generated.token.id, |_| generated.pooler_output[0].into());
        assert_eq!(token, self.next_token(&self.tokens, layout));
        self.accepted += usize::from(generated.is_accepted_draft);
        self.rejected += generated.num_rejected_draft_tokens;
        let is_scored = ask.scores_prompt && self.output().is_empty();
        let scored = if is_scored { &ask.prompt[1..] } else { &[] };
        assert!(generated.prompt_logprobs.iter().map(|score| &score.id).eq(scored));
        self.tokens.push(token);
        let is_last = self.output().len() == ask.count || (ask.heeds_eos && token == EOS);
        assert_eq!(generated.is_last, is_last);
    }
}
