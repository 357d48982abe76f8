//! One day's usage, by tenant, adapter and version.

use lorabay_types::TenantId;
use std::collections::{BTreeMap, HashMap};
use std::ops::AddAssign;
use std::sync::Arc;

/// Stands for the adapters that have no account of their own.
pub const OTHER_ADAPTERS: &str = "__other__";
/// Bounds the size of one tenant's accounts in a table, since its requests can make up any number
/// of merges. Its further adapters count as [`OTHER_ADAPTERS`], so its totals stay right.
const MAX_BYTES_PER_TENANT: usize = 2 << 20;
/// What a stored row takes, apart from its adapter's name.
const BYTES_PER_ROW: usize = 64;

/// What usage is billed to.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Account {
    pub tenant: TenantId,
    pub adapter: Arc<str>,
    /// Only an upload has a version.
    pub version: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    pub requests: u64,
    pub prompt_tokens: u64,
    /// The part of `prompt_tokens` that the prefix cache supplied.
    pub cached_tokens: u64,
    pub completion_tokens: u64,
}

impl Usage {
    pub fn total_tokens(&self) -> u64 {
        self.prompt_tokens + self.completion_tokens
    }
}

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.requests += other.requests;
        self.prompt_tokens += other.prompt_tokens;
        self.cached_tokens += other.cached_tokens;
        self.completion_tokens += other.completion_tokens;
    }
}

#[derive(Clone, Default)]
pub(super) struct UsageTable {
    rows: BTreeMap<Account, Usage>,
    bytes_by_tenant: HashMap<TenantId, usize>,
}

impl UsageTable {
    pub fn add(&mut self, account: &Account, usage: Usage) {
        if let Some(total) = self.rows.get_mut(account) {
            *total += usage;
            return;
        }
        let bytes = self.bytes_by_tenant.entry(account.tenant).or_default();
        let new_bytes = *bytes + account.adapter.len() + BYTES_PER_ROW;
        let account = if &*account.adapter == OTHER_ADAPTERS && account.version.is_none() {
            account.clone()
        } else if new_bytes <= MAX_BYTES_PER_TENANT {
            *bytes = new_bytes;
            account.clone()
        } else {
            Account { tenant: account.tenant, adapter: OTHER_ADAPTERS.into(), version: None }
        };
        *self.rows.entry(account).or_default() += usage;
    }

    pub fn add_table(&mut self, other: &Self) {
        for (account, usage) in other.rows() {
            self.add(account, usage);
        }
    }

    pub fn rows(&self) -> impl Iterator<Item = (&Account, Usage)> {
        self.rows.iter().map(|(account, usage)| (account, *usage))
    }
}

#[test]
fn a_tenant_with_endless_adapters_keeps_its_total_and_takes_no_room_from_another() {
    let mut table = UsageTable::default();
    let mut add = |tenant, adapter: String| {
        let account =
            Account { tenant: TenantId::named(tenant), adapter: adapter.into(), version: None };
        table.add(&account, Usage { requests: 1, ..Usage::default() });
    };
    (0..3000).for_each(|number| add("flood", format!("{number:0960}")));
    add("other", "sql".into());
    let rows = Vec::from_iter(table.rows().map(|(key, usage)| (&*key.adapter, usage.requests)));
    assert_eq!(rows[2048..], [(OTHER_ADAPTERS, 3000 - 2048), ("sql", 1)]);
}
