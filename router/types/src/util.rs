//! Small utilities that several crates use.

use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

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
