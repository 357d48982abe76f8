//! Tokens by tenant and adapter, for billing.

use super::add;
use lorabay_types::{TenantId, Viewer};
use prometheus::{IntCounterVec, Opts, Registry};
use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

/// For each tenant. Further adapters share one account, so that its sums stay right.
const MAX_ACCOUNTS: usize = 1000;
const OTHERS: &str = "__other__";
const COUNTERS: [(&str, &str); 3] = [
    ("lorabay_tenant_prompt_tokens_total", "Prompt tokens, once for all samples of a prompt."),
    ("lorabay_tenant_cached_tokens_total", "Those of them that the prefix cache supplied."),
    ("lorabay_tenant_generated_tokens_total", "Output tokens."),
];

#[derive(Default)]
pub struct Usage(Mutex<BTreeMap<TenantId, HashMap<String, Arc<Account>>>>);

/// In the order of `COUNTERS`.
#[derive(Default)]
pub struct Account([AtomicU64; 3]);

impl Account {
    pub fn add_prompt(&self, tokens: usize, cached: usize) {
        self.0[0].fetch_add(tokens as u64, Relaxed);
        self.0[1].fetch_add(cached as u64, Relaxed);
    }

    pub fn add_generated_token(&self) {
        self.0[2].fetch_add(1, Relaxed);
    }
}

impl Usage {
    pub fn account(&self, tenant: TenantId, adapter: &str) -> Arc<Account> {
        let mut tenants = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let accounts = tenants.entry(tenant).or_default();
        let has_room = accounts.len() < MAX_ACCOUNTS || accounts.contains_key(adapter);
        accounts.entry(if has_room { adapter } else { OTHERS }.into()).or_default().clone()
    }

    /// Nobody bills the operator.
    pub(super) fn report(&self, registry: &Registry, viewer: Viewer) -> prometheus::Result<()> {
        let tenants = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        for (index, (name, help)) in COUNTERS.into_iter().enumerate() {
            let counter =
                add(registry, IntCounterVec::new(Opts::new(name, help), &["tenant", "adapter"]))?;
            let shown = tenants.iter().filter(|(tenant, _)| viewer.can_see(**tenant));
            for (tenant, accounts) in shown.filter_map(|(tenant, own)| Some((tenant.0?, own))) {
                for (adapter, account) in accounts {
                    counter
                        .with_label_values(&[tenant, adapter])
                        .inc_by(account.0[index].load(Relaxed));
                }
            }
        }
        Ok(())
    }
}
