//! A short grammar can take llguidance any amount of time, memory or stack. So a new one is first
//! compiled by a [`Sandbox`].

use super::{GRAMMAR_STACK_BYTES, factory, start, unenforceable};
use crate::sandbox::Sandbox;
use llguidance::toktrie::ApproximateTokEnv;
use lorabay_types::{ErrorKind, Result};
use std::io;
use std::path::Path;

/// `grammar` is a `Grammar` in JSON. The inner result is a verdict that will not change,
/// unlike a death, which a machine that is short of memory may have caused.
pub async fn run(python: &Path, grammar: &[u8]) -> Result<Result<()>> {
    let failed =
        |cause: io::Error| ErrorKind::Internal.error(format!("cannot try the grammar: {cause}"));
    let mut worker = Sandbox::spawn(python, "try_grammar").map_err(failed)?;
    let Some(answer) = worker.ask(grammar).await.map_err(failed)? else {
        let limits = Sandbox::limits();
        return Err(unenforceable(format!(
            "it nests too deeply, or compiling it exceeds {limits}"
        )));
    };
    let problem: Option<String> = serde_json::from_str(&answer).map_err(|e| failed(e.into()))?;
    // It would list the special tokens of the trial's stand-in vocabulary.
    let shortened = |text: &str| {
        ErrorKind::InvalidRequest.error(text.split("; following").next().unwrap_or(text))
    };
    Ok(problem.as_deref().map(shortened).map_or(Ok(()), Err))
}

/// The worker's part. Its answer is the problem, or null.
pub fn try_grammar(grammar: Vec<u8>) -> String {
    let compile = move || {
        let grammar = serde_json::from_slice(&grammar).map_err(unenforceable)?;
        let factory = factory::for_tokens(&ApproximateTokEnv::single_byte_env());
        start(&factory.map_err(unenforceable)?, grammar).map(drop)
    };
    // Half the stack, so that what passes here has room to spare in the router.
    let thread = std::thread::Builder::new().stack_size(GRAMMAR_STACK_BYTES / 2).spawn(compile);
    let outcome = thread.expect("the worker has room for a thread").join();
    let outcome = outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    let problem = outcome.err().map(|error| error.message);
    serde_json::json!(problem).to_string()
}
