//! Counts the shard crashes that a request or an adapter was involved in. See [`crate::recovery`].

/// A request or an adapter that was in progress at this many crashes is quarantined.
pub const CRASHES_BEFORE_QUARANTINE: u32 = 2;
/// A request leaves its first quarantine after this many tokens, which is enough to get past the
/// steps that were in flight. Each further quarantine is eight times as long.
const FIRST_QUARANTINE_TOKENS: usize = 4;

#[derive(Clone, Copy, Default)]
pub struct CrashCount {
    /// The crashes at which it was in progress, since it was last cleared.
    pub crashes: u32,
    /// Whether an adapter was entering the pool at the last crash, rather than being read.
    pub was_loading: bool,
    /// The tokens that a request has generated alone in this quarantine.
    quarantine_tokens: usize,
    quarantines_passed: u32,
}

impl CrashCount {
    pub fn is_quarantined(self) -> bool {
        self.crashes >= CRASHES_BEFORE_QUARANTINE
    }

    /// Counts a request's token, and clears the request once its quarantine is over.
    pub fn on_token(&mut self) {
        self.quarantine_tokens += usize::from(self.is_quarantined());
        let length_factor = 8_usize.saturating_pow(self.quarantines_passed);
        if self.quarantine_tokens / FIRST_QUARANTINE_TOKENS >= length_factor {
            *self = Self { quarantines_passed: self.quarantines_passed + 1, ..Self::default() };
        }
    }

    /// Clears an adapter that has been read, unless it is suspected for its load into the pool.
    pub fn on_download(&mut self) {
        if !self.was_loading {
            *self = Self::default();
        }
    }
}
