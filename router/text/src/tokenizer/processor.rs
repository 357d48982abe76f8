//! The tokenizers of the base model and of adapters.

use super::generation_config::GenerationConfig;
use super::templates::ChatTemplates;
use super::validation::Outline;
use anyhow::{Context, Result, anyhow, ensure};
use lorabay_types::{proto, require, without_bom};
use prost::Message;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use tokenizers::{AddedToken, Tokenizer};

const MAX_TOKEN_ID: u32 = 1 << 22;

#[derive(Clone)]
pub struct TextProcessor {
    /// The rows of the embedding. A tokenizer may know more tokens, or fewer.
    pub vocab_size: u32,
    pub tokenizer: Arc<Tokenizer>,
    pub eos_token_ids: Vec<u32>,
    pub chat_templates: Arc<ChatTemplates>,
    pub generation_config: Arc<GenerationConfig>,
    /// Of the files that it was read from. For an adapter, those are only its own.
    pub digest: Arc<str>,
}

impl TextProcessor {
    /// `place` is where the request has the ids.
    pub fn check_token_ids<'a>(
        &self,
        place: &str,
        ids: impl IntoIterator<Item = &'a u32>,
    ) -> lorabay_types::Result<()> {
        let (largest, size) = (ids.into_iter().max().unwrap_or(&0), self.vocab_size);
        require!(*largest < size, "token {largest} in {place} is outside the vocabulary of {size}");
        Ok(())
    }

    /// Where these tokens too end an output, if it has them.
    pub fn with_eos_tokens(mut self, tokens: &[&str]) -> Self {
        for id in tokens.iter().filter_map(|token| self.tokenizer.token_to_id(token)) {
            if id < self.vocab_size && !self.eos_token_ids.contains(&id) {
                self.eos_token_ids.push(id);
            }
        }
        self
    }

    /// For a merge: the tokenizer that the members agree on, all their end-of-sequence ids and
    /// suppressed tokens, and the first one's chat template.
    pub fn for_merge<'a>(mut members: impl Iterator<Item = &'a TextProcessor>) -> Option<Self> {
        let first = members.next()?.clone();
        members.try_fold(first, |mut common, member| {
            let added =
                |vocabulary: &Self| vocabulary.tokenizer.get_added_vocabulary().get_vocab().clone();
            common.eos_token_ids.extend(&member.eos_token_ids);
            Arc::make_mut(&mut common.generation_config).add_member(&member.generation_config);
            let digests = Sha256::new_with_prefix(&*common.digest).chain_update(&*member.digest);
            common.digest = hex(digests);
            (common.vocab_size == member.vocab_size && added(&common) == added(member))
                .then_some(common)
        })
    }
}

/// Takes two encoded `TokenizerFiles` messages.
pub fn validate_adapter_tokenizer(base: &[u8], adapter: &[u8]) -> Result<()> {
    TextProcessorCache::new(Message::decode(base)?, None)?
        .for_adapter(Message::decode(adapter)?)
        .map(drop)
}

#[derive(Default, Deserialize)]
struct TokenizerConfig {
    added_tokens_decoder: Option<BTreeMap<u32, ListedToken>>,
    chat_template: Option<Value>,
    /// Special tokens in a text are then text like any other.
    split_special_tokens: Option<bool>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

/// `eos_token` and the like. Each is the text, or an object with it as `content`.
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
    tokenizers: Tokenizers,
}

impl TextProcessorCache {
    /// `chat_template` is the operator's, in place of the model's.
    pub fn new(files: proto::TokenizerFiles, chat_template: Option<&str>) -> Result<Self> {
        let outline = Outline::read(without_bom(&files.tokenizer))?;
        let tokenizers = Tokenizers { base: outline, known: Mutex::default() };
        let mut base = tokenizers.read(files, None)?;
        if let Some(source) = chat_template {
            base.chat_templates =
                Arc::new(base.chat_templates.replaced_by(source, &base.tokenizer)?);
        }
        Ok(Self { base, tokenizers })
    }

    /// Slow where the tokenizer is new.
    pub fn for_adapter(&self, files: proto::TokenizerFiles) -> Result<TextProcessor> {
        self.tokenizers.read(files, Some(&self.base))
    }
}

