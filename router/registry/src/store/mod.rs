//! The interface between the registry and its storage, which is a directory or a prefix in S3.
//!
//! Both stores use these paths:
//!
//! - `KEY.json` is a name's record. `KEY` is the SHA-256 of the name, or for a tenant's name that
//!   of the tenant, a zero byte and the name.
//! - `KEY.damaged-N` is a copy of a damaged record that a change has replaced.
//! - `uploads/KEY-ID/` has the files of the version whose `id` is `ID`.
//! - `usage/2027-01/2027-01-31.0.json` is the usage record of one day and slot.
//! - `pauses/` has the pauses, and `reservations/` the sizes of uploads that are being committed.
//! - In S3, `disposable/` marks the versions that await their removal, and a replica that starts
//!   tries its conditional writes in `probes/`.

mod directory;
mod documents;
mod record_format;
mod s3;
mod versions;

pub use directory::DirectoryStore;
pub use documents::{Document, DocumentKey, DocumentStore, Precondition};
pub use versions::{Guard, UPLOADS_DIR, VersionFile, VersionKey, VersionStore, VersionWriter};

use crate::config::{RegistryConfig, RegistryLocation};
use crate::record::{AdapterName, AdapterRecord};
use anyhow::{Context, Result};
use async_trait::async_trait;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use tracing::info;

/// A request waits at most this long for the store to answer a read.
pub const READ_TIMEOUT: Duration = Duration::from_secs(10);

/// Holds one record for each adapter name, versions' files and documents. Several replicas may
/// use the same storage at once.
///
/// No method blocks the calling thread, and each has a timeout. An error means that the storage
/// has failed. A problem with a single record is reported as a [`StoredRecord`].
#[async_trait]
pub trait Store: DocumentStore + VersionStore {
    async fn get(&self, name: &AdapterName) -> Result<StoredRecord>;

    /// Returns all valid records, or `None` if nothing has changed since the listing with `etag`.
    async fn list(&self, etag: Option<String>) -> Result<Option<Listing>>;

    /// Atomically writes `new` if the name's stored record still [matches](StoredRecord::matches)
    /// `expected`, and returns whether it did. A write that returns true survives a crash.
    async fn compare_and_swap(
        &self,
        expected: StoredRecord,
        new: Arc<AdapterRecord>,
    ) -> Result<bool>;

    /// Returns whether a write is still running. One that has timed out may yet take effect.
    fn has_pending_writes(&self) -> bool;

    /// Returns for how long requests may reuse a read, which is zero if reads are cheap.
    fn max_staleness(&self) -> Duration;

    /// Waits until the store is known to be down. Requests then do not wait for its timeouts.
    async fn outage(&self);
}

/// Opens the registry's store. `python` is the interpreter that looks up S3's credentials.
pub async fn open_store(config: &RegistryConfig, python: &Path) -> Result<Arc<dyn Store>> {
    match &config.location {
        RegistryLocation::Directory(path) => {
            let store = DirectoryStore::open(path, !config.stores_loads)?;
            info!("The adapter registry is {path:?}");
            Ok(Arc::new(store))
        }
        RegistryLocation::S3(address) => {
            let store = s3::S3Store::open(address, python).await;
            let store =
                store.with_context(|| format!("cannot use --adapter-registry {address}"))?;
            info!("The adapter registry is {address}");
            Ok(Arc::new(store))
        }
    }
}

pub struct Listing {
    pub records: Vec<Arc<AdapterRecord>>,
    /// Stays the same only while the records do. It is `None` if the store cannot promise that.
    pub etag: Option<String>,
}

/// The result of looking up one name.
#[derive(Clone)]
pub enum StoredRecord {
    Missing,
    /// The record is corrupt, for the given reason. An update may replace it, and keeps a copy.
    Damaged(String),
    /// The record is another user's or a later release's, and is never replaced.
    Unreadable(String),
    Record(Arc<AdapterRecord>),
}

impl StoredRecord {
    pub fn record(&self) -> Option<&AdapterRecord> {
        if let StoredRecord::Record(record) = self { Some(record) } else { None }
    }

    /// Returns whether the name is loaded from a path, or has uploaded versions.
    pub fn is_loaded(&self) -> bool {
        self.record().is_some_and(AdapterRecord::is_loaded)
    }

    /// The comparison of [`Store::compare_and_swap`]. Every write either changes a record's
    /// revision or adds its fingerprint, so no other field needs to be compared.
    pub fn matches(&self, expected: &Self) -> bool {
        let state = |record: &AdapterRecord| (record.revision, record.sha256.is_some());
        !matches!(self, Self::Unreadable(_))
            && self.record().map(state) == expected.record().map(state)
    }
}
