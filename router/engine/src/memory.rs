//! Enforces `--max-reply-memory`, the memory that all requests together may hold for tokenization
//! and for buffered responses. Tenants share it through a [`FairQueue`].
//!
//! A reservation must leave as much free as it takes. So large reservations can never use up the
//! budget, and an ordinary request fits beside any number of them. Tiny ones always succeed.

use lorabay_types::fair::{Capacity, Demand, FairQueue, Permit};
use lorabay_types::{ErrorKind, Requester, Result, require};

/// The memory that tokenizing one byte of text takes in the worst case, with a word for each byte.
pub const BYTES_PER_TOKENIZED_BYTE: usize = 320;
/// The memory that a token or a top logprob takes, from the shard's response to the client's JSON.
pub const BYTES_PER_BUFFERED_TOKEN: usize = 384;
/// Roughly how much more a buffered response takes than its JSON.
pub const BUFFERED_BYTES_PER_JSON_BYTE: usize = 32;
/// A reservation of at most the limit divided by this is never refused.
const TINY_RESERVATION_DIVISOR: usize = 2048;

#[derive(Clone)]
pub struct MemoryBudget {
    limit: usize,
    queue: FairQueue,
}

/// A part of the budget, which is released when this is dropped.
pub struct MemoryReservation {
    budget: MemoryBudget,
    permit: Permit,
}

impl MemoryBudget {
    pub fn new(limit: usize, has_tenants: bool) -> Self {
        Self { limit, queue: FairQueue::new(Capacity::bytes(limit, has_tenants)) }
    }

    /// Returns the largest size that one reservation can have.
    pub fn max_reservation(&self) -> usize {
        self.limit / 2
    }

    pub fn empty_reservation(&self, requester: Requester) -> MemoryReservation {
        MemoryReservation { budget: self.clone(), permit: self.queue.empty_permit(requester.share) }
    }

    /// Waits until the bytes are available. A request for more than could ever be granted is
    /// capped, so that it waits until little else is reserved.
    pub async fn reserve(&self, requester: Requester, bytes: usize) -> MemoryReservation {
        let bytes = bytes.min(self.max_reservation() - self.max_reservation() / 8);
        let mut reservation = self.empty_reservation(requester);
        if !reservation.try_grow(bytes) {
            let demand = Demand { amount: bytes, headroom: bytes, held: 0 };
            reservation.permit = self.queue.acquire(requester, demand).await;
        }
        reservation
    }

    /// Reserves like [`Self::reserve`] if `may_wait` is set, and otherwise fails at once. A caller
    /// that already holds a reservation must not wait, as that could deadlock.
    pub async fn reserve_or_fail(
        &self,
        requester: Requester,
        bytes: usize,
        may_wait: bool,
    ) -> Result<MemoryReservation> {
        if may_wait {
            return Ok(self.reserve(requester, bytes).await);
        }
        let mut reservation = self.empty_reservation(requester);
        reservation.grow(bytes.min(self.max_reservation() / 2))?;
        Ok(reservation)
    }
}

impl MemoryReservation {
    /// Reserves more bytes, or fails. It never waits, as it covers output that is being generated.
    pub fn grow(&mut self, bytes: usize) -> Result<()> {
        let limit = self.budget.limit;
        require!(
            self.bytes().saturating_add(bytes) <= self.budget.max_reservation(),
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
        self.permit.shrink_to(bytes);
    }

    pub fn bytes(&self) -> usize {
        self.permit.amount()
    }

    fn try_grow(&mut self, extra: usize) -> bool {
        let new_size = self.bytes() + extra;
        if extra == 0 || new_size <= self.budget.limit / TINY_RESERVATION_DIVISOR {
            self.permit.force_grow(extra);
            return true;
        }
        self.permit.try_grow(extra, new_size)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use futures_util::FutureExt;
    use lorabay_types::{TenantId, TenantShare};
    use std::pin::pin;

    fn reserve(budget: &MemoryBudget, bytes: usize) -> Option<MemoryReservation> {
        budget.reserve(Requester::default(), bytes).now_or_never()
    }

    #[test]
    fn large_reservations_wait_for_each_other_and_leave_room_for_small_ones() {
        let budget = MemoryBudget::new(1000, false);
        let [first, _second] = [300, 300].map(|bytes| reserve(&budget, bytes).unwrap());
        let mut third = pin!(budget.reserve(Requester::default(), 300));
        assert!((&mut third).now_or_never().is_none());
        assert!(reserve(&budget, 200).is_some());
        drop(first);
        assert!(third.now_or_never().is_some());
        assert_eq!(budget.queue.used(), 300);
    }

    #[test]
    fn reservations_of_decreasing_sizes_never_block_a_tiny_one() {
        let (budget, mut reservations) = (MemoryBudget::new(1 << 20, false), Vec::new());
        for bytes in (0..19).rev().flat_map(|power| [1 << power; 4]) {
            reservations.extend(reserve(&budget, bytes));
        }
        assert!(reserve(&budget, 513).is_none());
        assert!(reserve(&budget, 512).is_some());
    }

    #[test]
    fn growth_fails_as_invalid_if_it_can_never_fit_and_otherwise_as_overloaded() {
        let budget = MemoryBudget::new(1000, false);
        let [mut first, mut second] = [0, 0].map(|bytes| reserve(&budget, bytes).unwrap());
        assert_eq!(first.grow(501).unwrap_err().kind, ErrorKind::InvalidRequest);
        assert!(first.grow(500).is_ok() && second.grow(250).is_ok());
        assert_eq!(second.grow(1).unwrap_err().kind, ErrorKind::Overloaded);
        first.shrink_to(100);
        assert!(second.grow(200).is_ok());
    }

    #[test]
    fn a_tenant_that_holds_all_it_can_leaves_room_for_anothers_largest_request() {
        let budget = MemoryBudget::new(1 << 20, true);
        let other = TenantShare { tenant: TenantId(Some("other")), weight: 1.0 }.into();
        let sizes = (10..20).rev().flat_map(|power| [1 << power; 4]);
        let _unread = Vec::from_iter(sizes.filter_map(|bytes| reserve(&budget, bytes)));
        assert!(reserve(&budget, 1 << 10).is_none());
        let _stream = budget.reserve(other, 100).now_or_never().unwrap();
        assert!(budget.reserve(other, usize::MAX).now_or_never().is_some());
        let several = [(); 8].map(|()| budget.reserve(other, 1 << 14).now_or_never());
        assert!(several.iter().all(Option::is_some));
    }
}
