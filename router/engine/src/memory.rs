//! Enforces `--max-reply-memory`, the memory that all requests together may hold for tokenization
//! and for buffered responses.
//!
//! A reservation must leave as much free as it takes. So large reservations can never use up the
//! budget, and an ordinary request fits beside any number of them. Tiny ones always succeed.

use lorabay_types::{ErrorKind, Result, require};
use std::sync::Arc;
use tokio::sync::watch;

/// The memory that tokenizing one byte of text takes in the worst case, with a word for each byte.
pub const BYTES_PER_TOKENIZED_BYTE: usize = 320;
/// The memory that a token or a top logprob takes, from the shard's response to the client's JSON.
pub const BYTES_PER_BUFFERED_TOKEN: usize = 384;
/// A reservation of at most the limit divided by this is never refused.
const TINY_RESERVATION_DIVISOR: usize = 2048;

#[derive(Clone)]
pub struct MemoryBudget {
    limit: usize,
    used: Arc<watch::Sender<usize>>,
}

/// A part of the budget, which is released when this is dropped.
pub struct MemoryReservation {
    budget: MemoryBudget,
    bytes: usize,
}

impl MemoryBudget {
    pub fn new(limit: usize) -> Self {
        Self { limit, used: Arc::default() }
    }

    /// Returns the largest size that one reservation can have.
    pub fn max_reservation(&self) -> usize {
        self.limit / 2
    }

    pub fn empty_reservation(&self) -> MemoryReservation {
        MemoryReservation { budget: self.clone(), bytes: 0 }
    }

    /// Waits until the bytes are available. A request for more than could ever be granted is
    /// capped, so that it waits until little else is reserved.
    pub async fn reserve(&self, bytes: usize) -> MemoryReservation {
        let mut reservation = self.empty_reservation();
        let mut releases = self.used.subscribe();
        let bytes = bytes.min(self.max_reservation() - self.max_reservation() / 8);
        while !reservation.try_grow(bytes) {
            _ = releases.changed().await;
        }
        reservation
    }

    /// Reserves like [`Self::reserve`] if `may_wait` is set, and otherwise fails at once. A caller
    /// that already holds a reservation must not wait, as that could deadlock.
    pub async fn reserve_or_fail(&self, bytes: usize, may_wait: bool) -> Result<MemoryReservation> {
        if may_wait {
            return Ok(self.reserve(bytes).await);
        }
        let mut reservation = self.empty_reservation();
        reservation.grow(bytes.min(self.max_reservation() / 2))?;
        Ok(reservation)
    }
}

impl MemoryReservation {
    /// Reserves more bytes, or fails. It never waits, as it covers output that is being generated.
    pub fn grow(&mut self, bytes: usize) -> Result<()> {
        let limit = self.budget.limit;
        require!(
            self.bytes.saturating_add(bytes) <= self.budget.max_reservation(),
            "the response would take over half of the {limit} bytes that all responses may hold (--max-reply-memory)"
        );
        if !self.try_grow(bytes) {
            let message = format!("Model is overloaded: --max-reply-memory is {limit}");
            return Err(ErrorKind::Overloaded.error(message));
        }
        Ok(())
    }

    /// Releases everything beyond `bytes`.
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

    fn try_grow(&mut self, extra: usize) -> bool {
        let new_size = self.bytes + extra;
        let limit = self.budget.limit;
        self.budget.used.send_if_modified(|used| {
            let is_tiny = new_size <= limit / TINY_RESERVATION_DIVISOR;
            let leaves_as_much_free = *used + extra + new_size <= limit;
            if extra == 0 || is_tiny || leaves_as_much_free {
                *used += extra;
                self.bytes = new_size;
            }
            // Waiters need waking only when memory is released.
            false
        });
        self.bytes == new_size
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
    fn large_reservations_wait_for_each_other_and_leave_room_for_small_ones() {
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
    fn reservations_of_decreasing_sizes_never_block_a_tiny_one() {
        let (budget, mut reservations) = (MemoryBudget::new(1 << 20), Vec::new());
        for bytes in (0..19).rev().flat_map(|power| [1 << power; 4]) {
            reservations.extend(budget.reserve(bytes).now_or_never());
        }
        assert!(budget.reserve(513).now_or_never().is_none());
        assert!(budget.reserve(512).now_or_never().is_some());
    }

    #[test]
    fn growth_fails_as_invalid_if_it_can_never_fit_and_otherwise_as_overloaded() {
        let budget = MemoryBudget::new(1000);
        let [mut first, mut second] = [budget.empty_reservation(), budget.empty_reservation()];
        assert_eq!(first.grow(501).unwrap_err().kind, ErrorKind::InvalidRequest);
        assert!(first.grow(500).is_ok() && second.grow(250).is_ok());
        assert_eq!(second.grow(1).unwrap_err().kind, ErrorKind::Overloaded);
        first.shrink_to(100);
        assert!(second.grow(200).is_ok());
    }
}
