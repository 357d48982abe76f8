//! Where the registry is, and what it stores.

use std::path::PathBuf;

#[derive(Clone)]
pub struct RegistryConfig {
    /// Absolute.
    pub path: PathBuf,
    /// True with `--adapter-registry`. The default registry stores only uploads.
    pub stores_loads: bool,
}

impl RegistryConfig {
    pub fn uploads_path(&self) -> PathBuf {
        self.path.join("uploads")
    }
}
