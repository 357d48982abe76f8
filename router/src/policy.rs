//! Who may call, and how much one request may ask for.

/// Most of these are flags of `lorabay serve`.
pub struct Policy {
    pub is_loopback: bool,
    pub max_best_of: usize,
    pub max_stop_sequences: usize,
}
