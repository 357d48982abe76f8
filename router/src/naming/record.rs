//! What a name means, as the registry stores it.

use crate::proto::Fingerprint;
use serde::{Deserialize, Serialize};

pub const FORMAT_VERSION: u32 = 1;

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    format_version: u32,
    pub name: String,
    /// `None` records an unload, which must also hide a name given at start.
    pub path: Option<String>,
    /// Random, so that replicas notice a load of the same path.
    pub version: u64,
    /// Of the files as they were first read. A record without it gets it then.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sha256: Option<String>,
    /// Of an adapter from the Hub.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    commit: Option<String>,
    /// By a flag or a catalog, and so not in the registry.
    #[serde(skip)]
    pub is_given_at_start: bool,
}

impl Record {
    pub fn new(name: &str, path: Option<&str>) -> Self {
        Self {
            format_version: FORMAT_VERSION,
            name: name.into(),
            path: path.map(Into::into),
            // Within the integers that every JSON reader keeps exact.
            version: fastrand::u64(1..1 << 53),
            sha256: None,
            commit: None,
            is_given_at_start: false,
        }
    }

    pub fn given_at_start(name: &str, path: &str) -> Self {
        Self { is_given_at_start: true, ..Self::new(name, Some(path)) }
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
