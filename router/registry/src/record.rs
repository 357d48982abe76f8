//! What a name means, as the registry stores it.

use crate::history::{UploadedVersion, VersionHistory};
use lorabay_types::proto::Fingerprint;
use lorabay_types::{Error, TenantId};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// The newest format, of which each earlier one is a subset. Format 1 has no `tenant` or `history`,
/// and format 2 has no split and always a current version.
pub const FORMAT_VERSION: u32 = 3;
/// A record that needs no newer format is written in this one, so that replicas of an earlier
/// release keep serving its name during an upgrade.
const BASIC_FORMAT_VERSION: u32 = 2;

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

    /// Adds the name to an error of a change to it.
    pub fn annotate(&self, error: Error) -> Error {
        error.with_message(format!("Adapter '{}': {error}", self.text))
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
    /// It is the SHA-256 of what `sha256sum` prints for those files, sorted by name.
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
            format_version: BASIC_FORMAT_VERSION,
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

    /// Returns the record that gives an uploaded name this history, in place of `old`.
    pub fn uploaded(name: &AdapterName, old: Option<&Self>, history: VersionHistory) -> Self {
        let is_only_staged = history.current.is_none();
        let needs_format_3 = is_only_staged || history.split.is_some();
        Self {
            format_version: if needs_format_3 { FORMAT_VERSION } else { BASIC_FORMAT_VERSION },
            history: Some(history),
            // Staging leaves the bare name as it was, so a deleted one stays deleted.
            deleted_through: old.filter(|_| is_only_staged).and_then(|old| old.deleted_through),
            ..Self::new(name, None)
        }
    }

    /// Returns the record that unloads or deletes a name, in place of `old`. Staged versions have
    /// never decided what the bare name means, and so neither does their removal.
    pub fn removed(name: &AdapterName, old: Option<&Self>) -> Self {
        match old.and_then(|old| old.history.as_ref()) {
            Some(history) if history.current.is_none() => {
                Self::uploaded(name, old, VersionHistory::starting_after(history.latest))
            }
            _ => Self::new(name, None),
        }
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

    pub fn is_current(&self, version: &UploadedVersion) -> bool {
        self.history.as_ref().is_some_and(|history| history.current == Some(version.version))
    }

    /// Returns whether the name has a path, or any stored version.
    pub fn is_loaded(&self) -> bool {
        self.path.is_some() || !self.versions().is_empty()
    }

    /// Returns whether requests for the bare name get an adapter from this record.
    pub fn takes_traffic(&self) -> bool {
        self.path.is_some()
            || self.history.as_ref().is_some_and(|history| history.current.is_some())
    }

    pub fn fingerprint(&self) -> Fingerprint {
        Fingerprint { sha256: self.sha256.clone().unwrap_or_default(), commit: self.commit.clone() }
    }

    pub fn with_fingerprint(&self, fingerprint: Option<Fingerprint>) -> Self {
        let (sha256, commit) = fingerprint.map(|files| (files.sha256, files.commit)).unzip();
        let format_version = self.format_version.max(BASIC_FORMAT_VERSION);
        Self { format_version, sha256, commit: commit.flatten(), ..self.clone() }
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
