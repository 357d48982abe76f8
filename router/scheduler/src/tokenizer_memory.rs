//! Enforces `--max-tokenizer-memory`. The router keeps an adapter's tokenizer and chat templates
//! for as long as any tier has the adapter, so the tiers' own budgets do not bound them.
//!
//! A download that does not fit evicts idle adapters from every tier, least recently used first.
//! They are those of its own tenant, and of tenants that hold more for their weight. If that is not
//! enough, it fails.

use crate::adapters::{Adapter, Allocation, Residency};
use crate::{AdapterHandle, AdapterInfo, Scheduler};
use lorabay_types::fair::{Demand, Holdings};
use lorabay_types::proto::move_request::Tier;
use lorabay_types::{ErrorKind, Result, TenantId, TenantShare};
use std::collections::HashMap;
use std::sync::Arc;

/// Counts each allocation once for each tenant whose adapters have it.
#[derive(Default)]
pub struct TokenizerUsage {
    num_adapters: HashMap<(TenantId, usize), usize>,
    holdings: Holdings,
}

impl TokenizerUsage {
    /// Records that an adapter has been downloaded, lost or removed.
    pub fn replace(
        &mut self,
        payer: TenantShare,
        old: Option<&Arc<AdapterInfo>>,
        new: Option<&Arc<AdapterInfo>>,
    ) {
        if old.map(Arc::as_ptr) == new.map(Arc::as_ptr) {
            return;
        }
        for Allocation { address, bytes } in old.iter().flat_map(|info| &info.allocations) {
            let key = (payer.tenant, *address);
            match self.num_adapters.remove(&key) {
                Some(count @ 2..) => _ = self.num_adapters.insert(key, count - 1),
                _ => self.holdings.remove(payer.tenant, *bytes),
            }
        }
        for Allocation { address, bytes } in new.iter().flat_map(|info| &info.allocations) {
            let count = self.num_adapters.entry((payer.tenant, *address)).or_default();
            *count += 1;
            if *count == 1 {
                self.holdings.add(payer, *bytes);
            }
        }
    }

    /// Returns how many more bytes a tenant would hold with this adapter.
    fn extra_bytes(&self, tenant: TenantId, info: &AdapterInfo) -> usize {
        let is_new = |part: &&Allocation| !self.num_adapters.contains_key(&(tenant, part.address));
        info.allocations.iter().filter(is_new).map(|part| part.bytes).sum()
    }
}

impl Scheduler {
    /// Makes room for the tokenizer of an adapter that has just been downloaded.
    pub(super) fn admit_tokenizer(
        &mut self,
        handle: AdapterHandle,
        info: AdapterInfo,
    ) -> Result<AdapterInfo> {
        let Some(payer) = self.adapters.table.get(handle).map(Adapter::payer) else {
            return Ok(info);
        };
        let capacity = self.config.tokenizer_bytes;
        let flag = format!("--max-tokenizer-memory is {}", capacity.limit);
        let size: usize = info.allocations.iter().map(|part| part.bytes).sum();
        if size > capacity.shared {
            return Err(ErrorKind::AdapterUnusable.error(format!(
                "its tokenizer takes about {size} bytes, but {flag}, of which it may take {}",
                capacity.shared
            )));
        }
        let mut victims = None;
        loop {
            let usage = self.adapters.table.tokenizer_usage();
            let amount = usage.extra_bytes(payer.tenant, &info);
            let demand = Demand { amount, ..Demand::default() };
            if amount == 0 || usage.holdings.admits(capacity, payer, demand) {
                return Ok(info);
            }
            let victims = victims.get_or_insert_with(|| self.tokenizer_victims(payer, amount));
            let Some(victim) = victims.pop() else {
                return Err(ErrorKind::Overloaded.error(format!("Model is overloaded: {flag}")));
            };
            self.actions.push(self.adapters.start_move(victim, Tier::Nowhere));
        }
    }

    /// Returns the adapters that a tenant which needs `amount` more bytes may evict, the least
    /// recently used last.
    fn tokenizer_victims(&self, payer: TenantShare, amount: usize) -> Vec<AdapterHandle> {
        let table = &self.adapters.table;
        let holdings = &table.tokenizer_usage().holdings;
        let load = holdings.load(payer) + amount as f64 / payer.weight;
        let may_evict = |handle: &AdapterHandle| {
            let adapter = &table[*handle];
            let owner = adapter.payer();
            (owner.tenant == payer.tenant || holdings.load(owner) > load)
                && adapter.info().is_some_and(|info| !info.allocations.is_empty())
                && adapter.leases == 0
                && !adapter.is_pinned
                && adapter.residency() != Some(Residency::Loading)
                && self.queues.is_idle(*handle)
        };
        let mut victims = Vec::from_iter(table.handles().filter(may_evict));
        victims.sort_by_key(|handle| std::cmp::Reverse(table[*handle].last_used));
        victims
    }
}
