//! What the generation configs of the base model and of an adapter say about sampling.

use crate::proto;
use std::collections::{BTreeMap, BTreeSet};

#[derive(Clone, Default)]
pub struct GenerationConfig {
    /// `suppress_tokens`: no output has them.
    pub suppressed_ids: BTreeSet<u32>,
    /// `begin_suppress_tokens`: no output begins with them.
    pub begin_suppressed_ids: BTreeSet<u32>,
    /// `temperature`, `top_k` and the like, for /v1 requests that leave them out.
    pub sampling_defaults: BTreeMap<String, f32>,
    /// The operator chose those with `--generation-config`, so no adapter changes them.
    has_fixed_defaults: bool,
}

impl GenerationConfig {
    /// An adapter suppresses the tokens that `base` does too, and inherits the defaults it lacks.
    pub(super) fn read(files: &proto::Vocabulary, base: Option<&Self>) -> Self {
        let mut config = base.cloned().unwrap_or_default();
        config.suppressed_ids.extend(&files.suppressed_ids);
        config.suppressed_ids.retain(|id| *id < files.size);
        config.begin_suppressed_ids.extend(&files.begin_suppressed_ids);
        config.begin_suppressed_ids.retain(|id| *id < files.size);
        if !config.has_fixed_defaults {
            config.sampling_defaults.extend(files.sampling_defaults.clone());
            config.has_fixed_defaults = files.has_fixed_sampling_defaults;
        }
        config
    }

    /// For a merge, which suppresses what any member does, and has its first member's defaults.
    pub(super) fn add_member(&mut self, member: &Self) {
        self.suppressed_ids.extend(&member.suppressed_ids);
        self.begin_suppressed_ids.extend(&member.begin_suppressed_ids);
    }
}
