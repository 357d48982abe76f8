//! A simulated client, which sends one request and checks each token that it gets.

use super::model;
use super::model::EOS;
use crate::{
    AdapterHandle, GrammarBitmask, KvCacheConfig, SchedulerRequest, TenantShare, TokenOutput,
};
use lorabay_types::proto::{Image, LogprobsParams, PoolingParams, Token};
use lorabay_types::{Priority, Result};
use std::ops::Range;

/// A fault that the shard injects in place of sampling the output's nth token.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Fails(usize),
    Crashes(usize),
}

#[derive(Clone, Debug, Default)]
pub struct RequestSpec {
    pub adapter: Option<usize>,
    pub share: TenantShare,
    pub priority: Priority,
    /// The version of an upload to run, in place of the current one.
    pub version: Option<u64>,
    pub prompt: Vec<u32>,
    pub max_tokens: usize,
    pub stops_at_eos: bool,
    pub prompt_logprobs: bool,
    pub num_top_logprobs: u32,
    /// For a request that follows a grammar, the ticks that each bitmask takes.
    pub bitmask_ticks: Option<usize>,
    pub fault: Option<Fault>,
    pub cache_salt: Option<&'static str>,
    pub adapter_start: usize,
    pub images: Vec<Image>,
    pub spans: Vec<Range<usize>>,
    /// The first token that it pools. Its one token then comes as a byte of `pooler_output`.
    pub pools_from: Option<usize>,
    /// The request predicts its output, with an error at each position whose bit is set here.
    pub mispredicts: Option<u64>,
}

impl RequestSpec {
    pub fn new(adapter: Option<usize>, prompt: &[u32], max_tokens: usize) -> Self {
        Self { adapter, prompt: prompt.to_vec(), max_tokens, ..Self::default() }
    }
}

/// How a request ended, unless it failed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum End {
    Finished,
    Cancelled,
}

#[derive(Default)]
pub struct Client {
    pub spec: RequestSpec,
    /// The leases on its adapter, or at first on the members of its merge.
    pub leases: Vec<AdapterHandle>,
    /// The version that it was promised.
    pub upload: u64,
    /// The adapter's weights when the request was submitted.
    pub weights: u64,
    /// The prompt and the output so far.
    pub tokens: Vec<u32>,
    /// The output tokens that its grammar has consumed.
    pub grammar_tokens: Vec<u32>,
    pub num_cached_logprobs: usize,
    pub accepted: usize,
    pub rejected: usize,
    /// The tick at which its first step was sent.
    pub started_at: Option<usize>,
    pub first_token_at: Option<usize>,
    /// How the request ended.
    pub end: Option<Result<End>>,
}

impl Client {
    pub fn output(&self) -> &[u32] {
        &self.tokens[self.spec.prompt.len()..]
    }

    pub fn bitmask(&self) -> Option<Vec<u8>> {
        self.spec.bitmask_ticks.map(|_| model::bitmask(self.tokens.len()))
    }

    fn inputs(&self) -> model::Inputs<'_> {
        let RequestSpec { adapter_start, ref images, .. } = self.spec;
        model::Inputs { weights: self.weights, adapter_start, images }
    }

    fn next_token(&self, tokens: &[u32], cache_config: &KvCacheConfig) -> u32 {
        let bitmask = self.spec.bitmask_ticks.map(|_| model::bitmask(tokens.len()));
        model::next_token(cache_config, self.inputs(), tokens, &bitmask.unwrap_or_default())
    }

    /// Returns the prompt's logprobs, from one pass without a cache.
    fn prompt_logprobs(&self, cache_config: &KvCacheConfig) -> Vec<Token> {
        let RequestSpec { ref prompt, num_top_logprobs, .. } = self.spec;
        let entries = model::entries(self.inputs(), cache_config.is_long(prompt.len()), prompt);
        (entries.iter().zip(&prompt[1..]))
            .map(|(entry, id)| model::prompt_logprob(self.inputs(), *entry, *id, num_top_logprobs))
            .collect()
    }

    pub fn request(&self, cache_config: &KvCacheConfig) -> SchedulerRequest {
        let mut tokens = self.tokens.clone();
        let prediction = self
            .spec
            .mispredicts
            .into_iter()
            .flat_map(|bits| (0..self.spec.max_tokens).map(move |at| bits >> (at % 64) & 1));
        let prediction = prediction.map(|error| {
            tokens.push(self.next_token(&tokens, cache_config));
            tokens[tokens.len() - 1] ^ error as u32
        });
        SchedulerRequest {
            predicted_token_ids: prediction.collect(),
            adapter: self.leases.first().copied(),
            share: self.spec.share,
            priority: self.spec.priority,
            token_ids: self.tokens.clone(),
            num_remaining_tokens: self.spec.max_tokens,
            cache_salt: self.spec.cache_salt.map(Into::into),
            eos_token_ids: self.spec.stops_at_eos.then_some(EOS).into_iter().collect(),
            sampling_params: Default::default(),
            logprobs_params: LogprobsParams {
                prompt_logprobs: self.spec.prompt_logprobs,
                num_top_logprobs: self.spec.num_top_logprobs,
                ..LogprobsParams::default()
            },
            grammar_bitmask: self
                .bitmask()
                .map_or(GrammarBitmask::Unconstrained, GrammarBitmask::Ready),
            adapter_start: self.spec.adapter_start,
            pooling_params: self
                .spec
                .pools_from
                .map(|start| PoolingParams { start: start as u32, ..<_>::default() }),
            images: self.spec.images.clone(),
            bidirectional_spans: self.spec.spans.clone(),
        }
    }

    /// Checks that a token is the one that the request would get alone and undisturbed.
    pub fn receive(&mut self, output: &TokenOutput, cache_config: &KvCacheConfig) {
        let spec = &self.spec;
        let token = spec.pools_from.map_or(output.token.id, |_| output.pooler_output[0].into());
        assert_eq!(token, self.next_token(&self.tokens, cache_config));
        self.accepted += usize::from(output.is_accepted_draft);
        self.rejected += output.num_rejected_draft_tokens;
        if spec.prompt_logprobs && self.output().is_empty() {
            assert_eq!(output.prompt_logprobs, self.prompt_logprobs(cache_config));
            self.num_cached_logprobs = output.admission.num_cached_tokens;
        } else {
            assert_eq!(output.prompt_logprobs, []);
        }
        self.tokens.push(token);
        let is_last = self.output().len() == spec.max_tokens || (spec.stops_at_eos && token == EOS);
        assert_eq!(output.is_last, is_last);
    }
}
