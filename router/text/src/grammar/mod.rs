//! Structured output: which tokens a grammar allows next. llguidance does the parsing.

mod draft_matcher;
mod escapes;
mod factory;
mod lark;
mod schema;
mod trial_compilation;

pub use factory::ANY_TOKENS;
pub use lark::{GEMMA_QUOTE, Notation, XML_CLOSE, XML_END, XML_OPEN, is_bare_gemma_key, spaced};
pub use schema::{Object, ROOT, Schema, Shape, Shapes};
pub use trial_compilation::try_grammar;

use crate::tokenizer::TextProcessor;
use draft_matcher::DraftMatcher;
use factory::Factories;
use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use llguidance::toktrie::SimpleVob;
use llguidance::{Matcher, ParserFactory};
use lorabay_types::{Draft, Error, ErrorKind, Result, require, run_blocking};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore};

/// For threads that run grammars, as llguidance recurses along references.
pub const GRAMMAR_STACK_BYTES: usize = 32 << 20;
/// Of trials, and again of compilations. More would take the cores from the shard.
const AT_ONCE: usize = 2;
/// Leaves most of the blocking threads to tokenising.
const MASKS_AT_ONCE: usize = 4;
const REMEMBERED_TRIALS: usize = 100_000;

#[derive(Clone, Deserialize, Serialize)]
pub enum Grammar {
    Json(Value),
    Regex(String),
    Lark(String),
    /// Lark whose rules refer to other grammars as `@name`.
    Composite(String, Vec<(String, Grammar)>),
    /// Lark whose rules refer to the arguments for each schema as `arguments0` and so on.
    Calls {
        lark: String,
        notation: Notation,
        schemas: Vec<Arc<Schema>>,
    },
}

impl Grammar {
    pub fn choice(options: &[String]) -> Result<Self> {
        require!(!options.is_empty(), "a choice needs at least one option");
        let options: Vec<_> = options.iter().map(|option| literal(option)).collect();
        Ok(Self::Lark(format!("start: CHOICE\nCHOICE: {}", options.join(" | "))))
    }

    /// It can take any amount of time, until the grammar has passed its trial.
    fn for_llguidance(self) -> Result<TopLevelGrammar> {
        Ok(TopLevelGrammar { grammars: self.flatten("output")?, max_tokens: None })
    }

    /// This one first, and then its parts.
    fn flatten(self, name: &str) -> Result<Vec<GrammarWithLexer>> {
        let (own, parts) = match self {
            Self::Json(schema) => {
                (GrammarWithLexer::from_lark(lark::json(&Schema::new(schema, true))?), Vec::new())
            }
            Self::Regex(regex) => (GrammarWithLexer::from_regex(&regex), Vec::new()),
            Self::Lark(lark) => (GrammarWithLexer::from_lark(lark), Vec::new()),
            Self::Composite(lark, parts) => (GrammarWithLexer::from_lark(lark), parts),
            Self::Calls { lark, notation, schemas } => {
                let arguments = lark::arguments(notation, &schemas)?;
                (GrammarWithLexer::from_lark(format!("{lark}\n{arguments}")), Vec::new())
            }
        };
        let mut grammars = vec![GrammarWithLexer { name: Some(name.into()), ..own }];
        for (name, part) in parts {
            grammars.extend(part.flatten(&name)?);
        }
        Ok(grammars)
    }
}

/// Text as a part of a Lark rule.
pub fn literal(text: &str) -> String {
    // Lark takes JSON's strings, but not with a raw DEL.
    json!(text).to_string().replace('\x7f', r"\u007f")
}

/// A regex as a part of a Lark rule.
pub fn pattern(regex: &str) -> String {
    if regex.is_empty() { literal("") } else { format!("/{}/", regex.replace('/', r"\/")) }
}

/// A matcher for tests, whose tokens are single bytes.
#[cfg(test)]
pub fn byte_matcher(grammar: Grammar) -> Result<Matcher> {
    use llguidance::toktrie::ApproximateTokEnv;
    static FACTORY: std::sync::LazyLock<ParserFactory> = std::sync::LazyLock::new(|| {
        factory::for_tokens(&ApproximateTokEnv::single_byte_env()).unwrap()
    });
    start(&FACTORY, grammar).map(|(matcher, _)| matcher)
}

/// One output's position in its grammar.
#[derive(Clone)]
pub struct GrammarMatcher {
    matcher: Matcher,
    scout: DraftMatcher,
    /// The outputs of a request take turns, so that a slow grammar holds one thread only.
    turn: Arc<Semaphore>,
    threads: Arc<Semaphore>,
}

