//! A short grammar can take llguidance any amount of time, memory or stack, and a thread cannot be
//! stopped. So a new grammar is first compiled by a process that can: `lorabay/grammar_trial.py`.

use super::{STACK_BYTES, factory, start, unenforceable};
use crate::error::{Kind, Result};
use llguidance::toktrie::ApproximateTokEnv;
use std::path::Path;
use std::process::Stdio;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

const CPU_SECONDS: u64 = 2;
const MEMORY_MIB: u64 = 512;

/// `grammar` is a `TopLevelGrammar` in JSON. The inner result is a verdict that will not change,
/// unlike a death, which a machine that is short of memory may have caused.
pub async fn run(python: &Path, grammar: &[u8]) -> Result<Result<()>> {
    let output = async {
        let mut child = Command::new(python)
            .args(["-P", "-m", "lorabay.grammar_trial"])
            .args([CPU_SECONDS, MEMORY_MIB << 20].map(|limit| limit.to_string()))
            // Each level of a bad grammar would capture the whole stack.
            .env_remove("RUST_BACKTRACE")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .kill_on_drop(true)
            .spawn()?;
        if let Some(mut stdin) = child.stdin.take() {
            stdin.write_all(grammar).await?;
        }
        child.wait_with_output().await
    };
    let failed = |cause: String| Kind::Internal.error(format!("cannot try the grammar: {cause}"));
    let output = output.await.map_err(|error: std::io::Error| failed(error.to_string()))?;
    match output.status.code() {
        Some(0) if output.stdout.is_empty() => Ok(Ok(())),
        Some(0) => {
            let problem = String::from_utf8_lossy(&output.stdout);
            // It would list the special tokens of the trial's stand-in vocabulary.
            Ok(Err(Kind::Invalid.error(problem.split("; following").next().unwrap_or_default())))
        }
        Some(_) => Err(failed(output.status.to_string())),
        None => Err(unenforceable(format!(
            "it nests too deeply, or compiling it exceeds the limits of {CPU_SECONDS} seconds and {MEMORY_MIB} MiB"
        ))),
    }
}

/// The other process's part. Returns the problem, if there is one.
pub fn try_grammar(grammar: Vec<u8>) -> Option<String> {
    let compile = move || {
        let grammar = serde_json::from_slice(&grammar).map_err(unenforceable)?;
        let factory = factory::for_tokens(&ApproximateTokEnv::single_byte_env());
        start(&factory.map_err(unenforceable)?, grammar).map(drop)
    };
    // Half the stack, so that what passes here has room to spare in the router.
    let thread = std::thread::Builder::new().stack_size(STACK_BYTES / 2).spawn(compile);
    match thread.map(|thread| thread.join()) {
        Ok(Ok(outcome)) => outcome.err().map(|error| error.message),
        _ => Some(unenforceable("compiling it failed").message),
    }
}
