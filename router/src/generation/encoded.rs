//! A prompt in tokens.

use crate::memory::Reservation;
use crate::proto::Image;

#[derive(Default)]
pub struct Encoded {
    pub ids: Vec<u32>,
    /// The text that the ids stand for, if there was one and all of it was kept.
    pub text: Option<String>,
    pub images: Vec<Image>,
    pub(super) _features: Option<Reservation>,
}

impl From<Vec<u32>> for Encoded {
    fn from(ids: Vec<u32>) -> Self {
        Self { ids, ..Self::default() }
    }
}