impl GrammarMatcher {
    /// Also returns the mask for the token after these, and the draft as the grammar amends it.
    pub async fn advance(
        mut self,
        tokens: Vec<u32>,
        draft: Draft,
    ) -> Result<(Self, Vec<u8>, Draft)> {
        let turns = (take_turn(&self.turn).await?, take_turn(&self.threads).await?);
        run_blocking(move || {
            let (_turns, began) = (turns, Instant::now());
            for token in tokens {
                self.matcher.consume_token(token).map_err(unenforceable)?;
                self.scout.follow(token);
            }
            let mask = self.matcher.compute_mask_or_eos().map_err(unenforceable)?;
            let (allowed, deadline) = (bytes(&mask), began + draft_matcher::TIMEOUT);
            let draft = self.scout.amend(&self.matcher, mask, draft, deadline);
            Ok((self, allowed, draft))
        })
        .await
    }
}

/// Also returns the mask for the first token.
fn start(factory: &ParserFactory, grammar: Grammar) -> Result<(Matcher, Vec<u8>)> {
    let mut matcher = Matcher::new(factory.create_parser(grammar.for_llguidance()?));
    // A warning means that a part of the schema would be ignored.
    match matcher.get_error().or_else(|| matcher.grammar_warnings().pop()) {
        Some(reason) => Err(unenforceable(reason)),
        None => {
            matcher.compute_mask_or_eos().map(|mask| (matcher, bytes(&mask))).map_err(unenforceable)
        }
    }
}

fn bytes(mask: &SimpleVob) -> Vec<u8> {
    mask.as_slice().iter().flat_map(|word| word.to_le_bytes()).collect()
}

async fn take_turn(turns: &Arc<Semaphore>) -> Result<OwnedSemaphorePermit> {
    turns.clone().acquire_owned().await.map_err(|_| Error::shutting_down())
}

pub struct GrammarCompiler {
    python: PathBuf,
    /// The verdicts of trials, by their grammars' hashes.
    verdicts: Mutex<HashMap<[u8; 32], Result<()>>>,
    trials: Arc<Semaphore>,
    compilations: Arc<Semaphore>,
    masks: Arc<Semaphore>,
    factories: Arc<Factories>,
}

impl GrammarCompiler {
    /// `markers` are the special tokens that a grammar may spell as text.
    pub fn new(python: PathBuf, markers: Vec<&'static str>) -> Self {
        let [trials, compilations, masks] =
            [AT_ONCE, AT_ONCE, MASKS_AT_ONCE].map(Semaphore::new).map(Arc::new);
        let factories = Arc::new(Factories::new(markers));
        Self { python, verdicts: Mutex::default(), trials, compilations, masks, factories }
    }

    /// Also returns the mask for the first token.
    pub async fn compile(
        &self,
        grammar: Grammar,
        vocabulary: TextProcessor,
    ) -> Result<(GrammarMatcher, Vec<u8>)> {
        self.try_once(&serde_json::to_vec(&grammar).map_err(unenforceable)?).await?;
        let turn = take_turn(&self.compilations).await?;
        let (factories, threads) = (self.factories.clone(), self.masks.clone());
        run_blocking(move || {
            let _turn = turn;
            let factory = factories.get(vocabulary).map_err(unenforceable)?;
            let (matcher, mask) = start(&factory, grammar)?;
            Ok((
                GrammarMatcher {
                    matcher,
                    scout: DraftMatcher::default(),
                    turn: Arc::new(Semaphore::new(1)),
                    threads,
                },
                mask,
            ))
        })
        .await
    }

    async fn try_once(&self, grammar: &[u8]) -> Result<()> {
        let hash: [u8; 32] = Sha256::digest(grammar).into();
        let known = async || self.verdicts.lock().await.get(&hash).cloned();
        if let Some(verdict) = known().await {
            return verdict;
        }
        let _turn = take_turn(&self.trials).await?;
        // Requests with one schema tend to come together.
        if let Some(verdict) = known().await {
            return verdict;
        }
        let verdict = trial_compilation::run(&self.python, grammar).await?;
        let mut verdicts = self.verdicts.lock().await;
        if verdicts.len() == REMEMBERED_TRIALS {
            verdicts.clear();
        }
        verdicts.entry(hash).or_insert(verdict).clone()
    }
}

fn unenforceable(reason: impl std::fmt::Display) -> Error {
    // It may quote the whole grammar.
    let reason: String =
        format!("{reason:#}").replace("\n<non-verbose/>", "").chars().take(500).collect();
    ErrorKind::InvalidRequest.error(format!("the schema or grammar cannot be enforced: {reason}"))
}
