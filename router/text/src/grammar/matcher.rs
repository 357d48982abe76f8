//! Compiles grammars into matchers, and computes each sequence's token bitmasks.
//!
//! All of this runs on blocking threads, never on the thread that drives the steps. After each
//! token of a constrained sequence, the driver calls [`GrammarMatcher::advance`], and sends the
//! bitmask to the shard with the next step, or after it if that is already in flight. The driver
//! waits up to 2 ms for bitmasks. A sequence whose bitmask takes longer skips steps until it is
//! ready, and so delays no other sequence.

use super::compile_check::{CompileChecker, SerializedGrammar};
use super::draft_matcher::{self, DraftMatcher};
use super::factory::FactoryCache;
use super::{Grammar, bitmask_bytes, new_matcher, unenforceable};
use crate::sandbox::SandboxPool;
use crate::tokenizer::TextProcessor;
use llguidance::Matcher;
use lorabay_types::{Draft, Requester, Result, Work};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;
use tokio::sync::Mutex;

pub struct GrammarCompiler {
    compile_checker: CompileChecker,
    factories: Arc<FactoryCache>,
}

impl GrammarCompiler {
    /// Creates a compiler. `markers` are the special tokens that a grammar may spell as text.
    pub fn new(python: PathBuf, markers: Vec<&'static str>) -> Self {
        Self {
            compile_checker: CompileChecker::new(SandboxPool::shared(python)),
            factories: Arc::new(FactoryCache::new(markers)),
        }
    }

    /// Compiles the grammar that `write` returns, for a tokenizer. Returns its matcher and the
    /// first token's bitmask.
    pub async fn compile(
        &self,
        requester: Requester,
        write: impl FnOnce() -> Result<Grammar> + Send + 'static,
        text_processor: TextProcessor,
    ) -> Result<(GrammarMatcher, Vec<u8>)> {
        let serialize =
            || write().and_then(|grammar| Ok((SerializedGrammar::new(&grammar)?, grammar)));
        let (serialized, grammar) = Work::Grammar.run(requester, serialize).await?;
        let check_permit = self.compile_checker.check(requester, serialized).await?;
        let factories = self.factories.clone();
        let compile = move || {
            let _check_permit = check_permit;
            let factory = factories.get(requester.share.tenant, text_processor)?;
            let (matcher, bitmask) = new_matcher(&factory, grammar)?;
            let matcher = GrammarMatcher {
                matcher,
                draft_matcher: DraftMatcher::default(),
                requester,
                request_lock: Arc::default(),
            };
            Ok((matcher, bitmask))
        };
        Work::Grammar.run(requester, compile).await
    }
}

/// Tracks one sequence's position in its grammar.
#[derive(Clone)]
pub struct GrammarMatcher {
    matcher: Matcher,
    draft_matcher: DraftMatcher,
    /// The sequences of a request share this, so that a slow grammar occupies only one thread.
    request_lock: Arc<Mutex<()>>,
    requester: Requester,
}

impl GrammarMatcher {
    /// Consumes `tokens`. Returns the matcher, the next token's bitmask, and the draft as the
    /// grammar constrains it.
    pub async fn advance(
        mut self,
        tokens: Vec<u32>,
        draft: Draft,
    ) -> Result<(Self, Vec<u8>, Draft)> {
        let request_guard = self.request_lock.clone().lock_owned().await;
        let permit = Work::Bitmask.acquire(self.requester).await;
        permit
            .run(move || {
                let _request_guard = request_guard;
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
