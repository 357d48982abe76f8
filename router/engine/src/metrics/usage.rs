//! Counts tokens by tenant and adapter, for billing.

use super::register;
use lorabay_types::{TenantId, Viewer};
use prometheus::{IntCounterVec, Opts, Registry};
use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

/// A tenant has at most this many accounts. Its further adapters share one, so totals stay right.
const MAX_ACCOUNTS: usize = 1000;
const OVERFLOW_ACCOUNT: &str = "__other__";

#[derive(Default)]
pub struct Usage(Mutex<BTreeMap<TenantId, HashMap<String, Arc<Account>>>>);

/// The token counts of one tenant on one adapter.
#[derive(Default)]
pub struct Account {
    prompt_tokens: AtomicU64,
    cached_tokens: AtomicU64,
    generated_tokens: AtomicU64,
}

impl Account {
    pub fn add_prompt(&self, num_tokens: usize, num_cached_tokens: usize) {
        self.prompt_tokens.fetch_add(num_tokens as u64, Relaxed);
        self.cached_tokens.fetch_add(num_cached_tokens as u64, Relaxed);
    }

    pub fn add_generated_token(&self) {
        self.generated_tokens.fetch_add(1, Relaxed);
    }
}

impl Usage {
    pub fn account(&self, tenant: TenantId, adapter: &str) -> Arc<Account> {
        let mut tenants = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let accounts = tenants.entry(tenant).or_default();
        let has_room = accounts.len() < MAX_ACCOUNTS || accounts.contains_key(adapter);
        let name = if has_room { adapter } else { OVERFLOW_ACCOUNT };
        accounts.entry(name.into()).or_default().clone()
    }

    /// Reports the accounts that `viewer` may see. The operator is not billed, and is left out.
    pub(super) fn report(&self, registry: &Registry, viewer: Viewer) -> prometheus::Result<()> {
        let counter = |name, help| {
            register(registry, IntCounterVec::new(Opts::new(name, help), &["tenant", "adapter"]))
        };
        let prompt_tokens = counter(
            "lorabay_tenant_prompt_tokens_total",
            "Prompt tokens, counted once for all sequences of a prompt.",
        )?;
        let cached_tokens = counter(
            "lorabay_tenant_cached_tokens_total",
            "Prompt tokens that the prefix cache supplied.",
        )?;
        let generated_tokens = counter("lorabay_tenant_generated_tokens_total", "Output tokens.")?;

        let tenants = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        for (tenant, accounts) in tenants.iter().filter(|(tenant, _)| viewer.can_see(**tenant)) {
            let Some(tenant_name) = tenant.0 else { continue };
            for (adapter, account) in accounts {
                let labels = [tenant_name, adapter];
                prompt_tokens
                    .with_label_values(&labels)
                    .inc_by(account.prompt_tokens.load(Relaxed));
                cached_tokens
                    .with_label_values(&labels)
                    .inc_by(account.cached_tokens.load(Relaxed));
                generated_tokens
                    .with_label_values(&labels)
                    .inc_by(account.generated_tokens.load(Relaxed));
            }
        }
        Ok(())
    }
}
