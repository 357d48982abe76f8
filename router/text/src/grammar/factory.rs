//! What llguidance must know of a vocabulary. It is slow to build, so a few are kept.

use crate::tokenizer::{TextProcessor, TokenBytes};
use anyhow::{Result, ensure};
use llguidance::ParserFactory;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};

/// Each takes about as much memory as a tokenizer.
const KEPT: usize = 8;
/// Stands for a special token. UTF-8 has no such byte, so only [`ANY_TOKENS`] allows it.
const SPECIAL: u8 = 0xfe;
/// Lark for an output that is left free. It needs llguidance's `allow_invalid_utf8`.
pub const ANY_TOKENS: &str = r"/[\x00-\xFE]*/";

pub struct FactoryCache {
    /// The special tokens that stand for their text.
    markers: Vec<&'static str>,
    /// The most recently used first.
    kept: Mutex<VecDeque<(TextProcessor, Arc<ParserFactory>)>>,
}

impl FactoryCache {
    pub fn new(markers: Vec<&'static str>) -> Self {
        Self { markers, kept: Mutex::default() }
    }

    pub fn get(&self, vocabulary: TextProcessor) -> Result<Arc<ParserFactory>> {
        let mut kept = self.kept.lock().unwrap_or_else(PoisonError::into_inner);
        let index = kept.iter().position(|(other, _)| {
            Arc::ptr_eq(&other.tokenizer, &vocabulary.tokenizer)
                && (other.vocab_size, &other.eos_token_ids)
                    == (vocabulary.vocab_size, &vocabulary.eos_token_ids)
        });
        let factory = match index.and_then(|index| kept.remove(index)) {
            Some((_, factory)) => factory,
            None => Arc::new(for_tokens(&tokens(&vocabulary, &self.markers)?)?),
        };
        kept.push_front((vocabulary, factory.clone()));
        kept.truncate(KEPT);
        Ok(factory)
    }
}

pub fn for_tokens(tokens: &TokEnv) -> Result<ParserFactory> {
    let mut factory = ParserFactory::new_simple(tokens)?;
    factory.quiet().limits_mut().verbose_errors = false;
    Ok(factory)
}

fn tokens(vocabulary: &TextProcessor, markers: &[&str]) -> Result<TokEnv> {
    let TextProcessor { vocab_size: size, tokenizer, eos_token_ids: eos_ids, .. } = vocabulary;
    ensure!(!eos_ids.is_empty(), "the model has no end-of-sequence token");
    let spelling = TokenBytes::new(tokenizer.clone());
    let markers: Vec<_> = markers.iter().filter_map(|text| tokenizer.token_to_id(text)).collect();
    let spell = |id| match spelling.is_special(id) && !markers.contains(&id) {
        true => vec![SPECIAL],
        false => spelling.bytes(id, false),
    };
    let mut bytes: Vec<_> = (0..*size).map(spell).collect();
    ensure!(
        bytes.iter().any(|token| matches!(token[..], [0x80..=0xbf])),
        "the tokenizer is neither byte-level nor has a byte fallback"
    );
    // Even an ordinary token must not stand for text if it ends the output.
    for id in eos_ids {
        bytes[*id as usize] =
            [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<eos:{id}>").as_bytes()].concat();
    }
    let trie = TokTrie::from(&TokRxInfo::new(*size, eos_ids[0]), &bytes).with_eos_tokens(eos_ids);
    Ok(Arc::new(ApproximateTokEnv::new(trie)))
}
