//! Reads a stored version's files back.

use super::TIMEOUT;
use crate::record::AdapterName;
use crate::registry::{Registry, store_failed};
use anyhow::Context;
use futures_util::stream::{self, BoxStream, StreamExt};
use lorabay_types::{BlockingPool, Result};
use std::fs::File;
use std::io::{self, Read};

const CHUNK_BYTES: u64 = 1 << 20;

pub struct VersionFile {
    /// The path within the adapter's directory.
    pub name: String,
    pub size: u64,
}

impl Registry {
    /// Lists a version's files, sorted by name.
    pub async fn version_files(
        &self,
        name: &AdapterName,
        version_id: u64,
    ) -> Result<Vec<VersionFile>> {
        let dir = self.uploads.config.version_path(name, version_id);
        let list = move || {
            let mut files = Vec::new();
            for entry in walkdir::WalkDir::new(&dir).sort_by_file_name() {
                let entry = entry.map_err(|error| io::Error::from(error).kind())?;
                let name = entry.path().strip_prefix(&dir).unwrap().to_string_lossy().into_owned();
                if entry.file_type().is_file() && !name.starts_with('.') {
                    files.push(VersionFile { name, size: entry.path().metadata()?.len() });
                }
            }
            Ok(files)
        };
        run(list).await
    }

    /// Streams one of [`Self::version_files`]. The version's files stay until the stream ends.
    pub async fn read_version_file(
        &self,
        name: &AdapterName,
        version_id: u64,
        file: &VersionFile,
    ) -> Result<BoxStream<'static, Result<Vec<u8>>>> {
        let path = self.uploads.config.version_path(name, version_id).join(&file.name);
        let file = run(move || File::open(path)).await?;
        let read_chunk = |file: File| {
            run(move || {
                let mut chunk = Vec::new();
                (&file).take(CHUNK_BYTES).read_to_end(&mut chunk)?;
                Ok((!chunk.is_empty()).then_some((chunk, file)))
            })
        };
        Ok(stream::try_unfold(file, read_chunk).boxed())
    }
}

async fn run<T: Send + 'static>(job: impl FnOnce() -> io::Result<T> + Send + 'static) -> Result<T> {
    let done = BlockingPool::new(TIMEOUT).run(job).await.context("it does not answer");
    done.and_then(|result| Ok(result?)).map_err(store_failed)
}
