//! Enforces a tenant's `requests_per_minute` and `tokens_per_minute`, each with a token bucket that
//! holds a minute's worth and refills continuously.
//!
//! Tokens are spent as they are billed. To keep concurrent requests from all drawing on the same
//! balance, each first reserves what it may use. One that outruns its reservation may overdraw the
//! bucket a little, and is then stopped.

use super::TokenDemand;
use lorabay_types::{Error, ErrorKind, Result, Tenant, require};
use std::num::NonZeroU64;
use std::time::Instant;

/// A sequence without a maximum length reserves this many tokens. If it reserved all that fit the
/// context, a tenant could run only one at a time.
const DEFAULT_OUTPUT_RESERVATION: u64 = 1024;
/// Running requests may overdraw the bucket by this fraction of its capacity.
const MAX_OVERDRAFT: f64 = 0.25;

#[derive(Default)]
pub struct RateLimits {
    requests: Option<Bucket>,
    tokens: Option<Bucket>,
    /// The tokens that open requests have reserved, and not yet used.
    num_reserved_tokens: u64,
}

impl RateLimits {
    pub fn admit_request(&mut self, tenant: &Tenant, now: Instant) -> Result<()> {
        let Some(bucket) = Bucket::configure(&mut self.requests, tenant.requests_per_minute, now)
        else {
            return Ok(());
        };
        bucket.check_balance("requests_per_minute", 1.0)?;
        bucket.balance -= 1.0;
        Ok(())
    }

    /// Reserves tokens for a request that has been admitted, and returns how many.
    pub fn reserve_tokens(
        &mut self,
        tenant: &Tenant,
        demand: TokenDemand,
        now: Instant,
    ) -> Result<u64> {
        let Some(bucket) = Bucket::configure(&mut self.tokens, tenant.tokens_per_minute, now)
        else {
            return Ok(0);
        };
        let limit = bucket.per_minute.get();
        let TokenDemand { num_prompt_tokens, max_output_tokens, num_open_ended_sequences } = demand;
        require!(
            num_prompt_tokens <= limit,
            "the input has {num_prompt_tokens} tokens, but the tenant's `tokens_per_minute` is {limit}"
        );
        let num_output_tokens = match num_open_ended_sequences {
            0 => max_output_tokens,
            count => max_output_tokens.min(count * DEFAULT_OUTPUT_RESERVATION).min(limit / 4),
        };
        let num_tokens = (num_prompt_tokens + num_output_tokens).min(limit);
        let needed = self.num_reserved_tokens + num_tokens;
        if let Err(refusal) = bucket.check_balance("tokens_per_minute", needed as f64) {
            // A client that retries for tokens must not use up its requests.
            if let Some(requests) = &mut self.requests {
                requests.balance += 1.0;
            }
            return Err(refusal);
        }
        self.num_reserved_tokens = needed;
        Ok(num_tokens)
    }

    pub fn release_tokens(&mut self, num_tokens: u64) {
        self.num_reserved_tokens -= num_tokens;
    }

    pub fn spend_tokens(&mut self, num_tokens: u64, now: Instant) {
        if let Some(bucket) = &mut self.tokens {
            bucket.refill(now);
            bucket.balance -= num_tokens as f64;
        }
    }

    /// Checks that a request which has used up its reservation may continue.
    pub fn check_overdraft(&mut self, now: Instant) -> Result<()> {
        let Some(bucket) = &mut self.tokens else { return Ok(()) };
        bucket.refill(now);
        let reserved = self.num_reserved_tokens as f64;
        if bucket.balance - reserved >= -MAX_OVERDRAFT * bucket.capacity() {
            return Ok(());
        }
        bucket.check_balance("tokens_per_minute", reserved)
    }
}

struct Bucket {
    per_minute: NonZeroU64,
    /// What the tenant may use at once. It is negative after an overdraft.
    balance: f64,
    refilled_at: Instant,
}

impl Bucket {
    /// Refills a bucket, and gives it the tenant's current limit. What has been spent stays spent,
    /// though a lowered limit leaves no more debt than it would have allowed.
    fn configure(
        bucket: &mut Option<Self>,
        per_minute: Option<NonZeroU64>,
        now: Instant,
    ) -> Option<&mut Self> {
        let Some(per_minute) = per_minute else {
            *bucket = None;
            return None;
        };
        let capacity = per_minute.get() as f64;
        let bucket = bucket.get_or_insert(Self { per_minute, balance: capacity, refilled_at: now });
        bucket.refill(now);
        if bucket.per_minute != per_minute {
            let spent = bucket.capacity() - bucket.balance;
            bucket.balance = (capacity - spent).max(-MAX_OVERDRAFT * capacity);
            bucket.per_minute = per_minute;
        }
        Some(bucket)
    }

