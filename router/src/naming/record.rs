//! What a name means, as the registry stores it.

use super::history::History;
use crate::proto::Fingerprint;
use crate::tenant::TenantId;
use serde::{Deserialize, Serialize};

pub const FORMAT_VERSION: u32 = 2;

/// Each tenant has names of its own.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Name {
    #[serde(default, skip_serializing_if = "TenantId::is_operator")]
    pub tenant: TenantId,
    #[serde(rename = "name")]
    pub text: String,
}

impl Name {
    pub fn new(tenant: TenantId, text: &str) -> Self {
        Self { tenant, text: text.into() }
    }

    pub fn operators(text: &str) -> Self {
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
pub struct Record {
    format_version: u32,
    #[serde(flatten)]
    pub name: Name,
    pub path: Option<String>,
    /// Random, so that replicas notice a load of the same path.
    pub version: u64,
    /// Of the files as they were first read. A record without it gets it then.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sha256: Option<String>,
    /// Of an adapter from the Hub.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    commit: Option<String>,
    /// Of an uploaded name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub history: Option<History>,
    /// The last version number of the name's deleted uploads, so that none is used again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deleted_through: Option<u32>,
    #[serde(skip)]
    pub persistence: Persistence,
}

impl Record {
    pub fn new(name: &Name, path: Option<&str>) -> Self {
        Self {
            format_version: FORMAT_VERSION,
            name: name.clone(),
            path: path.map(Into::into),
            version: random_id(),
            sha256: None,
            commit: None,
            history: None,
            deleted_through: None,
            persistence: Persistence::Registry,
        }
    }

    pub fn uploaded(name: &Name, history: History) -> Self {
        Self { history: Some(history), ..Self::new(name, None) }
    }

    pub fn given_at_start(name: &str, path: &str) -> Self {
        Self { persistence: Persistence::Flag, ..Self::new(&Name::operators(name), Some(path)) }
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

    pub fn with(&self, fingerprint: Option<Fingerprint>) -> Self {
        let (sha256, commit) = fingerprint.map(|files| (files.sha256, files.commit)).unzip();
        Self { sha256, commit: commit.flatten(), ..self.clone() }
    }

    /// Whether an adapter that was read for one of the two will do for the other.
    pub fn agrees_with(&self, other: &Self) -> bool {
        (self.version, &self.path) == (other.version, &other.path)
            && self.sha256.as_ref().zip(other.sha256.as_ref()).is_none_or(|(own, its)| own == its)
    }
}

/// Within the integers that every JSON reader keeps exact.
pub fn random_id() -> u64 {
    fastrand::u64(1..1 << 53)
}
