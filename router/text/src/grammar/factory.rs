//! Builds llguidance's parser factory for a tokenizer. That is slow, so a few factories are cached.

use super::unenforceable;
use crate::tokenizer::{TextProcessor, TokenBytes};
use anyhow::{Result, ensure};
use llguidance::ParserFactory;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use lorabay_types::TenantId;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

/// Each factory takes about as much memory as a tokenizer.
const MAX_CACHED_FACTORIES: usize = 8;
/// Stands for a special token. UTF-8 has no such byte, so only [`ANY_TOKENS`] allows it.
const SPECIAL: u8 = 0xfe;
/// The Lark regex for unconstrained output. It needs llguidance's `allow_invalid_utf8`.
pub const ANY_TOKENS: &str = r"/[\x00-\xFE]*/";

pub struct FactoryCache {
    /// The special tokens that stand for their text.
    markers: Vec<&'static str>,
    /// The most recently used comes last.
    entries: Mutex<Vec<Entry>>,
}

struct Entry {
    /// The tenant that used it last.
    tenant: TenantId,
    text_processor: TextProcessor,
    /// This is built outside the cache's lock, so that only its own users wait for it.
    factory: Arc<OnceLock<lorabay_types::Result<Arc<ParserFactory>>>>,
}

impl FactoryCache {
    pub fn new(markers: Vec<&'static str>) -> Self {
        Self { markers, entries: Mutex::default() }
    }

    pub fn get(
        &self,
        tenant: TenantId,
        text_processor: TextProcessor,
    ) -> lorabay_types::Result<Arc<ParserFactory>> {
        let mut entries = self.entries.lock().unwrap_or_else(PoisonError::into_inner);
        let index = entries.iter().position(|Entry { text_processor: candidate, .. }| {
            Arc::ptr_eq(&candidate.tokenizer, &text_processor.tokenizer)
                && candidate.vocab_size == text_processor.vocab_size
                && candidate.eos_token_ids == text_processor.eos_token_ids
        });
        let factory = index.map(|index| entries.remove(index).factory).unwrap_or_default();
        entries.push(Entry {
            tenant,
            text_processor: text_processor.clone(),
            factory: factory.clone(),
        });
        let evicted = next_to_evict(&entries).map(|index| entries.remove(index));
        drop((entries, evicted));
        let build = || for_tokens(&token_env(&text_processor, &self.markers)?);
        factory.get_or_init(|| build().map(Arc::new).map_err(unenforceable)).clone()
    }
}

/// If the cache is overfull, returns the least recently used entry of the tenant that has the most.
fn next_to_evict(entries: &[Entry]) -> Option<usize> {
    let count = |tenant| entries.iter().filter(|entry| entry.tenant == tenant).count();
    let indices = (0..entries.len()).filter(|_| entries.len() > MAX_CACHED_FACTORIES);
    indices.rev().max_by_key(|index| count(entries[*index].tenant))
}

pub fn for_tokens(tokens: &TokEnv) -> Result<ParserFactory> {
    let mut factory = ParserFactory::new_simple(tokens)?;
    factory.quiet().limits_mut().verbose_errors = false;
    Ok(factory)
}

/// Builds the token trie, in which each token has the bytes that a grammar sees.
fn token_env(text_processor: &TextProcessor, markers: &[&str]) -> Result<TokEnv> {
    let TextProcessor { vocab_size, tokenizer, eos_token_ids, .. } = text_processor;
    ensure!(!eos_token_ids.is_empty(), "the model has no end-of-sequence token");
    let token_bytes = TokenBytes::new(tokenizer.clone());
    let markers: Vec<_> = markers.iter().filter_map(|text| tokenizer.token_to_id(text)).collect();
    let bytes_of = |id| match token_bytes.is_special(id) && !markers.contains(&id) {
        true => vec![SPECIAL],
        false => token_bytes.bytes(id, false),
    };
    let mut bytes: Vec<_> = (0..*vocab_size).map(bytes_of).collect();
    ensure!(
        bytes.iter().any(|token| matches!(token[..], [0x80..=0xbf])),
        "the tokenizer is neither byte-level nor has a byte fallback"
    );
    // Even an ordinary token must not stand for text if it ends the output.
    for id in eos_token_ids {
        bytes[*id as usize] =
            [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<eos:{id}>").as_bytes()].concat();
    }
    let trie = TokTrie::from(&TokRxInfo::new(*vocab_size, eos_token_ids[0]), &bytes)
        .with_eos_tokens(eos_token_ids);
    Ok(Arc::new(ApproximateTokEnv::new(trie)))
}