    fn capacity(&self) -> f64 {
        self.per_minute.get() as f64
    }

    fn refill(&mut self, now: Instant) {
        let minutes = (now - self.refilled_at).as_secs_f64() / 60.0;
        self.balance = (self.balance + minutes * self.capacity()).min(self.capacity());
        self.refilled_at = now;
    }

    /// Fails with the time that the bucket takes to refill to `needed`.
    fn check_balance(&self, field: &str, needed: f64) -> Result<()> {
        if self.balance >= needed {
            return Ok(());
        }
        let seconds = (60.0 * (needed - self.balance) / self.capacity()).ceil() as u32;
        let limit = self.per_minute;
        let message =
            format!("Rate limit reached: the tenant's `{field}` is {limit}; retry in {seconds} s");
        Err(Error { retry_after_s: Some(seconds), ..ErrorKind::Overloaded.error(message) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::Duration;

    fn tenant(requests: u64, tokens: u64) -> Tenant {
        Tenant {
            requests_per_minute: NonZeroU64::new(requests),
            tokens_per_minute: NonZeroU64::new(tokens),
            ..Tenant::default()
        }
    }

    fn demand(num_prompt_tokens: u64, max_output_tokens: u64) -> TokenDemand {
        TokenDemand { num_prompt_tokens, max_output_tokens, num_open_ended_sequences: 0 }
    }

    fn retry_after<T>(result: Result<T>) -> Option<u32> {
        result.err().map(|error| error.retry_after_s.unwrap())
    }

    #[test]
    fn a_request_succeeds_after_its_retry_after_and_no_sooner() {
        let mut limits = RateLimits::default();
        let start = Instant::now();
        let mut admit = |seconds| {
            retry_after(limits.admit_request(&tenant(4, 0), start + Duration::from_secs(seconds)))
        };
        assert_eq!([0; 5].map(&mut admit), [None, None, None, None, Some(15)]);
        assert_eq!([14, 16, 16].map(&mut admit), [Some(1), None, Some(14)]);
        // An idle hour saves up only a minute's worth.
        assert_eq!([3600; 5].map(&mut admit), [None, None, None, None, Some(15)]);
    }

    #[test]
    fn a_changed_limit_keeps_what_has_been_spent() {
        let mut limits = RateLimits::default();
        let now = Instant::now();
        let mut admit = |limit| retry_after(limits.admit_request(&tenant(limit, 0), now));
        assert_eq!([2, 2, 2, 3, 3].map(&mut admit), [None, None, Some(30), None, Some(20)]);
        assert_eq!([1, 0].map(&mut admit), [Some(75), None]);
    }

    #[test]
    fn open_requests_hold_their_tokens_until_they_end() {
        let mut limits = RateLimits::default();
        let tenant = tenant(3, 1000);
        let start = Instant::now();
        let admit = |limits: &mut RateLimits, now| {
            limits.admit_request(&tenant, now)?;
            limits.reserve_tokens(&tenant, demand(100, 300), now)
        };
        assert_eq!([(); 2].map(|()| admit(&mut limits, start)), [Ok(400), Ok(400)]);
        assert_eq!([(); 3].map(|()| retry_after(admit(&mut limits, start))), [Some(12); 3]);
        limits.release_tokens(400);
        limits.spend_tokens(150, start);
        assert_eq!(admit(&mut limits, start), Ok(400));
        // A pause cannot gather the reservations of several minutes.
        assert!(admit(&mut limits, start + Duration::from_secs(3600)).is_err());
    }

    #[test]
    fn outputs_beyond_their_reservations_overdraw_by_only_a_quarter() {
        let tenant = tenant(0, 10_000);
        let now = Instant::now();
        let open_ended = TokenDemand { num_open_ended_sequences: 1, ..demand(10, 1_000_000) };
        for (demand, num_admitted) in [(open_ended, 9), (demand(10, 1_000_000), 1)] {
            let mut limits = RateLimits::default();
            let reservations =
                Vec::from_iter((0..100).flat_map(|_| limits.reserve_tokens(&tenant, demand, now)));
            assert_eq!(reservations.len(), num_admitted);
            let mut num_spent: u64 = reservations.iter().sum();
            limits.release_tokens(num_spent);
            limits.spend_tokens(num_spent, now);
            while limits.check_overdraft(now).is_ok() {
                limits.spend_tokens(1, now);
                num_spent += 1;
            }
            assert_eq!(num_spent, 12_501);
        }
    }

    #[test]
    fn an_input_that_can_never_fit_is_not_worth_a_retry() {
        let refusal =
            RateLimits::default().reserve_tokens(&tenant(0, 99), demand(100, 0), Instant::now());
        assert_eq!(refusal.unwrap_err().kind, ErrorKind::InvalidRequest);
    }
}
