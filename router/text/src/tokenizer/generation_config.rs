//! Reads the sampling settings from the generation configs of the base model and of an adapter.

use lorabay_types::proto;
use std::collections::{BTreeMap, BTreeSet};

#[derive(Clone, Default)]
pub struct GenerationConfig {
    /// The `suppress_tokens`, which no sequence may contain.
    pub suppress_token_ids: BTreeSet<u32>,
    /// The `begin_suppress_tokens`, with which no sequence may begin.
    pub begin_suppress_token_ids: BTreeSet<u32>,
    /// `temperature`, `top_k` and the like, for /v1 requests that leave them out.
    pub sampling_defaults: BTreeMap<String, f32>,
    /// Whether the operator chose the defaults with `--generation-config`. No adapter changes them
    /// then.
    has_fixed_defaults: bool,
}

impl GenerationConfig {
    /// Reads a config. An adapter also suppresses the tokens that `base` does, and inherits the
    /// defaults that it lacks.
    pub(super) fn read(files: &proto::TokenizerFiles, base: Option<&Self>) -> Self {
        let mut config = base.cloned().unwrap_or_default();
        config.suppress_token_ids.extend(&files.suppress_token_ids);
        config.suppress_token_ids.retain(|id| *id < files.vocab_size);
        config.begin_suppress_token_ids.extend(&files.begin_suppress_token_ids);
        config.begin_suppress_token_ids.retain(|id| *id < files.vocab_size);
        if !config.has_fixed_defaults {
            config.sampling_defaults.extend(files.sampling_defaults.clone());
            config.has_fixed_defaults = files.has_fixed_sampling_defaults;
        }
        config
    }

    /// Adds a member of a merge, which suppresses what any member does and has its first member's
    /// defaults.
    pub(super) fn add_member(&mut self, member: &Self) {
        self.suppress_token_ids.extend(&member.suppress_token_ids);
        self.begin_suppress_token_ids.extend(&member.begin_suppress_token_ids);
    }
}