struct Tokenizers {
    base: Outline,
    /// Trainers save the same tokenizer beside every adapter, so each is kept once, by its hash.
    known: Mutex<HashMap<[u8; 32], Weak<Tokenizer>>>,
}

impl Tokenizers {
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
            None => self.shared(hash.clone(), || parse(&files.tokenizer))?,
            Some(_) => self.shared(hash.clone(), || {
                self.base.screen(without_bom(&files.tokenizer))?;
                parse(&files.tokenizer)
            })?,
        };

        // A slow tokenizer saves no tokenizer.json, and lists its added tokens only here.
        let mut added = config.added_tokens_decoder.unwrap_or_default();
        added.retain(|_, token| tokenizer.token_to_id(&token.content).is_none());
        if let Some(longest) = added.values().map(|token| token.content.len()).max() {
            self.base.screen_strings("tokenizer_config.json", longest)?;
            let hash = hash.clone().chain_update(&files.tokenizer_config);
            tokenizer = self.shared(hash, || extend(Tokenizer::clone(&tokenizer), added))?;
        }
        if config.split_special_tokens == Some(true) && !tokenizer.get_encode_special_tokens() {
            let hash = hash.chain_update(&files.tokenizer_config).chain_update("split");
            tokenizer = self.shared(hash, || {
                let mut splitting = Tokenizer::clone(&tokenizer);
                splitting.set_encode_special_tokens(true);
                Ok(splitting)
            })?;
        }

        let special_tokens = special_tokens(&config.others);
        let mut eos_ids = files.eos_token_ids.clone();
        eos_ids.extend(special_tokens.get("eos_token").and_then(|eos| tokenizer.token_to_id(eos)));
        eos_ids.extend(base.iter().flat_map(|base| &base.eos_token_ids));
        eos_ids.retain(|id| *id < files.vocab_size);
        eos_ids.sort();
        eos_ids.dedup();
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
            eos_token_ids: eos_ids,
            chat_templates: Arc::new(templates),
            generation_config: Arc::new(generation_config),
            digest,
        })
    }

    fn shared(
        &self,
        hash: Sha256,
        make: impl FnOnce() -> Result<Tokenizer>,
    ) -> Result<Arc<Tokenizer>> {
        let known = || self.known.lock().unwrap_or_else(PoisonError::into_inner);
        let hash = hash.finalize().into();
        if let Some(tokenizer) = known().get(&hash).and_then(Weak::upgrade) {
            return Ok(tokenizer);
        }
        let made = Arc::new(make()?);
        let mut known = known();
        known.retain(|_, tokenizer| tokenizer.strong_count() > 0);
        Ok(known.entry(hash).or_insert_with(|| Arc::downgrade(&made)).upgrade().unwrap_or(made))
    }
}

/// Completes `hash`, which has had the tokenizer.json, with all else in `files`.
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
    // These are left over from training, and would silently cut or pad prompts.
    tokenizer.with_padding(None).with_truncation(None).map_err(malformed)?;
    // A grammar needs a table with a row for each id.
    let largest = tokenizer.get_vocab(true).into_values().max().unwrap_or(0);
    ensure!(largest < MAX_TOKEN_ID, "tokenizer.json has an id of {MAX_TOKEN_ID} or more");
    Ok(tokenizer)
}

fn extend(mut tokenizer: Tokenizer, added: BTreeMap<u32, ListedToken>) -> Result<Tokenizer> {
    let tokens = added.values().map(|listed| AddedToken {
        content: listed.content.clone(),
        special: listed.special,
        lstrip: listed.lstrip,
        rstrip: listed.rstrip,
        single_word: listed.single_word,
        normalized: listed.normalized.unwrap_or(!listed.special),
    });
    // All at once, as each call rebuilds the matcher of every added token.
    tokenizer.add_tokens(tokens).map_err(|error| anyhow!(error))?;
    for (id, listed) in added {
        ensure!(
            tokenizer.token_to_id(&listed.content) == Some(id),
            "tokenizer_config.json adds token {id}, which does not follow the tokenizer's last"
        );
    }
    Ok(tokenizer)
}
