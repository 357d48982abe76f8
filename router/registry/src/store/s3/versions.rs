//! Streams uploaded versions to S3, where the shard reads them like any other S3 adapter.

use super::bucket::Bucket;
use super::errors::describe;
use super::{S3Store, garbage};
use crate::store::{Guard, VersionFile, VersionKey, VersionStore, VersionWriter};
use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use futures_util::stream::{BoxStream, StreamExt, TryStreamExt};
use object_store::path::Path as ObjectPath;
use object_store::{MultipartUpload, ObjectStoreExt, PutPayload};
use std::collections::HashSet;
use std::sync::Arc;
use tokio::sync::Mutex;

/// A larger file is sent in parts of exactly this size, as R2 requires. S3 takes 10,000 parts.
const PART_BYTES: usize = 8 << 20;
const ABANDONED: &str = "the upload was cut off from S3 for so long that its files were removed";

#[async_trait]
impl VersionStore for S3Store {
    async fn create_version(&self, key: &VersionKey, _: Guard) -> Result<Box<dyn VersionWriter>> {
        let _hold = self.garbage.hold(key);
        garbage::write_marker(&self.bucket, key).await?;
        Ok(Box::new(S3Writer { bucket: self.bucket.clone(), key: key.clone(), open: None, _hold }))
    }

    async fn list_files(&self, key: &VersionKey) -> Result<Vec<VersionFile>> {
        let dir = key.path();
        let objects = self.bucket.list_below(&dir).await?;
        ensure!(!objects.is_empty(), "the version's files are missing");
        let files = objects.into_iter().filter_map(|object| {
            let name = object.key.strip_prefix(&dir)?.strip_prefix('/')?;
            // A registry that was copied from a directory has its lock files.
            (!name.starts_with('.')).then(|| VersionFile { name: name.into(), size: object.size })
        });
        Ok(files.collect())
    }

    async fn read_file(
        &self,
        key: &VersionKey,
        name: &str,
    ) -> Result<BoxStream<'static, Result<Vec<u8>>>> {
        let client = self.bucket.transfers.clone();
        let path = self.bucket.path(&format!("{}/{name}", key.path()))?;
        let chunks = self.bucket.run(async move { Ok(client.get(&path).await?.into_stream()) });
        Ok(chunks.await?.map_ok(Vec::from).map_err(|error| describe(&error)).boxed())
    }

    async fn hold_version(&self, key: &VersionKey) -> Result<Option<Guard>> {
        Ok(Some(self.garbage.hold(key)))
    }

    async fn discard_version(&self, key: &VersionKey) -> Result<()> {
        garbage::write_marker(&self.bucket, key).await
    }

    async fn collect_garbage(&self) {
        self.garbage.collect().await;
    }

    /// What a crash has left has a marker, which [`Self::collect_garbage`] finds.
    async fn sweep(&self, _: HashSet<VersionKey>) {}
}

struct S3Writer {
    bucket: Arc<Bucket>,
    key: VersionKey,
    open: Option<OpenFile>,
    _hold: Guard,
}

struct OpenFile {
    path: ObjectPath,
    unsent: Vec<u8>,
    /// This begins with the first full part.
    multipart: Option<Arc<Mutex<Box<dyn MultipartUpload>>>>,
}

impl OpenFile {
    async fn send_part(&mut self, bucket: &Bucket, num_bytes: usize) -> Result<()> {
        let rest = self.unsent.split_off(num_bytes);
        let part = PutPayload::from(std::mem::replace(&mut self.unsent, rest));
        let multipart = match self.multipart.clone() {
            Some(multipart) => multipart,
            None => {
                let (client, path) = (bucket.transfers.clone(), self.path.clone());
                let begun = bucket.run(async move { client.put_multipart(&path).await }).await?;
                self.multipart.insert(Arc::new(begun.into())).clone()
            }
        };
        bucket.run(async move { multipart.lock().await.put_part(part).await }).await
    }

    async fn finish(&mut self, bucket: &Bucket) -> Result<()> {
        let Some(multipart) = self.multipart.clone() else {
            let (client, path) = (bucket.transfers.clone(), self.path.clone());
            let bytes = std::mem::take(&mut self.unsent);
            return bucket
                .run(async move { client.put(&path, bytes.into()).await.map(drop) })
                .await;
        };
        if !self.unsent.is_empty() {
            self.send_part(bucket, self.unsent.len()).await?;
        }
        bucket.run(async move { multipart.lock().await.complete().await.map(drop) }).await
    }
}

#[async_trait]
impl VersionWriter for S3Writer {
    async fn begin_file(&mut self, name: &str) -> Result<()> {
        let path = self.bucket.path(&format!("{}/{name}", self.key.path()))?;
        self.open = Some(OpenFile { path, unsent: Vec::new(), multipart: None });
        Ok(())
    }

    async fn write(&mut self, bytes: Vec<u8>) -> Result<()> {
        let file = self.open.as_mut().context("no file is open")?;
        file.unsent.extend(bytes);
        while file.unsent.len() >= PART_BYTES {
            file.send_part(&self.bucket, PART_BYTES).await?;
        }
        Ok(())
    }

    async fn end_file(&mut self) -> Result<()> {
        self.open.as_mut().context("no file is open")?.finish(&self.bucket).await?;
        self.open = None;
        Ok(())
    }

    /// S3 acknowledges only what is durable.
    async fn sync(&mut self) -> Result<()> {
        Ok(())
    }

    /// The marker stays until the commit has ended, so that a crash leaves no files behind.
    async fn prepare_commit(&mut self) -> Result<()> {
        ensure!(garbage::renew_marker(&self.bucket, &self.key).await?, ABANDONED);
        Ok(())
    }

    /// If S3 fails here, the marker stays, and the collector will find the version listed.
    async fn confirm_commit(self: Box<Self>) -> Result<()> {
        if let Ok(is_intact) = garbage::renew_marker(&self.bucket, &self.key).await {
            ensure!(is_intact, ABANDONED);
            _ = garbage::keep_version(&self.bucket, &self.key).await;
        }
        Ok(())
    }

    /// If S3 fails here, the marker stays, and the collector removes the files.
    async fn abort(self: Box<Self>) {
        if let Some(multipart) = self.open.and_then(|file| file.multipart) {
            _ = self.bucket.run(async move { multipart.lock().await.abort().await }).await;
        }
        _ = garbage::remove_version(&self.bucket, &self.key).await;
    }
}
