//! `--max-reply-memory`: what all requests together hold for tokenising and for replies.
//!
//! A holder must leave as much free as it takes. So large ones can never use it all up, and an
//! ordinary request finds room beside any number of them. The smallest always get theirs.

use lorabay_types::{ErrorKind, Result, require};
use std::sync::Arc;
use tokio::sync::watch;

/// What tokenising takes for a byte of text, where every byte is a word of its own.
pub const BYTES_PER_TOKENIZED_BYTE: usize = 320;
/// What a token or an alternative takes, from the shard's answer to the reply's JSON.
pub const BYTES_PER_BUFFERED_TOKEN: usize = 384;
/// A holder of no more than this share of the limit is never refused.
const SMALL_SHARE: usize = 2048;

#[derive(Clone)]
pub struct MemoryBudget {
    limit: usize,
    used: Arc<watch::Sender<usize>>,
}

/// Given back when it is dropped.
pub struct MemoryReservation {
    budget: MemoryBudget,
    bytes: usize,
}

impl MemoryBudget {
    pub fn new(limit: usize) -> Self {
        Self { limit, used: Arc::default() }
    }

    /// For one holder.
    pub fn max_reservation(&self) -> usize {
        self.limit / 2
    }

    pub fn empty_reservation(&self) -> MemoryReservation {
        MemoryReservation { budget: self.clone(), bytes: 0 }
    }

    /// Waits for room. A need that could never be met waits until little else is held.
    pub async fn reserve(&self, bytes: usize) -> MemoryReservation {
        let (mut reservation, mut releases) = (self.empty_reservation(), self.used.subscribe());
        let bytes = bytes.min(self.max_reservation() - self.max_reservation() / 8);
        while !reservation.try_grow(bytes) {
            _ = releases.changed().await;
        }
        reservation
    }

    /// As [`Self::reserve`]. Those who hold some already may not wait, or all could wait for ever.
    pub async fn reserve_or_fail(&self, bytes: usize, may_wait: bool) -> Result<MemoryReservation> {
        if may_wait {
            return Ok(self.reserve(bytes).await);
        }
        let mut reservation = self.empty_reservation();
        reservation.grow(bytes.min(self.max_reservation() / 2)).map(|()| reservation)
    }
}

impl MemoryReservation {
    /// For what is being generated, and so cannot wait.
    pub fn grow(&mut self, bytes: usize) -> Result<()> {
        let limit = self.budget.limit;
        require!(
            self.bytes.saturating_add(bytes) <= self.budget.max_reservation(),
            "the reply would take over half of the {limit} bytes that all may hold (--max-reply-memory)"
        );
        self.try_grow(bytes).then_some(()).ok_or_else(|| {
            ErrorKind::Overloaded
                .error(format!("Model is overloaded: --max-reply-memory is {limit}"))
        })
    }

    /// Gives back all that it has beyond `bytes`.
    pub fn shrink_to(&mut self, bytes: usize) {
        let freed = self.bytes.saturating_sub(bytes);
        self.budget.used.send_if_modified(|used| {
            *used -= freed;
            freed > 0
        });
        self.bytes -= freed;
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    fn try_grow(&mut self, more: usize) -> bool {
        let (bytes, before) = (self.bytes + more, self.bytes);
        self.budget.used.send_if_modified(|used| {
            let is_small = bytes <= self.budget.limit / SMALL_SHARE;
            if more == 0 || is_small || *used + more + bytes <= self.budget.limit {
                (*used, self.bytes) = (*used + more, bytes);
            }
            // Only a release is news to those who wait.
            false
        });
        self.bytes == before + more
    }
}

impl Drop for MemoryReservation {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use futures_util::FutureExt;
    use std::pin::pin;

    #[test]
    fn large_holders_wait_for_each_other_and_leave_room_for_small_ones() {
        let budget = MemoryBudget::new(1000);
        let [first, _second] =
            [300, 300].map(|bytes| budget.reserve(bytes).now_or_never().unwrap());
        let mut third = pin!(budget.reserve(300));
        assert!((&mut third).now_or_never().is_none());
        assert!(budget.reserve(200).now_or_never().is_some());
        drop(first);
        assert!(third.now_or_never().is_some());
        assert_eq!(*budget.used.borrow(), 300);
    }

    #[test]
    fn holders_of_falling_sizes_shut_out_no_small_one() {
        let (budget, mut held) = (MemoryBudget::new(1 << 20), Vec::new());
        for bytes in (0..19).rev().flat_map(|power| [1 << power; 4]) {
            held.extend(budget.reserve(bytes).now_or_never());
        }
        assert!(budget.reserve(513).now_or_never().is_none());
        assert!(budget.reserve(512).now_or_never().is_some());
    }

    #[test]
    fn growth_is_refused_for_good_or_for_now() {
        let budget = MemoryBudget::new(1000);
        let [mut first, mut second] = [budget.empty_reservation(), budget.empty_reservation()];
        assert_eq!(first.grow(501).unwrap_err().kind, ErrorKind::InvalidRequest);
        assert!(first.grow(500).is_ok() && second.grow(250).is_ok());
        assert_eq!(second.grow(1).unwrap_err().kind, ErrorKind::Overloaded);
        first.shrink_to(100);
        assert!(second.grow(200).is_ok());
    }
}
