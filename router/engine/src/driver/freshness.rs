//! Decides when a cached adapter's source is checked again, and what requests get meanwhile.
//!
//! A check starts in the background once the last one is half an interval old, so a busy adapter's
//! requests never wait. A request waits for the check only if the last one is a whole interval old.

use lorabay_types::proto::SourceVersion;
use lorabay_types::{Error, ErrorKind};
use std::time::{Duration, Instant};

/// A source that takes longer to answer counts as down for the requests that wait.
const MAX_CHECK_WAIT: Duration = Duration::from_secs(5);
/// The delay between checks while requests are refused, unless the source asks for a longer one.
const RETRY_DELAY_S: u32 = 2;

#[derive(Clone, Copy)]
pub struct RevalidationPolicy {
    /// How long a confirmation by the source stays valid.
    pub interval: Duration,
    /// How long it stays valid while the source is down. `None` means until the source is back.
    pub max_staleness: Option<Duration>,
    /// When the tenants or the directory's listing last changed. Earlier confirmations are invalid.
    pub not_before: Option<Instant>,
    /// The router compares the files at each request, and handles those that are being written.
    pub watches_files: bool,
}

impl RevalidationPolicy {
    pub fn is_unchanged(&self, cached: &SourceVersion, current: &SourceVersion) -> bool {
        current.files == cached.files
            || (self.watches_files && current.directory == cached.directory)
    }

    fn age(&self, answered_at: Instant, now: Instant) -> Duration {
        if self.not_before.is_some_and(|change| answered_at < change) {
            return Duration::MAX;
        }
        now.saturating_duration_since(answered_at)
    }
}

/// What a check has found.
#[derive(Clone, Debug, PartialEq)]
pub enum CheckResult {
    Unchanged,
    SourceDown(Error),
    /// The source has other files or none. The adapter with this version number takes over.
    Outdated {
        successor: u64,
    },
}

/// What a request for the cached copy gets.
#[derive(Debug, PartialEq)]
pub enum RevalidationDecision {
    Serve,
    Replace { successor: u64 },
    Refuse(Error),
}

/// How a request waits for the running check.
#[derive(Debug, PartialEq)]
pub enum CheckWait {
    No,
    Until(Instant),
    UntilFinished,
}

/// What is known of a cached copy's source.
pub struct Freshness {
    pub version: SourceVersion,
    /// When the source last confirmed that this copy is current, and that its caller may read it.
    confirmed_at: Instant,
    /// This equals `confirmed_at`, or is the time at which a later check failed.
    checked_at: Instant,
    last_result: CheckResult,
    /// When the running check began.
    pub checking_since: Option<Instant>,
}

impl Freshness {
    /// Creates the state of a copy whose download began at `started_at`.
    pub fn new(version: SourceVersion, started_at: Instant) -> Self {
        Self {
            version,
            confirmed_at: started_at,
            checked_at: started_at,
            last_result: CheckResult::Unchanged,
            checking_since: None,
        }
    }

    /// Returns whether the caller must now run a check, and report it to [`Self::end_check`].
    pub fn begin_check_if_due(&mut self, policy: &RevalidationPolicy, now: Instant) -> bool {
        let normal_delay = policy.interval / 2;
        let delay = match &self.last_result {
            CheckResult::Outdated { .. } => return false,
            CheckResult::SourceDown(error) if self.is_too_stale(policy, now) => {
                let seconds = error.retry_after_s.unwrap_or(0).max(RETRY_DELAY_S);
                normal_delay.min(Duration::from_secs(seconds.into()))
            }
            CheckResult::SourceDown(_) | CheckResult::Unchanged => normal_delay,
        };
        let is_due = self.checking_since.is_none() && policy.age(self.checked_at, now) >= delay;
        if is_due {
            self.checking_since = Some(now);
        }
        is_due
    }

    pub fn end_check(&mut self, result: CheckResult, now: Instant) {
        let started_at = self.checking_since.take().unwrap_or(now);
        match result {
            CheckResult::Unchanged => self.set_confirmed(started_at),
            CheckResult::SourceDown(_) => self.checked_at = now,
            CheckResult::Outdated { .. } => {}
        }
        self.last_result = result;
    }

    /// Records that the router itself has seen the files unchanged, which replaces a check. The
    /// first check after `not_before` must still go to the shard.
    pub fn confirm(&mut self, policy: &RevalidationPolicy, now: Instant) {
        let is_checked = policy.not_before.is_none_or(|change| self.confirmed_at >= change);
        if is_checked && !matches!(self.last_result, CheckResult::Outdated { .. }) {
            self.set_confirmed(now);
            self.last_result = CheckResult::Unchanged;
        }
    }

    /// Returns how a request that arrives at `now` must wait for the running check.
    pub fn wait(&self, policy: &RevalidationPolicy, now: Instant) -> CheckWait {
        match self.checking_since {
            Some(_) if self.is_too_stale(policy, now) => CheckWait::UntilFinished,
            Some(started_at) if policy.age(self.checked_at, now) >= policy.interval => {
                CheckWait::Until(started_at + MAX_CHECK_WAIT)
            }
            _ => CheckWait::No,
        }
    }

