//! Small utilities that several crates use.

use crate::error;
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

/// Runs slow work on another thread than the one that serves every request.
pub async fn run_blocking<T: Send + 'static>(
    work: impl FnOnce() -> error::Result<T> + Send + 'static,
) -> error::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

pub fn unix_time() -> Duration {
    UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// Strips the byte order mark with which editors on Windows begin a file, and which JSON does not
/// allow.
pub fn without_bom(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)
}

/// Returns whether a path names a GGUF file, which holds an adapter together with its config.
pub fn is_gguf(path: impl AsRef<Path>) -> bool {
    path.as_ref().extension().is_some_and(|extension| extension == "gguf")
}

/// Expands to a proptest configuration that runs the same cases each time.
#[macro_export]
macro_rules! seeded {
    ($cases:expr) => {
        proptest::test_runner::Config {
            cases: $cases,
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        }
    };
}

#[tokio::test]
async fn a_panic_off_the_thread_is_the_servers_fault() {
    let error = run_blocking::<()>(|| panic!("a secret prompt")).await.unwrap_err();
    assert_eq!(error, error::Error::panicked());
}
