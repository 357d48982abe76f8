//! Structured output: which tokens a grammar allows next. llguidance does the parsing.

mod factory;
mod trial;

pub use trial::try_grammar;

use crate::error::{Error, Kind, Result, require};
use crate::off_thread;
use crate::text::Vocabulary;
use factory::Factories;
use llguidance::api::TopLevelGrammar;
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;
use tokio::sync::{Mutex, Semaphore};

/// For threads that run grammars, as llguidance recurses along references.
pub const STACK_BYTES: usize = 32 << 20;
/// Of trials, and again of compilations. More would take the cores from the shard.
const AT_ONCE: usize = 2;
const REMEMBERED_TRIALS: usize = 100_000;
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
    fn new(factory: &ParserFactory, grammar: TopLevelGrammar) -> Result<(Self, Vec<u8>)> {
        let mut matcher = Matcher::new(factory.create_parser(grammar));
        // A warning means that a part of the schema would be ignored.
        match matcher.get_error().or_else(|| matcher.grammar_warnings().pop()) {
            Some(reason) => Err(unenforceable(reason)),
            None => Self(matcher).with_mask(),
        }
    }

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
    python: PathBuf,
    /// The hashes of grammars that have passed their trial.
    passed: Mutex<HashSet<[u8; 32]>>,
    trials: Semaphore,
    turns: Arc<Semaphore>,
    factories: Arc<Factories>,
}

impl Compiler {
    pub fn new(python: PathBuf) -> Self {
        let (trials, turns) = (Semaphore::new(AT_ONCE), Arc::new(Semaphore::new(AT_ONCE)));
        Self { python, passed: Mutex::default(), trials, turns, factories: Arc::default() }
    }

    /// Also returns the mask for the first token.
    pub async fn compile(
        &self,
        grammar: Grammar,
        vocabulary: Vocabulary,
    ) -> Result<(Guide, Vec<u8>)> {
        let grammar = match grammar {
            Grammar::Json(schema) => TopLevelGrammar::from_json_schema(with_options(schema)?),
            Grammar::Regex(regex) => TopLevelGrammar::from_regex(&regex),
            Grammar::Lark(lark) => TopLevelGrammar::from_lark(lark),
        };
        self.try_once(&serde_json::to_vec(&grammar).map_err(unenforceable)?).await?;
        let turn = self.turns.clone().acquire_owned().await.map_err(|_| Error::stopping())?;
        let factories = self.factories.clone();
        off_thread(move || {
            let _turn = turn;
            Guide::new(&*factories.get(vocabulary).map_err(unenforceable)?, grammar)
        })
        .await
    }

    async fn try_once(&self, grammar: &[u8]) -> Result<()> {
        let hash: [u8; 32] = Sha256::digest(grammar).into();
        let has_passed = async || self.passed.lock().await.contains(&hash);
        if has_passed().await {
            return Ok(());
        }
        let _turn = self.trials.acquire().await.map_err(|_| Error::stopping())?;
        // Requests with one schema tend to come together.
        if !has_passed().await {
            trial::run(&self.python, grammar).await?;
            let mut passed = self.passed.lock().await;
            if passed.len() == REMEMBERED_TRIALS {
                passed.clear();
            }
            passed.insert(hash);
        }
        Ok(())
    }
}

fn unenforceable(reason: impl std::fmt::Display) -> Error {
    // It may quote the whole grammar.
    let reason: String =
        format!("{reason:#}").replace("\n<non-verbose/>", "").chars().take(500).collect();
    Kind::Invalid.error(format!("the schema or grammar cannot be enforced: {reason}"))
}
