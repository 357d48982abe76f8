//! Loads the tokenizer, chat templates and generation config of the base model and of each adapter.

use super::generation_config::GenerationConfig;
use super::shared_model::{Tokenizer, WeakCache};
use super::templates::ChatTemplates;
use super::validation::Outline;
use anyhow::{Context, Result, anyhow, ensure};
use lorabay_types::{proto, require, without_bom};
use prost::Message;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};
use std::collections::BTreeMap;
use std::sync::Arc;
use tokenizers::AddedToken;

const MAX_TOKEN_ID: u32 = 1 << 22;
/// An added token takes about this much memory in its maps, and in the automaton that matches it.
const BYTES_PER_ADDED_TOKEN: usize = 384;
const BYTES_PER_ADDED_BYTE: usize = 16;

#[derive(Clone)]
pub struct TextProcessor {
    /// The number of rows of the embedding. A tokenizer may know more tokens, or fewer.
    pub vocab_size: u32,
    pub tokenizer: Arc<Tokenizer>,
    pub eos_token_ids: Vec<u32>,
    pub chat_templates: Arc<ChatTemplates>,
    pub generation_config: Arc<GenerationConfig>,
    /// The digest of the files that this was read from. For an adapter, those are only its own.
    pub digest: Arc<str>,
}

impl TextProcessor {
    /// Checks that all ids are in the vocabulary. `field` names them in the error.
    pub fn check_token_ids<'a>(
        &self,
        field: &str,
        ids: impl IntoIterator<Item = &'a u32>,
    ) -> lorabay_types::Result<()> {
        let largest = ids.into_iter().max().unwrap_or(&0);
        let size = self.vocab_size;
        require!(*largest < size, "token {largest} in {field} is outside the vocabulary of {size}");
        Ok(())
    }

    /// Returns the address and the estimated size of each part that is not the base model's.
    pub fn allocations(&self, base: &Self) -> Vec<(usize, usize)> {
        let mut parts = Vec::new();
        let model = self.tokenizer.get_model();
        if model.address() != base.tokenizer.get_model().address() {
            parts.push((model.address(), model.estimated_bytes()));
        }
        if !Arc::ptr_eq(&self.tokenizer, &base.tokenizer) {
            let added = self.tokenizer.get_added_vocabulary().get_vocab().keys();
            let size = |token: &String| BYTES_PER_ADDED_TOKEN + BYTES_PER_ADDED_BYTE * token.len();
            parts.push((Arc::as_ptr(&self.tokenizer).addr(), added.map(size).sum()));
        }
        parts.push((Arc::as_ptr(&self.chat_templates).addr(), self.chat_templates.own_bytes()));
        parts
    }

    /// Adds these tokens to the EOS tokens, if the vocabulary has them.
    pub fn with_eos_tokens(mut self, tokens: &[&str]) -> Self {
        for id in tokens.iter().filter_map(|token| self.tokenizer.token_to_id(token)) {
            if id < self.vocab_size && !self.eos_token_ids.contains(&id) {
                self.eos_token_ids.push(id);
            }
        }
        self
    }

    /// Combines the members of a merge: their common tokenizer, all their EOS and suppressed
    /// tokens, and the first member's chat template. Returns `None` if their tokenizers disagree.
    pub fn for_merge<'a>(mut members: impl Iterator<Item = &'a TextProcessor>) -> Option<Self> {
        let mut merged = members.next()?.clone();
        for member in members {
            let same_added_tokens = merged.tokenizer.get_added_vocabulary().get_vocab()
                == member.tokenizer.get_added_vocabulary().get_vocab();
            if merged.vocab_size != member.vocab_size || !same_added_tokens {
                return None;
            }
            merged.eos_token_ids.extend(&member.eos_token_ids);
            Arc::make_mut(&mut merged.generation_config).add_member(&member.generation_config);
            let hash = Sha256::new_with_prefix(&*merged.digest).chain_update(&*member.digest);
            merged.digest = hex(hash);
        }
        Some(merged)
    }
}

/// Checks that the router accepts an adapter's tokenizer. Both arguments are encoded
/// `TokenizerFiles` messages.
pub fn validate_adapter_tokenizer(base: &[u8], adapter: &[u8]) -> Result<()> {
    TextProcessorCache::new(Message::decode(base)?, None)?
        .for_adapter(Message::decode(adapter)?)
        .map(drop)
}

