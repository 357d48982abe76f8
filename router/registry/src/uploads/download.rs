//! Reads a stored version's files back.

use crate::record::AdapterName;
use crate::registry::{Registry, store_failed};
use crate::store::{VersionFile, VersionKey};
use futures_util::stream::{BoxStream, StreamExt};
use lorabay_types::Result;

impl Registry {
    /// Lists a version's files, sorted by name.
    pub async fn version_files(
        &self,
        name: &AdapterName,
        version_id: u64,
    ) -> Result<Vec<VersionFile>> {
        let key = VersionKey::new(name, version_id);
        let mut files = self.store.list_files(&key).await.map_err(store_failed)?;
        files.sort_by(|first, second| first.name.cmp(&second.name));
        Ok(files)
    }

    /// Streams one of [`Self::version_files`]. The version's files stay until the stream ends.
    pub async fn read_version_file(
        &self,
        name: &AdapterName,
        version_id: u64,
        file: &VersionFile,
    ) -> Result<BoxStream<'static, Result<Vec<u8>>>> {
        let hold = self.hold_version(name, version_id).await;
        let key = VersionKey::new(name, version_id);
        let chunks = self.store.read_file(&key, &file.name).await.map_err(store_failed)?;
        let chunks = chunks.map(move |chunk| {
            let _hold = &hold;
            chunk.map_err(store_failed)
        });
        Ok(chunks.boxed())
    }
}
