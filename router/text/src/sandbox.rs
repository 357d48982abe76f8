//! Runs untrusted work in a pool of sandboxed processes, with limits on CPU time and memory.
//!
//! A grammar or an adapter's chat template can take any amount of time, memory or stack. A thread
//! cannot be stopped, and its stack overflow would abort the router. A process can simply be
//! killed.
//!
//! Each process runs `lorabay/worker.py`, and handles one task at a time. A task is one line: the
//! name of a function of the extension module, a space, and its argument in JSON. The result is one
//! line of JSON.
//!
//! The pool starts a process whenever none is idle, so no task waits for another here. Each caller
//! first takes its turn in its own queue, which is why slow grammars cannot delay chat templates.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};

/// The CPU time that each task may use.
const CPU_SECONDS: u64 = 2;
const MEMORY_MIB: u64 = 512;
/// The signal that ends a process whose task has used up its CPU time.
const SIGPROF: i32 = 27;

/// Describes the limits of a task, for error messages.
pub fn limits() -> String {
    format!("the limits of {CPU_SECONDS} seconds and {MEMORY_MIB} MiB")
}

pub enum SandboxError {
    /// The task ran out of CPU time, memory or stack.
    LimitExceeded,
    /// The sandbox itself failed, through no fault of the task.
    Io(io::Error),
}

impl From<io::Error> for SandboxError {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

pub struct SandboxPool {
    python: PathBuf,
    idle: Mutex<Vec<Sandbox>>,
}

impl SandboxPool {
    /// Returns the router's pool, and creates it if there is none. `python` runs its processes.
    pub fn shared(python: PathBuf) -> Arc<Self> {
        static SHARED: Mutex<Weak<SandboxPool>> = Mutex::new(Weak::new());
        let mut shared = SHARED.lock().unwrap_or_else(PoisonError::into_inner);
        shared.upgrade().unwrap_or_else(|| {
            let pool = Arc::new(Self { python, idle: Mutex::default() });
            *shared = Arc::downgrade(&pool);
            pool
        })
    }

    /// Calls `function` of the extension module with a JSON `argument`, and returns its JSON.
    /// Dropping the future kills the process that runs it.
    pub async fn run(&self, function: &str, argument: &[u8]) -> Result<String, SandboxError> {
        let mut idle = self.idle().pop();
        loop {
            let is_reused = idle.is_some();
            let mut sandbox = match idle.take() {
                Some(sandbox) => sandbox,
                None => Sandbox::spawn(&self.python)?,
            };
            if let Some(result) = sandbox.call(function, argument).await {
                self.idle().push(sandbox);
                return Ok(result);
            }
            let status = sandbox.process.wait().await?;
            match status.signal() {
                Some(SIGPROF) => return Err(SandboxError::LimitExceeded),
                // Earlier tasks may have leaked memory, so this one gets a new process to itself.
                _ if is_reused => {}
                Some(_) => return Err(SandboxError::LimitExceeded),
                None => return Err(io::Error::other(status.to_string()).into()),
            }
        }
    }

    fn idle(&self) -> MutexGuard<'_, Vec<Sandbox>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Sandbox {
    process: Child,
}

impl Sandbox {
    fn spawn(python: &Path) -> io::Result<Self> {
        let process = Command::new(python)
            .args(["-P", "-m", "lorabay.worker"])
            .args([CPU_SECONDS.to_string(), MEMORY_MIB.to_string()])
            // The error at each level of a bad grammar would capture the whole stack.
            .env_remove("RUST_BACKTRACE")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            // Ctrl-C must not end it before the open requests. It exits when its stdin closes.
            .process_group(0)
            .kill_on_drop(true)
            .spawn()?;
        Ok(Self { process })
    }

    /// Sends a task and waits for its result. Returns `None` if the process has ended.
    async fn call(&mut self, function: &str, argument: &[u8]) -> Option<String> {
        let stdin = self.process.stdin.as_mut()?;
        for part in [function.as_bytes(), b" ", argument, b"\n"] {
            stdin.write_all(part).await.ok()?;
        }
        let mut stdout = BufReader::new(self.process.stdout.as_mut()?);
        let mut result = String::new();
        stdout.read_line(&mut result).await.ok()?;
        result.ends_with('\n').then_some(result)
    }
}
