//! Where the registry is, and what it stores.

use crate::record::AdapterName;
use std::path::PathBuf;

#[derive(Clone)]
pub struct RegistryConfig {
    /// The absolute path of the registry's directory.
    pub path: PathBuf,
    /// True with `--adapter-registry`. The default registry stores only uploads.
    pub stores_loads: bool,
}

impl RegistryConfig {
    pub fn uploads_path(&self) -> PathBuf {
        self.path.join("uploads")
    }

    /// Returns the directory of an uploaded version. Its name starts like that of the record's
    /// file, so that an operator can tell which adapter it belongs to.
    pub fn version_path(&self, name: &AdapterName, version_id: u64) -> PathBuf {
        self.uploads_path().join(format!("{}-{version_id}", name.storage_key()))
    }
}
