//! What a name means, as the registry stores it.

use crate::history::{UploadedVersion, VersionHistory};
use lorabay_types::TenantId;
use lorabay_types::proto::Fingerprint;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// The format that is written. Format 1 is a subset of it, without `tenant` and `history`.
pub const FORMAT_VERSION: u32 = 2;

/// An adapter's name, in its tenant's namespace.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct AdapterName {
    #[serde(default, skip_serializing_if = "TenantId::is_operator")]
    pub tenant: TenantId,
    #[serde(rename = "name")]
    pub text: String,
}

impl AdapterName {
    pub fn new(tenant: TenantId, text: &str) -> Self {
        Self { tenant, text: text.into() }
    }

    pub fn of_operator(text: &str) -> Self {
        Self::new(TenantId::OPERATOR, text)
    }

    /// Returns the key under which the name is stored. It is a hash, since a name may be long or
    /// have slashes.
    pub(crate) fn storage_key(&self) -> String {
        // The separator is unambiguous, as no name with a record has a control character.
        let prefix = self.tenant.0.map(|tenant| format!("{tenant}\0")).unwrap_or_default();
        format!("{:x}", Sha256::digest(prefix + &self.text))
    }
}

/// Where a record is kept.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Persistence {
    #[default]
    Store,
    /// A flag or a catalog gives it at each start.
    Flag,
    /// It records a load or an unload on a server whose registry stores only uploads.
    Memory,
}

/// What a name means: a path, or a history of uploads. A record with neither marks an unload or a
/// deletion.
#[derive(Clone, Serialize, Deserialize)]
pub struct AdapterRecord {
    format_version: u32,
    #[serde(flatten)]
    pub name: AdapterName,
    pub path: Option<String>,
    /// A random number for each update, so that replicas notice even a load of the same path.
    #[serde(rename = "version")]
    pub revision: u64,
    /// The hash of the files as they were first read. A record that lacks it gets it then.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sha256: Option<String>,
    /// The commit, if the adapter is from the Hub.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    commit: Option<String>,
    /// The versions, if the name is an upload.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub history: Option<VersionHistory>,
    /// The last version number of the name's deleted uploads, so that none is used again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deleted_through: Option<u32>,
    #[serde(skip)]
    pub persistence: Persistence,
}

impl AdapterRecord {
    pub fn new(name: &AdapterName, path: Option<&str>) -> Self {
        Self {
            format_version: FORMAT_VERSION,
            name: name.clone(),
            path: path.map(Into::into),
            revision: random_id(),
            sha256: None,
            commit: None,
            history: None,
            deleted_through: None,
            persistence: Persistence::Store,
        }
    }

    pub fn uploaded(name: &AdapterName, history: VersionHistory) -> Self {
        Self { history: Some(history), ..Self::new(name, None) }
    }

    pub(crate) fn from_flag(name: &str, path: &str) -> Self {
        Self {
            persistence: Persistence::Flag,
            ..Self::new(&AdapterName::of_operator(name), Some(path))
        }
    }

    pub fn is_stored(&self) -> bool {
        self.persistence == Persistence::Store
    }

    /// Returns the last version number that an upload has had under this name.
    pub fn latest_version(&self) -> Option<u32> {
        self.history.as_ref().map(|history| history.latest).or(self.deleted_through)
    }

    /// Returns the uploaded versions, oldest first.
    pub fn versions(&self) -> &[UploadedVersion] {
        self.history.as_ref().map_or(&[], |history| &history.versions)
    }

    /// Returns whether requests for the bare name get this version.
    pub fn is_current(&self, version: &UploadedVersion) -> bool {
        self.history.as_ref().is_some_and(|history| history.current == version.version)
    }

    pub fn is_loaded(&self) -> bool {
        self.path.is_some() || self.history.is_some()
    }

    pub fn fingerprint(&self) -> Fingerprint {
        Fingerprint { sha256: self.sha256.clone().unwrap_or_default(), commit: self.commit.clone() }
    }

    pub fn with_fingerprint(&self, fingerprint: Option<Fingerprint>) -> Self {
        let (sha256, commit) = fingerprint.map(|files| (files.sha256, files.commit)).unzip();
        Self { format_version: FORMAT_VERSION, sha256, commit: commit.flatten(), ..self.clone() }
    }

    /// Returns whether an adapter that was read for one record can serve the other.
    pub fn has_same_files(&self, other: &Self) -> bool {
        let hashes_differ =
            self.sha256.is_some() && other.sha256.is_some() && self.sha256 != other.sha256;
        self.revision == other.revision && self.path == other.path && !hashes_differ
    }
}

/// Returns a random number among the integers that every JSON reader keeps exact.
pub fn random_id() -> u64 {
    fastrand::u64(1..1 << 53)
}
