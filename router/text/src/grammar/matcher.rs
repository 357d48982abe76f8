//! Compiles grammars into matchers, and computes each sequence's token bitmasks.
//!
//! All of this runs on blocking threads, never on the thread that drives the steps. After each
//! token of a constrained sequence, the driver calls [`GrammarMatcher::advance`], and sends the
//! bitmask to the shard with the next step. A step waits up to 2 ms for bitmasks. A sequence whose
//! bitmask takes longer skips steps until it is ready, and so delays no other sequence.

use super::compile_check::CompileChecker;
use super::draft_matcher::{self, DraftMatcher};
use super::factory::FactoryCache;
use super::{Grammar, bitmask_bytes, new_matcher, unenforceable};
use crate::sandbox::SandboxPool;
use crate::tokenizer::TextProcessor;
use llguidance::Matcher;
use lorabay_types::{Draft, Error, Result, run_blocking};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// More would take the cores from the shard.
const MAX_CONCURRENT_COMPILATIONS: usize = 2;
/// This leaves most of the blocking threads to tokenization.
const MAX_CONCURRENT_BITMASKS: usize = 4;

pub struct GrammarCompiler {
    compile_checker: CompileChecker,
    factories: Arc<FactoryCache>,
    compilation_permits: Arc<Semaphore>,
    bitmask_permits: Arc<Semaphore>,
}

impl GrammarCompiler {
    /// Creates a compiler. `markers` are the special tokens that a grammar may spell as text.
    pub fn new(python: PathBuf, markers: Vec<&'static str>) -> Self {
        Self {
            compile_checker: CompileChecker::new(SandboxPool::shared(python)),
            factories: Arc::new(FactoryCache::new(markers)),
            compilation_permits: Arc::new(Semaphore::new(MAX_CONCURRENT_COMPILATIONS)),
            bitmask_permits: Arc::new(Semaphore::new(MAX_CONCURRENT_BITMASKS)),
        }
    }

    /// Compiles a grammar for a tokenizer. Returns its matcher and the first token's bitmask.
    pub async fn compile(
        &self,
        grammar: Grammar,
        text_processor: TextProcessor,
    ) -> Result<(GrammarMatcher, Vec<u8>)> {
        self.compile_checker.check(&serde_json::to_vec(&grammar).map_err(unenforceable)?).await?;
        let permit = acquire(&self.compilation_permits).await?;
        let factories = self.factories.clone();
        let bitmask_permits = self.bitmask_permits.clone();
        run_blocking(move || {
            let _permit = permit;
            let factory = factories.get(text_processor).map_err(unenforceable)?;
            let (matcher, bitmask) = new_matcher(&factory, grammar)?;
            let matcher = GrammarMatcher {
                matcher,
                draft_matcher: DraftMatcher::default(),
                request_permit: Arc::new(Semaphore::new(1)),
                bitmask_permits,
            };
            Ok((matcher, bitmask))
        })
        .await
    }
}

/// Tracks one sequence's position in its grammar.
#[derive(Clone)]
pub struct GrammarMatcher {
    matcher: Matcher,
    draft_matcher: DraftMatcher,
    /// The sequences of a request share this, so that a slow grammar occupies only one thread.
    request_permit: Arc<Semaphore>,
    bitmask_permits: Arc<Semaphore>,
}

impl GrammarMatcher {
    /// Consumes `tokens`. Returns the matcher, the next token's bitmask, and the draft as the
    /// grammar constrains it.
    pub async fn advance(
        mut self,
        tokens: Vec<u32>,
        draft: Draft,
    ) -> Result<(Self, Vec<u8>, Draft)> {
        let request_permit = acquire(&self.request_permit).await?;
        let bitmask_permit = acquire(&self.bitmask_permits).await?;
        run_blocking(move || {
            let _permits = (request_permit, bitmask_permit);
            let deadline = Instant::now() + draft_matcher::TIMEOUT;
            for token in tokens {
                self.matcher.consume_token(token).map_err(unenforceable)?;
                self.draft_matcher.consume_token(token);
            }
            let bitmask = self.matcher.compute_mask_or_eos().map_err(unenforceable)?;
            let bytes = bitmask_bytes(&bitmask);
            let draft = self.draft_matcher.constrain(&self.matcher, bitmask, draft, deadline);
            Ok((self, bytes, draft))
        })
        .await
    }
}

async fn acquire(semaphore: &Arc<Semaphore>) -> Result<OwnedSemaphorePermit> {
    semaphore.clone().acquire_owned().await.map_err(|_| Error::shutting_down())
}