    /// Decides what a request gets once it has waited as [`Self::wait`] said.
    pub fn decide(&self, policy: &RevalidationPolicy, arrival: Instant) -> RevalidationDecision {
        match &self.last_result {
            CheckResult::Outdated { successor } if !self.is_fresh(policy, arrival) => {
                RevalidationDecision::Replace { successor: *successor }
            }
            CheckResult::SourceDown(error) if self.is_too_stale(policy, arrival) => {
                let reason = format!(
                    "the Hub has not confirmed this token's access within --hub-token-ttl-s: {error}"
                );
                let retry_after_s = error.retry_after_s;
                RevalidationDecision::Refuse(Error {
                    retry_after_s,
                    ..ErrorKind::Unavailable.error(reason)
                })
            }
            _ => RevalidationDecision::Serve,
        }
    }

    /// Returns whether the source confirmed this copy less than an interval ago.
    pub fn is_fresh(&self, policy: &RevalidationPolicy, now: Instant) -> bool {
        policy.age(self.confirmed_at, now) < policy.interval
    }

    fn is_too_stale(&self, policy: &RevalidationPolicy, now: Instant) -> bool {
        policy.max_staleness.is_some_and(|limit| policy.age(self.confirmed_at, now) >= limit)
    }

    fn set_confirmed(&mut self, at: Instant) {
        self.confirmed_at = self.confirmed_at.max(at);
        self.checked_at = self.checked_at.max(at);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PUBLIC: RevalidationPolicy = RevalidationPolicy {
        interval: Duration::from_secs(60),
        max_staleness: None,
        not_before: None,
        watches_files: false,
    };
    const PRIVATE: RevalidationPolicy =
        RevalidationPolicy { max_staleness: Some(Duration::from_secs(300)), ..PUBLIC };

    /// Sends a request at each of these seconds after the download. A check takes no time, but
    /// ends only after its request, unless that waits for it.
    fn simulate(
        policy: RevalidationPolicy,
        seconds: impl IntoIterator<Item = u64>,
        source: impl Fn(u64) -> CheckResult,
    ) -> Trace {
        let start = Instant::now();
        let mut freshness = Freshness::new(SourceVersion::default(), start);
        let mut trace = Trace::default();
        for second in seconds {
            let now = start + Duration::from_secs(second);
            if freshness.begin_check_if_due(&policy, now) {
                assert!(!freshness.begin_check_if_due(&policy, now));
                trace.checks.push(second);
            }
            if freshness.wait(&policy, now) != CheckWait::No {
                freshness.end_check(source(second), now);
                trace.waits.push(second);
            }
            if freshness.decide(&policy, now) != RevalidationDecision::Serve {
                trace.not_served.push(second);
            }
            if freshness.checking_since.is_some() {
                freshness.end_check(source(second), now);
            }
        }
        trace
    }

    #[derive(Default)]
    struct Trace {
        checks: Vec<u64>,
        waits: Vec<u64>,
        not_served: Vec<u64>,
    }

    fn down() -> CheckResult {
        CheckResult::SourceDown(ErrorKind::Unavailable.error("down"))
    }

    #[test]
    fn a_busy_adapter_is_checked_twice_an_interval_and_never_waits() {
        for result in [CheckResult::Unchanged, down()] {
            let trace = simulate(PUBLIC, 0..1000, |_| result.clone());
            assert_eq!(trace.checks, Vec::from_iter((30..1000).step_by(30)));
            assert!(trace.waits.is_empty() && trace.not_served.is_empty());
        }
    }

    #[test]
    fn no_request_gets_old_files_an_interval_after_they_changed() {
        for period in 1..130 {
            for changed_at in [1, 29, 30, 31, 59, 61, 200] {
                let source = |second| match second < changed_at {
                    true => CheckResult::Unchanged,
                    false => CheckResult::Outdated { successor: 1 },
                };
                let seconds = (0..600).step_by(period);
                let trace = simulate(PUBLIC, seconds.clone(), source);
                let mut late = seconds.filter(|second| *second >= changed_at + 60);
                assert!(late.all(|second| trace.not_served.contains(&second)));
                assert!(trace.not_served[0] >= changed_at);
            }
        }
    }

    #[test]
    fn a_token_stops_working_in_a_long_outage_and_works_again_after_it() {
        let source = |second| if second < 400 { down() } else { CheckResult::Unchanged };
        let trace = simulate(PRIVATE, 0..500, source);
        assert_eq!(trace.not_served, Vec::from_iter(300..400));
        assert_eq!(simulate(PRIVATE, [1000], |_| down()).not_served, [1000]);
    }

    #[test]
    fn a_source_that_hangs_holds_up_requests_briefly_unless_a_token_has_lapsed() {
        let start = Instant::now();
        let now = start + Duration::from_secs(1000);
        let mut freshness = Freshness::new(SourceVersion::default(), start);
        assert!(freshness.begin_check_if_due(&PUBLIC, now));
        let later = now + Duration::from_secs(20);
        assert_eq!(freshness.wait(&PUBLIC, later), CheckWait::Until(now + MAX_CHECK_WAIT));
        assert_eq!(freshness.wait(&PRIVATE, later), CheckWait::UntilFinished);
    }

    #[test]
    fn unchanged_files_save_a_check_only_if_nothing_else_has_changed() {
        let start = Instant::now();
        let now = start + Duration::from_secs(1000);
        let changed = RevalidationPolicy { not_before: Some(now), ..PUBLIC };
        for (policy, needs_check) in [(PUBLIC, false), (changed, true)] {
            let mut freshness = Freshness::new(SourceVersion::default(), start);
            freshness.confirm(&policy, now);
            assert_eq!(freshness.begin_check_if_due(&policy, now), needs_check);
        }
    }
}
