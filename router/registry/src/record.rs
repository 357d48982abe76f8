//! What a name means, as the registry stores it.

use crate::history::VersionHistory;
use lorabay_types::TenantId;
use lorabay_types::proto::Fingerprint;
use serde::{Deserialize, Serialize};

pub const FORMAT_VERSION: u32 = 2;

/// Each tenant has names of its own.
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
}

/// Where a record is kept.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Persistence {
    #[default]
    Registry,
    /// A flag or a catalog gives it at each start.
    Flag,
    /// A load or an unload on a server whose registry stores only uploads.
    Memory,
}

/// With neither a path nor a history, it records an unload or a deletion.
#[derive(Clone, Serialize, Deserialize)]
pub struct AdapterRecord {
    format_version: u32,
    #[serde(flatten)]
    pub name: AdapterName,
    pub path: Option<String>,
    /// Random, so that replicas notice a load of the same path.
    #[serde(rename = "version")]
    pub revision: u64,
    /// Of the files as they were first read. A record without it gets it then.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sha256: Option<String>,
    /// Of an adapter from the Hub.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    commit: Option<String>,
    /// Of an uploaded name.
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
            persistence: Persistence::Registry,
        }
    }

    pub fn uploaded(name: &AdapterName, history: VersionHistory) -> Self {
        Self { history: Some(history), ..Self::new(name, None) }
    }

    pub fn from_flag(name: &str, path: &str) -> Self {
        Self {
            persistence: Persistence::Flag,
            ..Self::new(&AdapterName::of_operator(name), Some(path))
        }
    }

    pub fn is_in_registry(&self) -> bool {
        self.persistence == Persistence::Registry
    }

    /// The last version number that an upload has had under this name.
    pub fn latest_version(&self) -> Option<u32> {
        self.history.as_ref().map(|history| history.latest).or(self.deleted_through)
    }

    pub fn is_loaded(&self) -> bool {
        self.path.is_some() || self.history.is_some()
    }

    pub fn fingerprint(&self) -> Fingerprint {
        Fingerprint { sha256: self.sha256.clone().unwrap_or_default(), commit: self.commit.clone() }
    }

    pub fn with_fingerprint(&self, fingerprint: Option<Fingerprint>) -> Self {
        let (sha256, commit) = fingerprint.map(|files| (files.sha256, files.commit)).unzip();
        Self { sha256, commit: commit.flatten(), ..self.clone() }
    }

    /// Whether an adapter that was read for one of the two will do for the other.
    pub fn has_same_files(&self, other: &Self) -> bool {
        (self.revision, &self.path) == (other.revision, &other.path)
            && self.sha256.as_ref().zip(other.sha256.as_ref()).is_none_or(|(own, its)| own == its)
    }
}

/// Within the integers that every JSON reader keeps exact.
pub fn random_id() -> u64 {
    fastrand::u64(1..1 << 53)
}
