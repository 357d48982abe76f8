//! The versions of an uploaded name, and which of them take its traffic.

use crate::traffic::{Activation, Routing, TrafficSplit};
use lorabay_types::{Error, ErrorKind, Result, require};
use serde::{Deserialize, Serialize};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct VersionHistory {
    /// The version that gets all traffic, or that had it before the split. It is `None` while the
    /// name has only staged versions.
    pub current: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub split: Option<TrafficSplit>,
    /// The last number that was given out. None is used twice.
    pub latest: u32,
    /// The stored versions, oldest first.
    pub versions: Vec<UploadedVersion>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct UploadedVersion {
    pub version: u32,
    /// The version that was current until this one was promoted.
    pub replaced: Option<u32>,
    /// Whether it has never been current. A rollback does not choose such a version.
    #[serde(rename = "staged", default, skip_serializing_if = "std::ops::Not::not")]
    pub is_staged: bool,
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
        Ok(&self.versions[self.index_of(number)?])
    }

    /// Returns the version that a request for the bare name gets, unless all are staged.
    pub fn route(&self, name: &str, routing: Routing) -> Option<u32> {
        match &self.split {
            Some(split) if routing != Routing::Current => split.choose(name, routing),
            _ => self.current,
        }
    }

    /// Returns the share of the requests for the bare name that a version gets.
    pub fn share_of(&self, number: u32) -> f64 {
        match &self.split {
            Some(split) => split.shares().get(&number).copied().unwrap_or(0.0),
            None => f64::from(self.current == Some(number)),
        }
    }

    /// Returns the version that a rollback activates. During a split, that is the current one.
    pub fn rollback_target(&self) -> Option<u32> {
        if self.split.is_some() { self.current } else { self.previous() }
    }

    /// Gives a new version the next number and, unless it is staged, all traffic. It then drops the
    /// oldest versions beyond `max_versions`, but none that the traffic or a rollback needs.
    pub fn push(&mut self, new: UploadedVersion, max_versions: Option<usize>) {
        self.latest = self.latest.saturating_add(1);
        let is_staged = new.is_staged;
        self.versions.push(UploadedVersion { version: self.latest, ..new });
        if !is_staged {
            self.make_current(self.versions.len() - 1);
        }
        let Some(limit) = max_versions else { return };
        let previous = self.previous().filter(|_| limit > 1);
        let can_drop = |number: &u32| {
            *number != self.latest && Some(*number) != previous && !self.is_in_use(*number)
        };
        let num_excess = self.versions.len().saturating_sub(limit);
        let dropped = Vec::from_iter(self.numbers().filter(can_drop).take(num_excess));
        self.versions.retain(|stored| dropped.binary_search(&stored.version).is_err());
    }

    pub fn activate(&mut self, activation: &Activation) -> Result<()> {
        let split = match *activation {
            Activation::Version(number) => TrafficSplit::new([(number, 1.0)].into())?,
            Activation::Canary { version, share } => self.canary_split(version, share)?,
            Activation::Split(ref shares) => {
                shares.keys().try_for_each(|number| self.get(*number).map(drop))?;
                TrafficSplit::new(shares.clone())?
            }
        };
        let oldest = *split.shares().keys().next().expect("the shares add up to 1");
        let is_single = split.shares().len() == 1;
        // A split needs a current version, to which a rollback returns.
        if is_single || self.current.is_none() {
            self.make_current(self.index_of(oldest)?);
        }
        self.split = (!is_single).then_some(split);
        Ok(())
    }

    pub fn remove(&mut self, number: u32) -> Result<()> {
        let index = self.index_of(number)?;
        require!(self.current != Some(number), "version {number} is the current one");
        require!(
            !self.is_in_use(number),
            "version {number} has a share of the traffic; end the split first"
        );
        self.versions.remove(index);
        Ok(())
    }

    /// Returns the error for a request for the bare name, while no version is current.
    pub fn only_staged_error(&self, name: &str) -> Error {
        let newest = self.numbers().last().unwrap_or(0);
        let advice = format!("promote one, or ask for '{name}@{newest}'");
        ErrorKind::AdapterNotFound.error(format!("all its versions are staged; {advice}"))
    }

    pub fn size(&self) -> u64 {
        self.versions.iter().map(|stored| stored.size).sum()
    }

    fn numbers(&self) -> impl Iterator<Item = u32> {
        self.versions.iter().map(|stored| stored.version)
    }

    fn index_of(&self, number: u32) -> Result<usize> {
        self.versions.iter().rposition(|stored| stored.version == number).ok_or_else(|| {
            let numbers = Vec::from_iter(self.numbers().map(|number| number.to_string()));
            let others = match numbers.is_empty() {
                true => String::new(),
                false => format!(", but only {}", numbers.join(", ")),
            };
            ErrorKind::AdapterNotFound.error(format!("it has no version {number}{others}"))
        })
    }

    fn is_in_use(&self, number: u32) -> bool {
        self.current == Some(number) || self.share_of(number) > 0.0
    }

    /// Returns the version that the current one replaced. If that has been deleted, it returns the
    /// next lower one that has ever been current.
    fn previous(&self) -> Option<u32> {
        let current = self.get(self.current?).ok()?;
        let is_earlier =
            |stored: &&UploadedVersion| stored.version < current.version && !stored.is_staged;
        let replaced = current.replaced.and_then(|number| self.get(number).ok());
        replaced.or_else(|| self.versions.iter().rfind(is_earlier)).map(|stored| stored.version)
    }

    fn make_current(&mut self, index: usize) {
        let previous = self.previous();
        let target = &mut self.versions[index];
        // A step back leaves `replaced` alone, so that the next rollback goes further back.
        let is_step_forward =
            Some(target.version) > self.current && Some(target.version) != previous;
        if target.is_staged || is_step_forward {
            target.replaced = self.current;
        }
        target.is_staged = false;
        self.current = Some(target.version);
        self.split = None;
    }

    fn canary_split(&self, version: u32, share: f64) -> Result<TrafficSplit> {
        self.get(version)?;
        if share == 1.0 {
            return TrafficSplit::new([(version, share)].into());
        }
        let Some(current) = self.current else {
            let message =
                "no version is current to take the rest of the traffic; promote one first";
            return Err(ErrorKind::InvalidRequest.error(message));
        };
        require!(
            version != current,
            "version {version} is the current one, which gets what another version's share leaves"
        );
        TrafficSplit::canary(current, version, share)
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

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    impl VersionHistory {
        fn upload(&mut self, is_staged: bool, max_versions: Option<usize>) -> Vec<u32> {
            self.push(UploadedVersion { is_staged, ..UploadedVersion::default() }, max_versions);
            self.numbers().collect()
        }

        fn roll_back(&mut self) -> Option<u32> {
            self.activate(&Activation::Version(self.rollback_target()?)).unwrap();
            self.current
        }
    }

    /// Uploads a version for each flag, which says whether it is staged.
    fn history_of(are_staged: &[bool]) -> VersionHistory {
        let mut history = VersionHistory::default();
        are_staged.iter().for_each(|is_staged| _ = history.upload(*is_staged, None));
        history
    }

    fn canary(version: u32, share: f64) -> Activation {
        Activation::Canary { version, share }
    }

    #[test]
    fn the_oldest_versions_go_first_but_not_the_one_that_was_current() {
        let mut history = history_of(&[false; 3]);
        assert_eq!(history.upload(false, Some(3)), [2, 3, 4]);
        history.activate(&Activation::Version(2)).unwrap();
        assert!(history.remove(2).is_err() && history.remove(4).is_ok());
        assert_eq!((history.upload(false, Some(2)), history.current), (vec![2, 5], Some(5)));
        assert_eq!(history.upload(false, Some(1)), [6]);
        assert_eq!(history.upload(false, None), [6, 7]);
    }

    #[test]
    fn staged_uploads_drop_neither_a_split_nor_the_previous_version() {
        let mut history = history_of(&[false, false, true]);
        history.activate(&canary(3, 0.1)).unwrap();
        assert_eq!(history.upload(true, Some(2)), [1, 2, 3, 4]);
        assert_eq!(history.upload(true, Some(1)), [2, 3, 5]);
        assert!(history.remove(3).unwrap_err().message.contains("end the split"));
        assert_eq!([2, 3, 5].map(|number| history.share_of(number)), [0.9, 0.1, 0.0]);
        // An upload that is not staged takes all traffic.
        assert_eq!(history.upload(false, Some(2)), [2, 6]);
        assert_eq!((history.share_of(6), history.rollback_target()), (1.0, Some(2)));
    }

    #[test]
    fn rollbacks_end_a_split_and_then_retrace_the_promotions() {
        let mut history = history_of(&[false, true, false, true, true]);
        history.activate(&Activation::Version(2)).unwrap();
        history.activate(&Activation::Split([(4, 0.5), (5, 0.5)].into())).unwrap();
        assert!(history.remove(2).is_err());
        assert_eq!([(); 4].map(|()| history.roll_back()), [Some(2), Some(3), Some(1), None]);
        assert_eq!(history.share_of(1), 1.0);
    }

    #[test]
    fn a_rollback_skips_versions_that_were_never_current() {
        let mut history = history_of(&[false, true, false, false]);
        history.remove(3).unwrap();
        assert_eq!(history.roll_back(), Some(1));
        assert_eq!(history_of(&[true, false]).rollback_target(), None);
    }

    #[test]
    fn a_name_with_only_staged_versions_takes_no_traffic() {
        let mut history = history_of(&[true, true]);
        assert_eq!(history.route("sql", Routing::Random), None);
        assert!(history.activate(&canary(2, 0.1)).unwrap_err().message.contains("promote one"));
        history.activate(&Activation::Split([(1, 0.5), (2, 0.5)].into())).unwrap();
        assert_eq!(history.roll_back(), Some(1));
    }

    proptest! {
        #![proptest_config(lorabay_types::seeded!(200))]

        #[test]
        fn the_versions_that_take_traffic_are_always_stored(
            limit in proptest::option::of(1..4_usize),
            changes in proptest::collection::vec((0..6, 1..8_u32, 1..8_u32, 0..=4), 0..30),
        ) {
            let mut history = VersionHistory::default();
            for (kind, first, second, quarters) in changes {
                let share = f64::from(quarters) / 4.0;
                let split = Activation::Split([(first, share), (second, 1.0 - share)].into());
                match kind {
                    0 | 1 => _ = history.upload(kind == 0, limit),
                    2 => _ = history.activate(&canary(first, share)),
                    3 => _ = history.activate(&split),
                    4 => _ = history.remove(first),
                    _ => _ = history.roll_back(),
                }
                let total: f64 = history.numbers().map(|number| history.share_of(number)).sum();
                prop_assert_eq!(total, f64::from(history.current.is_some()));
                prop_assert!(history.current.is_none_or(|number| history.get(number).is_ok()));
            }
        }
    }
}