#[derive(Default, Deserialize)]
struct TokenizerConfig {
    added_tokens_decoder: Option<BTreeMap<u32, ListedToken>>,
    chat_template: Option<Value>,
    /// With this set, special tokens in a text are tokenized like any other text.
    split_special_tokens: Option<bool>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

/// Collects `eos_token` and similar fields. Each is a string, or an object with the string as
/// `content`.
fn special_tokens(fields: &Map<String, Value>) -> BTreeMap<String, String> {
    let named = fields.iter().filter(|(name, _)| name.ends_with("_token"));
    let text = |token: &Value| Some(token.get("content").unwrap_or(token).as_str()?.to_owned());
    named.filter_map(|(name, token)| Some((name.clone(), text(token)?))).collect()
}

#[derive(Deserialize)]
struct ListedToken {
    content: String,
    #[serde(default)]
    special: bool,
    #[serde(default)]
    lstrip: bool,
    #[serde(default)]
    rstrip: bool,
    #[serde(default)]
    single_word: bool,
    normalized: Option<bool>,
}

pub struct TextProcessorCache {
    pub base: TextProcessor,
    tokenizers: TokenizerLoader,
}

impl TextProcessorCache {
    /// Loads the base model's files. `chat_template` is the operator's, which replaces the model's.
    pub fn new(files: proto::TokenizerFiles, chat_template: Option<&str>) -> Result<Self> {
        let outline = Outline::read(without_bom(&files.tokenizer))?;
        let tokenizers = TokenizerLoader { base: outline, cache: WeakCache::new() };
        let mut base = tokenizers.read(files, None)?;
        if let Some(source) = chat_template {
            base.chat_templates =
                Arc::new(base.chat_templates.replaced_by(source, &base.tokenizer)?);
        }
        Ok(Self { base, tokenizers })
    }

