//! Divides the requests for a name among its versions.

use lorabay_types::{Result, require};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use std::collections::BTreeMap;

/// Every version of a split is read before the split is stored, and hashed for each request.
const MAX_SPLIT_VERSIONS: usize = 16;
/// Decimal shares rarely add up to exactly 1 in binary.
const SUM_TOLERANCE: f64 = 1e-6;

/// A change to the traffic of a name.
#[derive(Clone)]
pub enum Activation {
    /// Makes a version current, and ends any split.
    Version(u32),
    /// Gives a version this share, and the current version the rest.
    Canary { version: u32, share: f64 },
    /// Gives each version its share.
    Split(BTreeMap<u32, f64>),
}

/// Decides which version of a split a request gets.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Routing {
    /// The request names no user, and gets a version at random.
    #[default]
    Random,
    /// The hash of the request's `user`, who always gets the same version of a split.
    User([u8; 32]),
    /// Ignores the split. The server's own lookups use this, such as those that pin a name.
    Current,
}

impl Routing {
    pub fn for_user(user: &str) -> Self {
        Self::User(Sha256::digest(user).into())
    }

    /// Returns a number that is uniform in `0..1`. A user's numbers are independent for each name
    /// and version, so that the same users do not try every release first.
    ///
    /// Replicas of different releases must agree on this, so it can never change.
    fn draw(&self, name: &str, version: u32) -> f64 {
        let Self::User(user) = self else { return fastrand::f64() };
        let hash = Sha256::digest([user, &version.to_be_bytes()[..], name.as_bytes()].concat());
        let bits = u32::from_be_bytes([hash[0], hash[1], hash[2], hash[3]]);
        f64::from(bits) / 2_f64.powi(32)
    }
}

/// Maps version numbers to their shares of the requests, which are positive and add up to 1.
#[derive(Clone, Serialize, Deserialize)]
pub struct TrafficSplit(BTreeMap<u32, f64>);

impl TrafficSplit {
    /// Checks the shares, and leaves out the versions whose share is 0.
    pub fn new(mut shares: BTreeMap<u32, f64>) -> Result<Self> {
        for (version, share) in &shares {
            check_share(*version, *share)?;
        }
        let sum: f64 = shares.values().sum();
        require!((sum - 1.0).abs() <= SUM_TOLERANCE, "the shares add up to {}, not 1", round(sum));
        shares.retain(|_, share| *share > 0.0);
        require!(
            shares.len() <= MAX_SPLIT_VERSIONS,
            "a split has at most {MAX_SPLIT_VERSIONS} versions"
        );
        Ok(Self(shares))
    }

    /// Returns the split that gives `version` its share, and `current` the rest.
    pub(crate) fn canary(current: u32, version: u32, share: f64) -> Result<Self> {
        check_share(version, share)?;
        Self::new(BTreeMap::from([(current, round(1.0 - share)), (version, share)]))
    }

    pub fn shares(&self) -> &BTreeMap<u32, f64> {
        &self.0
    }

    /// Returns the version that a request for `name` gets.
    ///
    /// Each version but the oldest takes its share from the users that are still left, and the
    /// oldest keeps the rest. The choice needs no state, so all replicas agree. If the newest
    /// version's share grows at the oldest's expense, users move only between those two.
    pub(crate) fn choose(&self, name: &str, routing: Routing) -> Option<u32> {
        let mut versions = self.0.iter();
        let (oldest, _) = versions.next()?;
        let mut remaining_share = 1.0;
        for (version, share) in versions {
            if routing.draw(name, *version) * remaining_share < *share {
                return Some(*version);
            }
            remaining_share -= share;
        }
        Some(*oldest)
    }
}

fn check_share(version: u32, share: f64) -> Result<()> {
    require!(
        (0.0..=1.0).contains(&share),
        "the share of version {version} is {share}, but must be from 0 to 1"
    );
    Ok(())
}

/// Removes binary noise, so that 1 - 0.7 is shown as 0.3.
fn round(share: f64) -> f64 {
    (share * 1e12).round() / 1e12 + 0.0
}

#[cfg(test)]
mod tests {
    use super::*;

    const NUM_USERS: usize = 10_000;

    fn assign(shares: &[(u32, f64)]) -> Vec<u32> {
        let split = TrafficSplit::new(shares.iter().copied().collect()).unwrap();
        let choose = |user| split.choose("sql", Routing::for_user(&format!("user-{user}")));
        (0..NUM_USERS).map(|user| choose(user).unwrap()).collect()
    }

    fn assert_has_shares(versions: &[u32], shares: &[(u32, f64)]) {
        for (version, share) in shares {
            let count = versions.iter().filter(|chosen| *chosen == version).count();
            assert!((count as f64 / NUM_USERS as f64 - share).abs() < 0.015, "{version}: {count}");
        }
    }

    #[test]
    fn each_version_gets_its_share_of_users_and_of_anonymous_requests() {
        let shares = [(1, 0.5), (2, 0.3), (7, 0.15), (9, 0.05)];
        assert_has_shares(&assign(&shares), &shares);
        fastrand::seed(0);
        let split = TrafficSplit::new(shares.into()).unwrap();
        let anonymous = (0..NUM_USERS).map(|_| split.choose("sql", Routing::Random).unwrap());
        assert_has_shares(&Vec::from_iter(anonymous), &shares);
    }

    #[test]
    fn raising_a_share_moves_users_only_to_that_version() {
        let assert_moves_only_to = |version, before: &[(u32, f64)], after: &[(u32, f64)]| {
            let moves = assign(before).into_iter().zip(assign(after));
            assert!(moves.filter(|(old, new)| old != new).all(|(_, new)| new == version));
        };
        assert_moves_only_to(2, &[(1, 0.9), (2, 0.1)], &[(1, 0.4), (2, 0.6)]);
        assert_moves_only_to(1, &[(1, 0.1), (2, 0.9)], &[(1, 0.3), (2, 0.7)]);
        assert_moves_only_to(3, &[(1, 0.8), (2, 0.2)], &[(1, 0.7), (2, 0.2), (3, 0.1)]);
        assert_moves_only_to(3, &[(1, 0.7), (2, 0.2), (3, 0.1)], &[(1, 0.3), (2, 0.2), (3, 0.5)]);
    }

    #[test]
    fn a_users_draw_never_changes() {
        // From Python's hashlib.
        assert_eq!(Routing::for_user("amy").draw("sql", 2), 1009712206.0 / 2_f64.powi(32));
    }

    #[test]
    fn each_release_is_tried_by_other_users() {
        let pairs = assign(&[(1, 0.9), (2, 0.1)]).into_iter().zip(assign(&[(2, 0.9), (3, 0.1)]));
        assert!(pairs.filter(|pair| *pair == (2, 3)).count() < NUM_USERS / 50);
    }

    #[test]
    fn bad_shares_are_refused() {
        let error_of = |shares: &[(u32, f64)]| {
            TrafficSplit::new(shares.iter().copied().collect()).err().unwrap().message
        };
        assert!(error_of(&[]).contains("add up to 0, not 1"));
        assert!(error_of(&[(1, 0.7), (2, 0.1)]).contains("add up to 0.8, not 1"));
        assert!(error_of(&[(1, 90.0), (2, 10.0)]).contains("version 1 is 90"));
        assert!(error_of(&[(1, 1.0), (2, 0.5), (3, -0.5)]).contains("version 3 is -0.5"));
        assert!(error_of(&Vec::from_iter((1..=20).map(|n| (n, 0.05)))).contains("at most 16"));
    }
}
