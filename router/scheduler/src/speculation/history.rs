//! Keeps each adapter's latest outputs to draft from, and its acceptance rates.

use super::acceptance::AcceptanceRates;
use super::cursor::Text;
use lorabay_types::TenantId;
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub const MAX_TOKENS: usize = 8192;
pub const MAX_HISTORIES: usize = 4096;

/// Identifies a history. Requests share one exactly if they could share a cached prefix.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Scope {
    pub tenant: TenantId,
    pub salt: Option<Arc<str>>,
    /// The adapter's digest.
    pub digest: Option<Arc<str>>,
}

pub struct History {
    pub(super) acceptance: AcceptanceRates,
    tokens: Vec<u32>,
    /// The number of tokens that were dropped to make room for newer ones.
    dropped: usize,
}

impl History {
    pub(super) fn text(&self) -> Text<'_> {
        Text { tokens: &self.tokens, first: self.dropped }
    }

    /// Appends an output. Of a long one it keeps only the start, which later outputs most likely
    /// share.
    pub(super) fn add(&mut self, output: &[u32]) {
        let output = &output[..output.len().min(MAX_TOKENS / 2)];
        let excess = (self.tokens.len() + output.len()).saturating_sub(MAX_TOKENS);
        self.tokens.drain(..excess);
        self.tokens.reserve_exact(output.len());
        self.tokens.extend(output);
        self.dropped += excess;
    }
}

#[derive(Clone)]
pub struct SharedHistory(Arc<Mutex<History>>);

impl SharedHistory {
    pub(super) fn lock(&self) -> MutexGuard<'_, History> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Entry {
    history: SharedHistory,
    /// The value of `Histories::uses` when it was last used.
    last_used: u64,
}

#[derive(Default)]
pub struct Histories {
    entries: HashMap<Scope, Entry>,
    uses: u64,
}

impl Histories {
    pub fn get(&mut self, scope: Scope) -> SharedHistory {
        if self.entries.len() == MAX_HISTORIES && !self.entries.contains_key(&scope) {
            self.evict();
        }
        let entry = self.entries.entry(scope).or_insert_with(|| {
            let history =
                History { acceptance: AcceptanceRates::new(), tokens: Vec::new(), dropped: 0 };
            Entry { history: SharedHistory(Arc::new(history.into())), last_used: 0 }
        });
        self.uses += 1;
        entry.last_used = self.uses;
        entry.history.clone()
    }

    /// Evicts the least recently used history of the tenant that has the most.
    fn evict(&mut self) {
        let mut tenants = BTreeMap::<TenantId, (usize, u64)>::new();
        for (scope, entry) in &self.entries {
            let (count, oldest) = tenants.entry(scope.tenant).or_insert((0, entry.last_used));
            *count += 1;
            *oldest = entry.last_used.min(*oldest);
        }
        let victim = tenants.into_values().max().map(|(_, oldest)| oldest);
        self.entries.retain(|_, entry| Some(entry.last_used) != victim);
    }

    pub fn bytes(&self) -> usize {
        let bytes = |(scope, entry): (&Scope, &Entry)| {
            let tokens = entry.history.lock().tokens.capacity() * size_of::<u32>();
            size_of::<(Scope, History)>() + scope.salt.as_deref().map_or(0, str::len) + tokens
        };
        self.entries.iter().map(bytes).sum()
    }
}
