//! Describes an adapter before and after its download.

use lorabay_types::proto::download_request::Origin;
use lorabay_types::proto::{AdapterSource, Fingerprint, Merge};
use lorabay_types::{Error, TenantId, Viewer};
use std::any::Any;
use std::sync::Arc;

/// Describes an adapter to download. Two specs are the same adapter if they agree in tenant, id,
/// origin and version, and both or neither are names.
#[derive(Clone)]
pub struct AdapterSpec {
    pub tenant: TenantId,
    /// The id by which users know it.
    pub id: String,
    pub origin: Origin,
    pub download_queue: DownloadQueue,
    /// Changes with each load of a name, and with the files of an adapter that has none.
    pub version: u64,
    /// Only a registered name has a fingerprint. It is empty until the name's files have been read.
    pub fingerprint: Option<Fingerprint>,
    /// Keeps it on the device, in place of any earlier version.
    pub pinned: bool,
}

/// A download can be delayed only by others in the same queue.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum DownloadQueue {
    /// The adapters under one directory, which may be a mount that hangs.
    Directory(Arc<str>),
    S3,
    Hub,
    Uploads,
    Merges,
}

/// The identity of a spec. The version comes last, so that one adapter's versions sort together.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key {
    pub id: String,
    pub tenant: TenantId,
    pub is_named: bool,
    /// The encoded [`Origin`].
    pub origin: Vec<u8>,
    pub version: u64,
}

impl AdapterSpec {
    pub fn for_merge(tenant: TenantId, id: String, merge: Merge) -> Self {
        Self {
            tenant,
            id,
            origin: Origin::Merge(merge),
            download_queue: DownloadQueue::Merges,
            version: 0,
            fingerprint: None,
            pinned: false,
        }
    }

    pub(super) fn key(&self) -> Key {
        let mut bytes = Vec::new();
        match &self.origin {
            Origin::Adapter(source) => {
                // A name's first read and its later ones differ in these.
                let source =
                    AdapterSource { is_stored: false, skipped_files: Vec::new(), ..source.clone() };
                Origin::Adapter(source).encode(&mut bytes)
            }
            merge => merge.encode(&mut bytes),
        }
        Key {
            id: self.id.clone(),
            tenant: self.tenant,
            is_named: self.is_named(),
            origin: bytes,
            version: self.version,
        }
    }

    pub fn is_named(&self) -> bool {
        self.fingerprint.is_some()
    }

    pub(super) fn has_callers_token(&self) -> bool {
        matches!(&self.origin, Origin::Adapter(source) if source.token.is_some())
    }

    /// Adds the adapter's name to an error, for its owner. Others get [`Self::redact_error`] of the
    /// result.
    pub fn annotate_error(&self, error: Error) -> Error {
        let error = match &self.origin {
            // An upload's owner must not learn where the server stores it.
            Origin::Adapter(source) if self.download_queue == DownloadQueue::Uploads => {
                error.with_message(error.message.replace(&source.id, &self.id))
            }
            Origin::Adapter(source) if source.id != self.id => {
                error.with_message(format!("{error} (its path is '{}')", source.id))
            }
            _ => error,
        };
        error.about_adapter(&self.id)
    }

    /// Returns an error of this adapter as `viewer` may see it. A tenant learns only the kind of
    /// an error of the operator's name, since any cause may quote a part of the name's path.
    pub fn redact_error(&self, viewer: Viewer, error: &Error) -> Error {
        if viewer.can_see(self.tenant) {
            return error.clone();
        }
        let cause = "loading it failed, and only the server's operator can see why";
        error.with_message(cause.into()).about_adapter(&self.id)
    }
}

/// A part of the router's memory, which several adapters may share.
#[derive(Clone, Copy, Debug)]
pub struct Allocation {
    /// Identifies it among those that are alive.
    pub address: usize,
    pub bytes: usize,
}

/// What the shard reports of an adapter that it has downloaded.
pub struct AdapterInfo {
    pub digest: Arc<str>,
    pub fingerprint: Option<Fingerprint>,
    /// `local`, `s3` or `hub`. Empty for a merge.
    pub source: String,
    pub bytes: u64,
    pub memory_fraction: f64,
    pub rank: u32,
    /// The router's memory that `metadata` holds, beyond what the base model has.
    pub allocations: Vec<Allocation>,
    /// What the engine keeps with the adapter, such as its tokenizer. The scheduler never reads it.
    pub metadata: Arc<dyn Any + Send + Sync>,
}
