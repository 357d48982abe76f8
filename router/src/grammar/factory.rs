//! What llguidance must know of a vocabulary. It is slow to build, so a few are kept.

use crate::chat::CALL_TAGS;
use crate::text::Vocabulary;
use anyhow::{Result, ensure};
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{ParserFactory, token_bytes_from_tokenizer_json};
use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};

/// Each takes about as much memory as a tokenizer.
const KEPT: usize = 8;

/// The most recently used first.
#[derive(Default)]
pub struct Factories(Mutex<VecDeque<(Vocabulary, Arc<ParserFactory>)>>);

impl Factories {
    pub fn get(&self, vocabulary: Vocabulary) -> Result<Arc<ParserFactory>> {
        let mut kept = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let index = kept.iter().position(|(other, _)| {
            Arc::ptr_eq(&other.tokenizer, &vocabulary.tokenizer)
                && (other.size, &other.eos_ids) == (vocabulary.size, &vocabulary.eos_ids)
        });
        let factory = match index.and_then(|index| kept.remove(index)) {
            Some((_, factory)) => factory,
            None => Arc::new(for_tokens(&tokens(&vocabulary)?)?),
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

fn tokens(Vocabulary { size, tokenizer, eos_ids, .. }: &Vocabulary) -> Result<TokEnv> {
    ensure!(!eos_ids.is_empty(), "the model has no end-of-sequence token");
    let mut bytes = token_bytes_from_tokenizer_json(&serde_json::to_value(&**tokenizer)?)?;
    bytes.resize(*size as usize, Vec::new());
    // The tags of a call stand for their text, even where they are special tokens.
    for tag in CALL_TAGS {
        if let Some(token) = tokenizer.token_to_id(tag).and_then(|id| bytes.get_mut(id as usize)) {
            *token = tag.into();
        }
    }
    // Even an ordinary token must not stand for text if it ends the output.
    for id in eos_ids {
        bytes[*id as usize] =
            [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<eos:{id}>").as_bytes()].concat();
    }
    let trie = TokTrie::from(&TokRxInfo::new(*size, eos_ids[0]), &bytes).with_eos_tokens(eos_ids);
    Ok(Arc::new(ApproximateTokEnv::new(trie)))
}
