//! Lets tokenizers share their vocabulary and merges, which are nearly all of their memory. An
//! adapter that only adds tokens then costs the router only those tokens.

use serde::de::Error;
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use sha2::{Digest, Sha256};
use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use tokenizers::models::TrainerWrapper;
use tokenizers::{
    DecoderWrapper, Model, ModelWrapper, NormalizerWrapper, PostProcessorWrapper,
    PreTokenizerWrapper, Token, TokenizerImpl,
};

/// A parsed model takes about this much for each token, besides twice the size of its JSON.
const BYTES_PER_TOKEN: usize = 128;

pub type Tokenizer = TokenizerImpl<
    SharedModel,
    NormalizerWrapper,
    PreTokenizerWrapper,
    PostProcessorWrapper,
    DecoderWrapper,
>;

/// The `model` of a tokenizer.json. Equal texts are parsed into one copy.
#[derive(Clone)]
pub struct SharedModel {
    model: Arc<ModelWrapper>,
    json_bytes: usize,
}

impl SharedModel {
    pub(super) fn address(&self) -> usize {
        Arc::as_ptr(&self.model).addr()
    }

    pub(super) fn estimated_bytes(&self) -> usize {
        2 * self.json_bytes + BYTES_PER_TOKEN * self.get_vocab_size()
    }
}

impl<'de> Deserialize<'de> for SharedModel {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        static MODELS: WeakCache<ModelWrapper> = WeakCache::new();
        let json = <&RawValue>::deserialize(deserializer)?.get();
        let parse = || serde_json::from_str(json).map_err(D::Error::custom);
        let model = MODELS.get_or_build(Sha256::new_with_prefix(json), parse)?;
        Ok(Self { model, json_bytes: json.len() })
    }
}

impl Model for SharedModel {
    type Trainer = TrainerWrapper;

    fn tokenize(&self, sequence: &str) -> tokenizers::Result<Vec<Token>> {
        self.model.tokenize(sequence)
    }

    fn token_to_id(&self, token: &str) -> Option<u32> {
        self.model.token_to_id(token)
    }

    fn id_to_token(&self, id: u32) -> Option<String> {
        self.model.id_to_token(id)
    }

    fn get_vocab(&self) -> HashMap<String, u32> {
        self.model.get_vocab()
    }

    fn get_vocab_size(&self) -> usize {
        self.model.get_vocab_size()
    }

    fn save(&self, directory: &Path, prefix: Option<&str>) -> tokenizers::Result<Vec<PathBuf>> {
        self.model.save(directory, prefix)
    }

    fn get_trainer(&self) -> TrainerWrapper {
        self.model.get_trainer()
    }
}

/// Keeps one copy of each value, by the hash of its source, for as long as anything uses it.
pub(super) struct WeakCache<T>(Mutex<BTreeMap<[u8; 32], Weak<T>>>);

impl<T> WeakCache<T> {
    pub const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    pub fn get_or_build<E>(
        &self,
        hash: Sha256,
        build: impl FnOnce() -> Result<T, E>,
    ) -> Result<Arc<T>, E> {
        let cache = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let hash = hash.finalize().into();
        if let Some(value) = cache().get(&hash).and_then(Weak::upgrade) {
            return Ok(value);
        }
        let built = Arc::new(build()?);
        let mut cache = cache();
        cache.retain(|_, value| value.strong_count() > 0);
        Ok(cache.entry(hash).or_insert_with(|| Arc::downgrade(&built)).upgrade().unwrap_or(built))
    }
}
