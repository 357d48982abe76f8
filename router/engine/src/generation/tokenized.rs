//! A prompt in tokens.

use crate::memory::MemoryReservation;
use lorabay_types::proto::Image;

#[derive(Default)]
pub struct TokenizedPrompt {
    pub token_ids: Vec<u32>,
    /// The text that the ids stand for, if there was one and all of it was kept.
    pub text: Option<String>,
    pub images: Vec<Image>,
    pub(super) _features: Option<MemoryReservation>,
}

impl From<Vec<u32>> for TokenizedPrompt {
    fn from(ids: Vec<u32>) -> Self {
        Self { token_ids: ids, ..Self::default() }
    }
}
