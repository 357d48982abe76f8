//! The part of a store that holds the files of uploaded versions.

use crate::record::AdapterName;
use anyhow::Result;
use async_trait::async_trait;
use futures_util::stream::BoxStream;
use std::any::Any;
use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

/// The directory of the registry in which each version has a directory of its own.
pub const UPLOADS_DIR: &str = "uploads";

/// A value whose only use is to be dropped.
pub type Guard = Arc<dyn Any + Send + Sync>;

/// The name of a version's directory. It starts like that of the record's file, so that an operator
/// can tell which adapter it belongs to.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct VersionKey(pub(super) String);

impl VersionKey {
    pub fn new(name: &AdapterName, version_id: u64) -> Self {
        Self(format!("{}-{version_id}", name.storage_key()))
    }

    /// Returns the directory's path within the registry.
    pub fn path(&self) -> String {
        format!("{UPLOADS_DIR}/{}", self.0)
    }
}

pub struct VersionFile {
    /// The path within the adapter's directory.
    pub name: String,
    pub size: u64,
}

/// The guards of the versions that this replica holds. All users of a version share one.
#[derive(Default)]
pub(super) struct Holds(Mutex<HashMap<VersionKey, Weak<dyn Any + Send + Sync>>>);

impl Holds {
    pub fn get(&self, key: &VersionKey) -> Option<Guard> {
        self.guards().get(key)?.upgrade()
    }

    /// Returns the version's guard, which is `new` unless it has one already.
    pub fn get_or_insert(&self, key: &VersionKey, new: Guard) -> Guard {
        let mut guards = self.guards();
        let guard = guards.get(key).and_then(Weak::upgrade).unwrap_or(new);
        guards.insert(key.clone(), Arc::downgrade(&guard));
        guard
    }

    pub fn prune(&self) {
        self.guards().retain(|_, guard| guard.strong_count() > 0);
    }

    fn guards(&self) -> MutexGuard<'_, HashMap<VersionKey, Weak<dyn Any + Send + Sync>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[async_trait]
pub trait VersionStore: Send + Sync {
    /// Starts a version, which is cleaned up if this replica dies before it is committed. A call
    /// that hangs keeps `guard` alive.
    async fn create_version(
        &self,
        key: &VersionKey,
        guard: Guard,
    ) -> Result<Box<dyn VersionWriter>>;

    async fn list_files(&self, key: &VersionKey) -> Result<Vec<VersionFile>>;

    async fn read_file(
        &self,
        key: &VersionKey,
        name: &str,
    ) -> Result<BoxStream<'static, Result<Vec<u8>>>>;

    /// Keeps all replicas from removing a version's files while the guard lives. Returns `None` if
    /// their removal has begun.
    async fn hold_version(&self, key: &VersionKey) -> Result<Option<Guard>>;

    /// Removes the files of a version that no record lists, as soon as no replica holds them.
    async fn discard_version(&self, key: &VersionKey) -> Result<()>;

    /// Removes the discarded versions that have become free. It is called every second.
    async fn collect_garbage(&self);

    /// Does the storage's housekeeping, once at each start. `listed` are the versions that records
    /// list.
    async fn sweep(&self, listed: HashSet<VersionKey>);
}

/// Writes a new version. Its methods are called in the order in which they are listed.
#[async_trait]
pub trait VersionWriter: Send + Sync {
    async fn begin_file(&mut self, name: &str) -> Result<()>;

    async fn write(&mut self, bytes: Vec<u8>) -> Result<()>;

    async fn end_file(&mut self) -> Result<()>;

    /// Makes all files survive a crash.
    async fn sync(&mut self) -> Result<()>;

    /// Keeps the clean-up away from a version that a record is about to list.
    async fn prepare_commit(&mut self) -> Result<()>;

    /// Is called once a record lists the version. The upload is acknowledged only if this succeeds.
    async fn confirm_commit(self: Box<Self>) -> Result<()>;

    /// Removes the files of a version that was never offered to a record.
    async fn abort(self: Box<Self>);
}
