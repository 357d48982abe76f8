//! Bills one request.

use super::Ledger;
use lorabay_registry::{Account, Usage};
use lorabay_types::{Result, Tenant};
use std::sync::Arc;
use std::time::Instant;

/// The tokens that a request may use.
#[derive(Clone, Copy)]
pub struct TokenDemand {
    pub num_prompt_tokens: u64,
    /// The most that all its sequences together can generate.
    pub max_output_tokens: u64,
    /// The number of its sequences if only the context limits their length, and otherwise 0.
    pub num_open_ended_sequences: u64,
}

/// Holds a request's reservation of `tokens_per_minute`, and releases the rest when it is dropped.
pub struct Meter {
    ledger: Arc<Ledger>,
    account: Account,
    num_reserved_tokens: u64,
    billed: Usage,
}

impl Meter {
    /// Reserves the request's tokens, or refuses it.
    pub fn open(
        ledger: Arc<Ledger>,
        tenant: &Tenant,
        account: Account,
        demand: TokenDemand,
    ) -> Result<Self> {
        let num_reserved_tokens = ledger.with_tenant(tenant.id, |state| {
            state.rate_limits.reserve_tokens(tenant, demand, Instant::now())
        })?;
        Ok(Self { ledger, account, num_reserved_tokens, billed: Usage::default() })
    }

    pub fn add_prompt(&mut self, num_tokens: usize, num_cached_tokens: usize) {
        let prompt_tokens = num_tokens as u64;
        let cached_tokens = num_cached_tokens as u64;
        self.add(Usage { prompt_tokens, cached_tokens, ..Usage::default() });
    }

    pub fn add_generated_token(&mut self) {
        self.add(Usage { completion_tokens: 1, ..Usage::default() });
    }

    pub fn billed(&self) -> Usage {
        self.billed
    }

    /// Fails if the request has outrun both its reservation and its tenant's rate.
    pub fn check_rate(&self) -> Result<()> {
        if self.num_reserved_tokens > 0 {
            return Ok(());
        }
        self.ledger.with_tenant(self.account.tenant, |state| {
            state.rate_limits.check_overdraft(Instant::now())
        })
    }

    /// The request itself counts with its first tokens, so one that never ran leaves no row.
    fn add(&mut self, tokens: Usage) {
        if tokens.total_tokens() == 0 {
            return;
        }
        let usage = Usage { requests: u64::from(self.billed.requests == 0), ..tokens };
        let num_reserved = self.num_reserved_tokens.min(usage.total_tokens());
        self.num_reserved_tokens -= num_reserved;
        self.billed += usage;
        self.ledger.record(&self.account, usage, num_reserved);
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.ledger.with_tenant(self.account.tenant, |state| {
            state.rate_limits.release_tokens(self.num_reserved_tokens);
        });
    }
}