    /// Loads an adapter's files. This is slow if its tokenizer is not cached.
    pub fn for_adapter(&self, files: proto::TokenizerFiles) -> Result<TextProcessor> {
        self.tokenizers.read(files, Some(&self.base))
    }
}

struct TokenizerLoader {
    base: Outline,
    /// Trainers save the same tokenizer beside every adapter, so each is kept once, by its hash.
    cache: WeakCache<Tokenizer>,
}

impl TokenizerLoader {
    fn read(
        &self,
        files: proto::TokenizerFiles,
        base: Option<&TextProcessor>,
    ) -> Result<TextProcessor> {
        let config: TokenizerConfig = match without_bom(&files.tokenizer_config) {
            [] => TokenizerConfig::default(),
            bytes => serde_json::from_slice(bytes).context("tokenizer_config.json is malformed")?,
        };
        let hash = Sha256::new_with_prefix(&files.tokenizer);
        let digest = digest(hash.clone(), &files);
        let mut tokenizer = match base {
            Some(base) if files.tokenizer.is_empty() => base.tokenizer.clone(),
            None => self.cache.get_or_build(hash.clone(), || parse(&files.tokenizer))?,
            Some(_) => self.cache.get_or_build(hash.clone(), || {
                self.base.validate(without_bom(&files.tokenizer))?;
                parse(&files.tokenizer)
            })?,
        };

        // A slow tokenizer saves no tokenizer.json, and lists its added tokens only here.
        let mut added = config.added_tokens_decoder.unwrap_or_default();
        added.retain(|_, token| tokenizer.token_to_id(&token.content).is_none());
        if let Some(longest) = added.values().map(|token| token.content.len()).max() {
            self.base.validate_string_length("tokenizer_config.json", longest)?;
            let hash = hash.clone().chain_update(&files.tokenizer_config);
            tokenizer =
                self.cache.get_or_build(hash, || extend(Tokenizer::clone(&tokenizer), added))?;
        }
        if config.split_special_tokens == Some(true) && !tokenizer.get_encode_special_tokens() {
            let hash = hash.chain_update(&files.tokenizer_config).chain_update("split");
            tokenizer = self.cache.get_or_build(hash, || {
                let mut splitting = Tokenizer::clone(&tokenizer);
                splitting.set_encode_special_tokens(true);
                anyhow::Ok(splitting)
            })?;
        }

        let special_tokens = special_tokens(&config.others);
        let mut eos_token_ids = files.eos_token_ids.clone();
        eos_token_ids
            .extend(special_tokens.get("eos_token").and_then(|eos| tokenizer.token_to_id(eos)));
        eos_token_ids.extend(base.iter().flat_map(|base| &base.eos_token_ids));
        eos_token_ids.retain(|id| *id < files.vocab_size);
        eos_token_ids.sort();
        eos_token_ids.dedup();
        let inherited = base.map(|base| &*base.chat_templates);
        let templates = ChatTemplates::read(
            &files,
            config.chat_template,
            special_tokens,
            inherited,
            &tokenizer,
        )?;
        let generation_config =
            GenerationConfig::read(&files, base.map(|base| &*base.generation_config));
        Ok(TextProcessor {
            vocab_size: files.vocab_size,
            tokenizer,
            eos_token_ids,
            chat_templates: Arc::new(templates),
            generation_config: Arc::new(generation_config),
            digest,
        })
    }
}

/// Adds the rest of `files` to `hash`, which already covers tokenizer.json.
fn digest(mut hash: Sha256, files: &proto::TokenizerFiles) -> Arc<str> {
    for file in [&files.tokenizer_config, &files.chat_template, &files.tool_use_template] {
        hash.update(Sha256::digest(file));
    }
    let ids = [&files.eos_token_ids, &files.suppress_token_ids, &files.begin_suppress_token_ids];
    let sampling_defaults = BTreeMap::from_iter(&files.sampling_defaults);
    hash.update(json!([files.vocab_size, ids, sampling_defaults]).to_string());
    hex(hash)
}

fn hex(hash: Sha256) -> Arc<str> {
    format!("{:x}", hash.finalize()).into()
}

fn parse(bytes: &[u8]) -> Result<Tokenizer> {
    let malformed = |error| anyhow!("tokenizer.json is malformed: {error}");
    let parsed = std::panic::catch_unwind(|| Tokenizer::from_bytes(without_bom(bytes)));
    let mut tokenizer =
        parsed.unwrap_or_else(|_| Err("its fields disagree".into())).map_err(malformed)?;
    // Padding and truncation are left over from training, and would silently change prompts.
    tokenizer.with_padding(None).with_truncation(None).map_err(malformed)?;
    // A grammar needs a table with a row for each id.
    let largest = tokenizer.get_vocab(true).into_values().max().unwrap_or(0);
    ensure!(largest < MAX_TOKEN_ID, "tokenizer.json has an id of {MAX_TOKEN_ID} or more");
    Ok(tokenizer)
}

/// Adds the tokens that only tokenizer_config.json lists.
fn extend(mut tokenizer: Tokenizer, added: BTreeMap<u32, ListedToken>) -> Result<Tokenizer> {
    let tokens = added.values().map(|listed| AddedToken {
        content: listed.content.clone(),
        special: listed.special,
        lstrip: listed.lstrip,
        rstrip: listed.rstrip,
        single_word: listed.single_word,
        normalized: listed.normalized.unwrap_or(!listed.special),
    });
    // Add them all at once, since each call rebuilds the matcher of every added token.
    tokenizer.add_tokens(tokens).map_err(|error| anyhow!(error))?;
    for (id, listed) in added {
        ensure!(
            tokenizer.token_to_id(&listed.content) == Some(id),
            "tokenizer_config.json adds token {id}, which does not follow the tokenizer's last"
        );
    }
    Ok(tokenizer)
}

#[test]
fn tokenizers_that_differ_in_their_added_tokens_share_one_vocabulary() {
    let files = |word: &str, added: &[&str]| {
        let token = |(id, content)| {
            json!({"id": id, "content": content, "special": true, "normalized": false,
                "single_word": false, "lstrip": false, "rstrip": false})
        };
        let added_tokens = Vec::from_iter((1..).zip(added).map(token));
        let model = json!({"type": "BPE", "vocab": {word: 0}, "merges": []});
        let tokenizer = json!({"model": model, "added_tokens": added_tokens}).to_string().into();
        proto::TokenizerFiles { tokenizer, vocab_size: 2, ..Default::default() }
    };
    let cache = TextProcessorCache::new(files("a", &[]), None).unwrap();
    let [one, two, other] = [("a", "<1>"), ("a", "<2>"), ("b", "<1>")]
        .map(|(word, added)| cache.for_adapter(files(word, &[added])).unwrap());
    let ids = |processor: &TextProcessor| {
        processor.tokenizer.encode("<1>a", false).unwrap().get_ids().to_vec()
    };
    assert_eq!([&one, &two, &other].map(ids), [vec![1, 0], vec![0], vec![1]]);
    let num_parts = |processor: &TextProcessor| processor.allocations(&cache.base).len();
    assert_eq!([&one, &two, &other].map(num_parts), [2, 2, 3]);
}
