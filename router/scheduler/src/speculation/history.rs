//! Each adapter's latest outputs, and its record.

use super::cursor::Text;
use super::record::Record;
use lorabay_types::TenantId;
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub const MAX_TOKENS: usize = 8192;
pub const MAX_HISTORIES: usize = 4096;

/// Who shares a history: those who would share a cached prefix.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Scope {
    pub tenant: TenantId,
    pub salt: Option<Arc<str>>,
    /// The adapter's.
    pub digest: Option<Arc<str>>,
}

pub struct History {
    pub(super) record: Record,
    tokens: Vec<u32>,
    /// The tokens that have made way for newer ones.
    dropped: usize,
}

impl History {
    pub(super) fn text(&self) -> Text<'_> {
        Text { tokens: &self.tokens, first: self.dropped }
    }

    /// Of a long output only the start, which later ones are the likeliest to share.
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
pub struct Shared(Arc<Mutex<History>>);

impl Shared {
    pub(super) fn lock(&self) -> MutexGuard<'_, History> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Default)]
pub struct Histories {
    /// Each with the number of its last use.
    all: HashMap<Scope, (Shared, u64)>,
    uses: u64,
}

impl Histories {
    pub fn get(&mut self, scope: Scope) -> Shared {
        if self.all.len() == MAX_HISTORIES && !self.all.contains_key(&scope) {
            self.evict();
        }
        let new = || History { record: Record::new(), tokens: Vec::new(), dropped: 0 };
        let (history, used) =
            self.all.entry(scope).or_insert_with(|| (Shared(Arc::new(new().into())), 0));
        self.uses += 1;
        *used = self.uses;
        history.clone()
    }

    /// The least recently used, of the tenant that has the most.
    fn evict(&mut self) {
        let mut tenants = BTreeMap::<TenantId, (usize, u64)>::new();
        for (scope, (_, used)) in &self.all {
            let (count, oldest) = tenants.entry(scope.tenant).or_insert((0, *used));
            (*count, *oldest) = (*count + 1, *used.min(oldest));
        }
        let victim = tenants.into_values().max().map(|(_, oldest)| oldest);
        self.all.retain(|_, (_, used)| Some(*used) != victim);
    }

    pub fn bytes(&self) -> usize {
        let bytes = |(scope, (history, _)): (&Scope, &(Shared, _))| {
            let tokens = history.lock().tokens.capacity() * size_of::<u32>();
            size_of::<(Scope, History)>() + scope.salt.as_deref().map_or(0, str::len) + tokens
        };
        self.all.iter().map(bytes).sum()
    }
}
