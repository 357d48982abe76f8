//! Compiles each new grammar in a sandboxed process before the router compiles it itself.
//!
//! A short grammar can take llguidance any amount of time, memory or stack, and llguidance's own
//! limits bound none of these. The outcome of each check is cached by the grammar's hash.

use super::{GRAMMAR_STACK_BYTES, Grammar, factory, new_matcher, unenforceable};
use crate::sandbox::{self, SandboxError, SandboxPool};
use llguidance::toktrie::ApproximateTokEnv;
use lorabay_types::fair::Permit;
use lorabay_types::{Error, ErrorKind, Requester, Result, Work};
use sha2::{Digest, Sha256};
use std::collections::HashMap;
use std::sync::Arc;
use tokio::sync::Mutex;

const MAX_CACHED_OUTCOMES: usize = 100_000;

type GrammarHash = [u8; 32];

/// A grammar in the form in which it is checked. Making this reads the whole grammar.
pub struct SerializedGrammar {
    json: Vec<u8>,
    hash: GrammarHash,
}

impl SerializedGrammar {
    pub fn new(grammar: &Grammar) -> Result<Self> {
        let json = serde_json::to_vec(grammar).map_err(unenforceable)?;
        Ok(Self { hash: Sha256::digest(&json).into(), json })
    }
}

pub struct CompileChecker {
    sandboxes: Arc<SandboxPool>,
    outcomes: Mutex<HashMap<GrammarHash, Result<()>>>,
}

impl CompileChecker {
    pub fn new(sandboxes: Arc<SandboxPool>) -> Self {
        Self { sandboxes, outcomes: Mutex::default() }
    }

    /// Checks that a grammar compiles within the sandbox's limits.
    ///
    /// For a new grammar it returns the check's permit, to be held until the router has compiled it
    /// too. A flood would otherwise keep the threads of both stages busy, and slow the steps.
    pub async fn check(
        &self,
        requester: Requester,
        grammar: SerializedGrammar,
    ) -> Result<Option<Permit>> {
        let SerializedGrammar { json, hash } = grammar;
        if let Some(outcome) = self.cached_outcome(&hash).await {
            return outcome.map(|()| None);
        }
        let permit = Work::GrammarCheck.acquire(requester).await;
        // Requests with the same schema tend to arrive together.
        if let Some(outcome) = self.cached_outcome(&hash).await {
            return outcome.map(|()| None);
        }
        // A crash is not cached, since a machine that is short of memory may have caused it.
        let result = self.sandboxes.run("try_grammar", &json).await.map_err(crash_error)?;
        let refusal: Option<String> = serde_json::from_str(&result)
            .map_err(|error| crash_error(SandboxError::Io(error.into())))?;
        let outcome = match refusal {
            Some(message) => Err(ErrorKind::InvalidRequest.error(without_token_list(&message))),
            None => Ok(()),
        };
        let mut outcomes = self.outcomes.lock().await;
        if outcomes.len() == MAX_CACHED_OUTCOMES {
            outcomes.clear();
        }
        outcomes.entry(hash).or_insert(outcome).clone().map(|()| Some(permit))
    }

    async fn cached_outcome(&self, hash: &GrammarHash) -> Option<Result<()>> {
        self.outcomes.lock().await.get(hash).cloned()
    }
}

fn crash_error(error: SandboxError) -> Error {
    match error {
        SandboxError::LimitExceeded => unenforceable(format!(
            "it nests too deeply, or compiling it exceeds {}",
            sandbox::limits()
        )),
        SandboxError::Io(cause) => {
            ErrorKind::Internal.error(format!("cannot try the grammar: {cause}"))
        }
    }
}

/// Cuts off llguidance's list of special tokens, which are those of the check's dummy vocabulary.
fn without_token_list(message: &str) -> &str {
    message.split("; following").next().unwrap_or(message)
}

/// Compiles a grammar inside a sandboxed process. Returns JSON: the error message, or null.
pub fn try_grammar(grammar: &[u8]) -> String {
    let compile = || {
        let grammar = serde_json::from_slice(grammar).map_err(unenforceable)?;
        let factory = factory::for_tokens(&ApproximateTokEnv::single_byte_env());
        new_matcher(&factory.map_err(unenforceable)?, grammar).map(drop)
    };
    let outcome = std::thread::scope(|scope| {
        // With half the stack, a grammar that passes here has room to spare in the router.
        let builder = std::thread::Builder::new().stack_size(GRAMMAR_STACK_BYTES / 2);
        let thread = builder.spawn_scoped(scope, compile).expect("the sandbox fits a thread");
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    });
    let refusal = outcome.err().map(|error| error.message);
    serde_json::json!(refusal).to_string()
}
