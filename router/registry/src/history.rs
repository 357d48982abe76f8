//! The versions of an uploaded name.

use lorabay_types::{ErrorKind, Result, require};
use serde::{Deserialize, Serialize};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct VersionHistory {
    pub current: u32,
    /// The last number that was given out. None is used twice.
    pub latest: u32,
    /// The stored versions, oldest first.
    pub versions: Vec<UploadedVersion>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct UploadedVersion {
    pub version: u32,
    /// The version that was current until this one was uploaded.
    pub replaced: Option<u32>,
    /// A random number that names the version's directory.
    pub id: u64,
    /// The digest of the weights, in the dtype of the server that received them.
    pub digest: String,
    /// The hash of the files.
    pub sha256: String,
    pub size: u64,
    /// The time of the upload, in seconds since 1970.
    pub created: u64,
}

impl VersionHistory {
    /// Returns an empty history, whose first version gets the number after `latest`.
    pub fn starting_after(latest: u32) -> Self {
        Self { latest, ..Self::default() }
    }

    pub fn get(&self, number: u32) -> Result<&UploadedVersion> {
        self.versions.iter().rfind(|stored| stored.version == number).ok_or_else(|| {
            let numbers =
                Vec::from_iter(self.versions.iter().map(|stored| stored.version.to_string()));
            ErrorKind::AdapterNotFound
                .error(format!("it has no version {number}, but only {}", numbers.join(", ")))
        })
    }

    /// Gives a new version the next number, and makes it current.
    pub fn push(&mut self, new: UploadedVersion, max_versions: Option<usize>) {
        self.latest = self.latest.saturating_add(1);
        self.make_room(max_versions);
        let replaced = (self.current > 0).then_some(self.current);
        self.versions.push(UploadedVersion { version: self.latest, replaced, ..new });
        self.current = self.latest;
    }

    /// Drops versions until one more fits the limit. The oldest go first, but the current one goes
    /// last, so that a rollback can undo the next upload.
    pub fn make_room(&mut self, max_versions: Option<usize>) {
        while max_versions.is_some_and(|limit| self.versions.len() >= limit.max(1)) {
            let oldest = self.versions.iter().position(|stored| stored.version != self.current);
            self.versions.remove(oldest.unwrap_or(0));
        }
    }

    pub fn activate(&mut self, number: u32) -> Result<()> {
        self.current = self.get(number)?.version;
        Ok(())
    }

    pub fn remove(&mut self, number: u32) -> Result<()> {
        require!(self.get(number)?.version != self.current, "version {number} is the current one");
        self.versions.retain(|stored| stored.version != number);
        Ok(())
    }

    pub fn size(&self) -> u64 {
        self.versions.iter().map(|stored| stored.size).sum()
    }
}

/// Splits an id such as `NAME@2` into the name and the version number.
pub fn split_version(id: &str) -> Option<(&str, u32)> {
    let (name, digits) = id.split_once('@')?;
    // `parse` alone would accept a leading `+`.
    if !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    Some((name, digits.parse().ok()?))
}

#[test]
fn the_oldest_versions_go_first_but_not_the_one_that_was_current() {
    let mut history = VersionHistory::default();
    let numbers =
        |history: &VersionHistory| Vec::from_iter(history.versions.iter().map(|v| v.version));
    (0..4).for_each(|_| history.push(UploadedVersion::default(), Some(3)));
    assert_eq!(numbers(&history), [2, 3, 4]);
    history.activate(2).unwrap();
    assert!(history.remove(2).is_err() && history.remove(4).is_ok());
    history.push(UploadedVersion::default(), Some(2));
    assert_eq!((numbers(&history), history.current), (vec![2, 5], 5));
    history.push(UploadedVersion::default(), Some(1));
    assert_eq!(numbers(&history), [6]);
    (0..100).for_each(|_| history.push(UploadedVersion::default(), None));
    assert_eq!(numbers(&history), Vec::from_iter(6..=106));
}
