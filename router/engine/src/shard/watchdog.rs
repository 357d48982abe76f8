//! Tells stuck shards from slow ones. A shard answers pings beside its steps, so silence shows soon
//! that it is stopped or hung, while a step or a move may take far longer.
//!
//! Time is counted in ticks, so that a pause of the whole machine is held against nobody.

use anyhow::{Result, ensure};
use std::time::Duration;

const WORRYING_SILENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub struct ShardTimeouts {
    /// `--shard-timeout-s`
    pub silence: Duration,
    /// `--step-timeout-s`
    pub step: Duration,
    /// `--download-timeout-s`
    pub download: Duration,
}

/// The answers that are due on one stream.
#[derive(Default)]
pub struct Owed {
    count: usize,
    waited: Duration,
}

impl Owed {
    pub fn asked(&mut self) {
        self.count += 1;
    }

    pub fn answered(&mut self) {
        *self = Self { count: self.count.saturating_sub(1), waited: Duration::ZERO };
    }
}

#[derive(Default)]
pub struct Watchdog {
    pub steps: Owed,
    pub moves: Owed,
    silence: Duration,
    age: Duration,
}

impl Watchdog {
    pub fn heard(&mut self) {
        self.silence = Duration::ZERO;
    }

    pub fn tick(&mut self, length: Duration, timeouts: ShardTimeouts) -> Result<()> {
        let was_healthy = self.worry(timeouts).is_none();
        (self.age, self.silence) = (self.age + length, self.silence + length);
        ensure!(
            self.silence <= timeouts.silence,
            "a shard has been silent for longer than --shard-timeout-s"
        );
        for (owed, what) in [(&mut self.steps, "a step"), (&mut self.moves, "an adapter's move")] {
            if owed.count > 0 {
                owed.waited += length;
            }
            ensure!(owed.waited <= timeouts.step, "{what} has taken longer than --step-timeout-s");
        }
        if let Some(worry) = self.worry(timeouts).filter(|_| was_healthy) {
            tracing::warn!("/health fails: {worry}");
        }
        Ok(())
    }

    /// Why /health fails, though the shards may yet come round.
    pub fn worry(&self, timeouts: ShardTimeouts) -> Option<&'static str> {
        match () {
            () if self.silence >= WORRYING_SILENCE => Some("a shard is silent"),
            () => (self.steps.waited >= timeouts.silence).then_some("a step is overdue"),
        }
    }

    /// Up to the last sign of progress.
    pub fn worked(&self) -> Duration {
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

    /// The second in which the watchdog gives up, and why.
    fn verdict(mut each_second: impl FnMut(&mut Watchdog, u32)) -> Option<(u32, String)> {
        let mut watchdog = Watchdog::default();
        (1..1000).find_map(|second| {
            each_second(&mut watchdog, second);
            Some((second, watchdog.tick(SECOND, TIMEOUTS).err()?.to_string()))
        })
    }

    #[test]
    fn slow_steps_and_idleness_are_not_faults() {
        assert_eq!(verdict(|watchdog, _| watchdog.heard()), None);
        let slow = |watchdog: &mut Watchdog, second| {
            watchdog.heard();
            if second % 100 == 0 {
                watchdog.steps.answered();
                watchdog.steps.asked();
            }
        };
        assert_eq!(verdict(slow), None);
    }

    #[test]
    fn health_fails_before_a_restart_and_until_there_is_progress() {
        for (answers_pings, seconds) in [(false, 5), (true, 10)] {
            let mut watchdog = Watchdog::default();
            watchdog.steps.asked();
            for _ in 0..seconds {
                assert_eq!(watchdog.worry(TIMEOUTS), None);
                if answers_pings {
                    watchdog.heard();
                }
                watchdog.tick(SECOND, TIMEOUTS).unwrap();
            }
            assert!(watchdog.worry(TIMEOUTS).is_some());
            watchdog.heard();
            watchdog.steps.answered();
            assert_eq!(watchdog.worry(TIMEOUTS), None);
        }
    }

    #[test]
    fn silence_is_noticed_long_before_a_step_or_move_that_never_ends() {
        let (second, cause) = verdict(|_, _| ()).unwrap();
        assert!(second == 11 && cause.contains("--shard-timeout-s"));
        for is_step in [true, false] {
            let (second, cause) = verdict(|watchdog, _| {
                watchdog.heard();
                if is_step { &mut watchdog.steps } else { &mut watchdog.moves }.asked();
            })
            .unwrap();
            assert!(second == 101 && cause.contains("--step-timeout-s"));
        }
    }
}
