//! How likely a request or an adapter is to be what kills the shards.

pub const DEATHS_OF_A_SUSPECT: u32 = 2;
/// Enough to pass the steps that were in flight. Each further trial is eight times as long.
const FIRST_TRIAL_TOKENS: usize = 4;

#[derive(Clone, Copy, Default)]
pub struct CrashCount {
    /// At which it was under way, since it was last cleared.
    pub deaths: u32,
    /// Whether an adapter was entering the pool at the last, rather than being read.
    pub was_loading: bool,
    /// What a request has generated alone in this trial, and how many trials it has passed.
    trial_tokens: usize,
    trials_passed: u32,
}

impl CrashCount {
    pub fn is_suspect(self) -> bool {
        self.deaths >= DEATHS_OF_A_SUSPECT
    }

    pub fn token_made(&mut self) {
        self.trial_tokens += usize::from(self.is_suspect());
        if self.trial_tokens / FIRST_TRIAL_TOKENS >= 8_usize.saturating_pow(self.trials_passed) {
            *self = Self { trials_passed: self.trials_passed + 1, ..Self::default() };
        }
    }

    pub fn adapter_read(&mut self) {
        if !self.was_loading {
            *self = Self::default();
        }
    }
}
