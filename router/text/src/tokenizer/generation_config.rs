//! What the generation configs of the base model and of an adapter say about sampling.

use lorabay_types::proto;
use std::collections::{BTreeMap, BTreeSet};

#[derive(Clone, Default)]
pub struct GenerationConfig {
    /// `suppress_tokens`: no output has them.
    pub suppress_token_ids: BTreeSet<u32>,
    /// `begin_suppress_tokens`: no output begins with them.
    pub begin_suppress_token_ids: BTreeSet<u32>,
    /// `temperature`, `top_k` and the like, for /v1 requests that leave them out.
    pub sampling_defaults: BTreeMap<String, f32>,
    /// The operator chose those with `--generation-config`, so no adapter changes them.
    has_fixed_defaults: bool,
}

impl GenerationConfig {
    /// An adapter suppresses the tokens that `base` does too, and inherits the defaults it lacks.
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

    /// For a merge, which suppresses what any member does, and has its first member's defaults.
    pub(super) fn add_member(&mut self, member: &Self) {
        self.suppress_token_ids.extend(&member.suppress_token_ids);
        self.begin_suppress_token_ids.extend(&member.begin_suppress_token_ids);
    }
}
