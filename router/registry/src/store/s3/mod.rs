//! The [`Store`] that keeps the registry in S3, with the same keys as the directory has paths.

mod bucket;
mod conditional;
mod errors;
mod garbage;
mod settings;
mod versions;

pub(super) use bucket::ObjectVersion;

use super::record_format::{self, RECORD_SUFFIX};
use super::{Document, DocumentKey, DocumentStore, Listing, Precondition, Store, StoredRecord};
use crate::config::S3Address;
use crate::record::{AdapterName, AdapterRecord, random_id};
use anyhow::Result;
use async_trait::async_trait;
use bucket::{Bucket, ListedObject, Object};
use futures_util::{StreamExt, TryStreamExt, stream};
use garbage::GarbageCollector;
use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

const MAX_STALENESS: Duration = Duration::from_secs(1);
/// A scan reads this many records at once.
const CONCURRENT_READS: usize = 16;

pub struct S3Store {
    bucket: Arc<Bucket>,
    garbage: GarbageCollector,
    /// Each record with its ETag, by its key, so that a scan reads only what has changed.
    parsed: Mutex<HashMap<String, (String, StoredRecord)>>,
}

impl S3Store {
    /// Connects, and checks that the store can keep a registry. `python` looks up the credentials.
    pub async fn open(address: &S3Address, python: &Path) -> Result<Self> {
        let bucket = Arc::new(Bucket::connect(address, python).await?);
        bucket.check_conditional_writes().await?;
        let garbage = GarbageCollector::new(bucket.clone())?;
        Ok(Self { bucket, garbage, parsed: Mutex::default() })
    }

    async fn read(&self, key: &str) -> Result<StoredRecord> {
        Ok(self.parse(key, self.bucket.get(key).await?.as_ref()))
    }

    async fn read_listed(&self, object: ListedObject) -> Result<StoredRecord> {
        match self.parsed_at(&object.key, &object.etag) {
            Some(stored) => Ok(stored),
            None => self.read(&object.key).await,
        }
    }

    fn parse(&self, key: &str, object: Option<&Object>) -> StoredRecord {
        let Some(Object { bytes, version }) = object else { return StoredRecord::Missing };
        self.parsed_at(key, &version.etag).unwrap_or_else(|| {
            let stored = record_format::parse(key, bytes);
            self.parsed().insert(key.into(), (version.etag.clone(), stored.clone()));
            stored
        })
    }

    fn parsed_at(&self, key: &str, etag: &str) -> Option<StoredRecord> {
        // Some stores quote an ETag in a header, but not in a listing.
        let is_same =
            |known: &str| !etag.is_empty() && known.trim_matches('"') == etag.trim_matches('"');
        self.parsed().get(key).filter(|(known, _)| is_same(known)).map(|(_, stored)| stored.clone())
    }

    fn parsed(&self) -> MutexGuard<'_, HashMap<String, (String, StoredRecord)>> {
        self.parsed.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[async_trait]
impl Store for S3Store {
    async fn get(&self, name: &AdapterName) -> Result<StoredRecord> {
        self.read(&record_format::file_name(name)).await
    }

    async fn list(&self, etag: Option<String>) -> Result<Option<Listing>> {
        let mut objects = self.bucket.list_top_level().await?;
        objects.retain(|object| object.key.ends_with(RECORD_SUFFIX));
        let mut hasher = DefaultHasher::new();
        objects.iter().for_each(|object| (&object.key, &object.etag).hash(&mut hasher));
        let has_etags = objects.iter().all(|object| !object.etag.is_empty());
        let current_etag = has_etags.then(|| hasher.finish().to_string());
        if current_etag.is_some() && current_etag == etag {
            return Ok(None);
        }
        let reads = stream::iter(objects).map(|object| self.read_listed(object));
        let mut reads = reads.buffer_unordered(CONCURRENT_READS);
        let mut records = Vec::new();
        while let Some(stored) = reads.try_next().await? {
            records.extend(record_format::valid_or_logged(stored));
        }
        Ok(Some(Listing { records, etag: current_etag }))
    }

    async fn compare_and_swap(
        &self,
        expected: StoredRecord,
        new: Arc<AdapterRecord>,
    ) -> Result<bool> {
        let key = record_format::file_name(&new.name);
        let object = self.bucket.get(&key).await?;
        let old = self.parse(&key, object.as_ref());
        if !old.matches(&expected) {
            return Ok(false);
        }
        if let (StoredRecord::Damaged(_), Some(object)) = (old, &object) {
            // It may be the only list of the name's uploaded versions.
            let copy = format!("{}.damaged-{}", new.name.storage_key(), random_id());
            self.bucket.overwrite(&copy, object.bytes.clone()).await?;
        }
        let bytes = serde_json::to_vec_pretty(&new)?;
        self.bucket.put_if(&key, bytes.into(), object.as_ref().map(|old| &old.version)).await
    }

    /// The grace period of a discarded version outlasts any write that is still on its way.
    fn has_pending_writes(&self) -> bool {
        false
    }

    fn max_staleness(&self) -> Duration {
        MAX_STALENESS
    }

    async fn outage(&self) {
        self.bucket.outage().await;
    }
}

#[async_trait]
impl DocumentStore for S3Store {
    async fn get_document(&self, key: &DocumentKey) -> Result<Option<Document>> {
        let object = self.bucket.get(key.as_str()).await?;
        Ok(object
            .map(|object| Document { bytes: object.bytes.into(), version: Some(object.version) }))
    }

    async fn put_document(
        &self,
        key: &DocumentKey,
        bytes: Vec<u8>,
        precondition: Precondition,
    ) -> Result<bool> {
        let expected = match precondition {
            Precondition::Missing => None,
            Precondition::Unchanged(document) => document.version,
        };
        self.bucket.put_if(key.as_str(), bytes.into(), expected.as_ref()).await
    }

    async fn list_documents(&self, prefix: &DocumentKey) -> Result<Vec<DocumentKey>> {
        let objects = self.bucket.list_below(prefix.as_str()).await?;
        Ok(objects.iter().filter_map(|object| DocumentKey::new(&object.key).ok()).collect())
    }
}
