//! Structured output: which tokens a grammar allows next. llguidance does the parsing.

use crate::chat::CALL_TAGS;
use crate::error::{Error, Kind, Result, require};
use crate::off_thread;
use crate::text::Vocabulary;
use anyhow::ensure;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory, token_bytes_from_tokenizer_json};
use serde_json::{Value, json};
use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};
use tokio::sync::Semaphore;

const MAX_BYTES: usize = 512 << 10;
/// For threads that run grammars. llguidance recurses along references, so the depth grows with a
/// grammar's size. Only what is touched takes memory.
pub const STACK_BYTES: usize = 512 * MAX_BYTES;
/// More would take the threads that tokenise and compute masks for other requests.
const COMPILING_AT_ONCE: usize = 2;
/// Each takes about as much memory as a tokenizer.
const KEPT_VOCABULARIES: usize = 8;
/// Without a bound, a weak model can write blanks until it runs out of tokens.
const WHITESPACE: &str = r"[ \n]|\n[ \t]{1,32}";

pub enum Grammar {
    Json(Value),
    Regex(String),
    Lark(String),
}

impl Grammar {
    pub fn choice(options: &[String]) -> Result<Self> {
        require!(!options.is_empty(), "a choice needs at least one option");
        let options: Vec<_> = options.iter().map(|option| literal(option)).collect();
        Ok(Self::Lark(format!("start: CHOICE\nCHOICE: {}", options.join(" | "))))
    }
}

/// Text as a part of a Lark rule.
pub fn literal(text: &str) -> String {
    json!(text).to_string()
}

/// A JSON schema as a part of a Lark rule.
pub fn embedded(schema: Value) -> Result<String> {
    Ok(format!("%json {}", with_options(schema)?))
}

/// This replaces any options of the caller's, some of which would let invalid output pass.
fn with_options(schema: Value) -> Result<Value> {
    let mut schema = if schema == true { json!({}) } else { schema };
    require!(schema.is_object(), "a JSON schema must be an object");
    schema["x-guidance"] = json!({"whitespace_pattern": WHITESPACE});
    Ok(schema)
}

/// One output's position in its grammar.
#[derive(Clone)]
pub struct Guide(Matcher);

impl Guide {
    /// Also returns the mask for the token after this one.
    pub fn follow(mut self, token: u32) -> Result<(Self, Vec<u8>)> {
        self.0.consume_token(token).map_err(unenforceable)?;
        self.with_mask()
    }

    fn with_mask(mut self) -> Result<(Self, Vec<u8>)> {
        let mask = self.0.compute_mask_or_eos().map_err(unenforceable)?;
        let bytes = mask.as_slice().iter().flat_map(|word| word.to_le_bytes()).collect();
        Ok((self, bytes))
    }
}

pub struct Compiler {
    turns: Arc<Semaphore>,
    /// The most recently used first.
    factories: Mutex<VecDeque<(Vocabulary, Arc<ParserFactory>)>>,
}

impl Default for Compiler {
    fn default() -> Self {
        Self { turns: Arc::new(Semaphore::new(COMPILING_AT_ONCE)), factories: Mutex::default() }
    }
}

impl Compiler {
    /// Also returns the mask for the first token.
    pub async fn compile(
        self: Arc<Self>,
        grammar: Grammar,
        vocabulary: Vocabulary,
    ) -> Result<(Guide, Vec<u8>)> {
        let size = match &grammar {
            Grammar::Json(schema) => schema.to_string().len(),
            Grammar::Regex(text) | Grammar::Lark(text) => text.len(),
        };
        require!(
            size <= MAX_BYTES,
            "the schema, grammar or tools exceed the limit of {MAX_BYTES} bytes"
        );
        let grammar = match grammar {
            Grammar::Json(schema) => TopLevelGrammar::from_json_schema(with_options(schema)?),
            Grammar::Regex(regex) => TopLevelGrammar::from_regex(&regex),
            Grammar::Lark(lark) => TopLevelGrammar::from_lark(lark),
        };
        let turn = self.turns.clone().acquire_owned().await.map_err(|_| Error::stopping())?;
        off_thread(move || {
            let _turn = turn;
            let factory = self.factory(vocabulary).map_err(unenforceable)?;
            let mut matcher = Matcher::new(factory.create_parser(grammar));
            // A warning means that a part of the schema would be ignored.
            match matcher.get_error().or_else(|| matcher.grammar_warnings().pop()) {
                Some(reason) => Err(unenforceable(reason)),
                None => Guide(matcher).with_mask(),
            }
        })
        .await
    }

    fn factory(&self, vocabulary: Vocabulary) -> anyhow::Result<Arc<ParserFactory>> {
        let mut kept = self.factories.lock().unwrap_or_else(PoisonError::into_inner);
        let index = kept.iter().position(|(other, _)| {
            Arc::ptr_eq(&other.tokenizer, &vocabulary.tokenizer)
                && (other.size, &other.eos_ids) == (vocabulary.size, &vocabulary.eos_ids)
        });
        let factory = match index.and_then(|index| kept.remove(index)) {
            Some((_, factory)) => factory,
            None => Arc::new(new_factory(&vocabulary)?),
        };
        kept.push_front((vocabulary, factory.clone()));
        kept.truncate(KEPT_VOCABULARIES);
        Ok(factory)
    }
}

fn new_factory(
    Vocabulary { size, tokenizer, eos_ids, .. }: &Vocabulary,
) -> anyhow::Result<ParserFactory> {
    ensure!(!eos_ids.is_empty(), "the model has no end-of-sequence token");
    let mut tokens = token_bytes_from_tokenizer_json(&serde_json::to_value(&**tokenizer)?)?;
    tokens.resize(*size as usize, Vec::new());
    for tag in CALL_TAGS {
        if let Some(token) = tokenizer.token_to_id(tag).and_then(|id| tokens.get_mut(id as usize)) {
            *token = tag.into();
        }
    }
    // Even an ordinary token must not stand for text if it ends the output.
    for id in eos_ids {
        tokens[*id as usize] =
            [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<eos:{id}>").as_bytes()].concat();
    }
    let trie = TokTrie::from(&TokRxInfo::new(*size, eos_ids[0]), &tokens).with_eos_tokens(eos_ids);
    let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
    let mut factory = ParserFactory::new_simple(&environment)?;
    factory.quiet().limits_mut().verbose_errors = false;
    Ok(factory)
}

fn unenforceable(reason: impl std::fmt::Display) -> Error {
    // It may quote the whole grammar.
    let reason: String = format!("{reason:#}").chars().take(500).collect();
    Kind::Invalid.error(format!("the schema or grammar cannot be enforced: {reason}"))
}
