//! Distinguishes stuck shards from slow ones. A shard answers pings even during a step, so missed
//! pings soon reveal a stopped or hung process. Steps and moves get a much longer timeout.
//!
//! Time is counted in ticks, so that a pause of the whole machine does not count as a timeout.

use anyhow::{Result, ensure};
use std::time::Duration;

/// /health fails once the shards have been silent for this long.
const UNHEALTHY_SILENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub struct ShardTimeouts {
    /// Limits the time without any response, even to a ping (`--shard-timeout-s`).
    pub silence: Duration,
    /// Limits one step or one adapter's move (`--step-timeout-s`).
    pub step: Duration,
    /// Limits one adapter's download (`--download-timeout-s`).
    pub download: Duration,
}

/// Counts the responses that are outstanding on one stream, and times the wait for the next.
#[derive(Default)]
pub struct PendingResponses {
    count: usize,
    waited: Duration,
}

impl PendingResponses {
    pub fn record_request(&mut self) {
        self.count += 1;
    }

    pub fn record_response(&mut self) {
        *self = Self { count: self.count.saturating_sub(1), waited: Duration::ZERO };
    }
}

#[derive(Default)]
pub struct Watchdog {
    pub steps: PendingResponses,
    pub moves: PendingResponses,
    silence: Duration,
    age: Duration,
}

impl Watchdog {
    pub fn record_activity(&mut self) {
        self.silence = Duration::ZERO;
    }

    /// Advances the clock, and fails if a timeout has passed.
    pub fn tick(&mut self, elapsed: Duration, timeouts: ShardTimeouts) -> Result<()> {
        let was_healthy = self.unhealthy_reason(timeouts).is_none();
        self.age += elapsed;
        self.silence += elapsed;
        ensure!(
            self.silence <= timeouts.silence,
            "a shard has been silent for longer than --shard-timeout-s"
        );
        for (pending, operation) in
            [(&mut self.steps, "a step"), (&mut self.moves, "an adapter's move")]
        {
            if pending.count > 0 {
                pending.waited += elapsed;
            }
            ensure!(
                pending.waited <= timeouts.step,
                "{operation} has taken longer than --step-timeout-s"
            );
        }
        if let Some(reason) = self.unhealthy_reason(timeouts).filter(|_| was_healthy) {
            tracing::warn!("/health fails: {reason}");
        }
        Ok(())
    }

    /// Returns why /health fails, although the shards may still recover.
    pub fn unhealthy_reason(&self, timeouts: ShardTimeouts) -> Option<&'static str> {
        if self.silence >= UNHEALTHY_SILENCE {
            Some("a shard is silent")
        } else if self.steps.waited >= timeouts.silence {
            Some("a step is overdue")
        } else {
            None
        }
    }

    /// Returns the time from the start to the last sign of progress.
    pub fn healthy_time(&self) -> Duration {
        self.age - self.silence.max(self.steps.waited).max(self.moves.waited)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);
    const TIMEOUTS: ShardTimeouts = ShardTimeouts {
        silence: Duration::from_secs(10),
        step: Duration::from_secs(100),
        download: Duration::MAX,
    };

    /// Returns the second in which the watchdog gives up, and its reason.
    fn first_timeout(mut each_second: impl FnMut(&mut Watchdog, u32)) -> Option<(u32, String)> {
        let mut watchdog = Watchdog::default();
        (1..1000).find_map(|second| {
            each_second(&mut watchdog, second);
            Some((second, watchdog.tick(SECOND, TIMEOUTS).err()?.to_string()))
        })
    }

    #[test]
    fn slow_steps_and_idleness_are_not_faults() {
        assert_eq!(first_timeout(|watchdog, _| watchdog.record_activity()), None);
        let slow = |watchdog: &mut Watchdog, second| {
            watchdog.record_activity();
            if second % 100 == 0 {
                watchdog.steps.record_response();
                watchdog.steps.record_request();
            }
        };
        assert_eq!(first_timeout(slow), None);
    }

    #[test]
    fn health_fails_before_a_restart_and_until_there_is_progress() {
        for (answers_pings, seconds) in [(false, 5), (true, 10)] {
            let mut watchdog = Watchdog::default();
            watchdog.steps.record_request();
            for _ in 0..seconds {
                assert_eq!(watchdog.unhealthy_reason(TIMEOUTS), None);
                if answers_pings {
                    watchdog.record_activity();
                }
                watchdog.tick(SECOND, TIMEOUTS).unwrap();
            }
            assert!(watchdog.unhealthy_reason(TIMEOUTS).is_some());
            watchdog.record_activity();
            watchdog.steps.record_response();
            assert_eq!(watchdog.unhealthy_reason(TIMEOUTS), None);
        }
    }

    #[test]
    fn silence_is_noticed_long_before_a_step_or_move_that_never_ends() {
        let (second, cause) = first_timeout(|_, _| ()).unwrap();
        assert!(second == 11 && cause.contains("--shard-timeout-s"));
        for is_step in [true, false] {
            let (second, cause) = first_timeout(|watchdog, _| {
                watchdog.record_activity();
                if is_step { &mut watchdog.steps } else { &mut watchdog.moves }.record_request();
            })
            .unwrap();
            assert!(second == 101 && cause.contains("--step-timeout-s"));
        }
    }
}
