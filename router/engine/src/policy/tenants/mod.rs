//! Reads the `--tenants` file, and reloads it whenever it changes.

mod parse;
mod revocations;

use super::key::Key;
use anyhow::{Context, Result};
use lorabay_types::{BlockingPool, Tenant, TenantId};
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};
use std::time::{Duration, Instant};
use tracing::{error, info, warn};

const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// The file's bytes, or the reason why it cannot be read.
type Contents = Result<Vec<u8>, String>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Scope {
    /// May run the model, and read the tenant's state.
    Inference,
    /// May also manage the tenant's adapters, and pause.
    Manage,
}

/// What one of a tenant's keys allows.
#[derive(Clone)]
pub(super) struct Grant {
    pub tenant: Arc<Tenant>,
    pub scope: Scope,
}

#[derive(Clone, Default)]
struct Entries {
    /// The grants, by the digests of their keys.
    by_key: HashMap<String, Grant>,
    by_id: HashMap<TenantId, Arc<Tenant>>,
}

#[derive(Default)]
struct State {
    /// The tenants that are in effect.
    entries: Entries,
    last_valid: Entries,
    /// What is wrong with the file at present.
    error: Option<String>,
    read_at: Option<Instant>,
}

#[derive(Clone, Default)]
pub struct Tenants {
    file: Option<PathBuf>,
    /// The server's own keys, which no tenant may have.
    operator_keys: Vec<Key>,
    state: Arc<RwLock<State>>,
}

impl Tenants {
    pub(super) fn open(file: Option<PathBuf>, operator_keys: Vec<Key>) -> Result<Self> {
        let tenants = Self { file, operator_keys, ..Self::default() };
        if let Some(file) = &tenants.file {
            let entries = tenants.parse(&read(file));
            tenants.apply(entries.with_context(|| format!("cannot read --tenants {file:?}"))?);
        }
        Ok(tenants)
    }

    pub fn is_enabled(&self) -> bool {
        self.file.is_some()
    }

    pub fn get(&self, id: TenantId) -> Option<Arc<Tenant>> {
        self.state().entries.by_id.get(&id).cloned()
    }

    pub(super) fn find_by_name(&self, name: &str) -> Option<Arc<Tenant>> {
        let state = self.state();
        state.entries.by_id.values().find(|tenant| tenant.id.0 == Some(name)).cloned()
    }

    pub(super) fn find_by_key(&self, key: &Key) -> Option<Grant> {
        self.state().entries.by_key.get(key.digest()).cloned()
    }

    /// Returns every tenant's `adapter_dir`, as of the last valid file.
    pub fn adapter_dirs(&self) -> Vec<String> {
        let state = self.state();
        let dirs = state.last_valid.by_id.values().filter_map(|tenant| tenant.adapter_dir.as_ref());
        dirs.map(|dir| dir.to_string_lossy().into()).collect()
    }

    /// Returns when the tenants file was last loaded, if there is one.
    pub fn read_at(&self) -> Option<Instant> {
        self.state().read_at
    }

    /// Says what is wrong with the file, if it is invalid or unreadable at present.
    pub fn file_error(&self) -> Option<String> {
        self.state().error.clone()
    }

    /// Polls the file for changes, and calls `on_removal` for each tenant that is gone.
    pub async fn watch_file(&self, on_removal: impl Fn(TenantId)) {
        let file_threads = BlockingPool::new(10 * POLL_INTERVAL);
        let mut watcher = Watcher::default();
        while let Some(file) = self.file.clone() {
            let contents = file_threads.run(move || read(&file)).await;
            let contents = contents.unwrap_or_else(|| Err("it does not answer".into()));
            watcher.on_poll(self, contents).into_iter().for_each(&on_removal);
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    fn parse(&self, contents: &Contents) -> Result<Entries> {
        let bytes = contents.as_ref().map_err(|cause| anyhow::anyhow!("{cause}"))?;
        parse::parse_file(bytes, &self.operator_keys)
    }

    fn apply(&self, entries: Entries) {
        let last_valid = entries.clone();
        let state = State { entries, last_valid, error: None, read_at: Some(Instant::now()) };
        *self.state.write().unwrap_or_else(PoisonError::into_inner) = state;
    }

    /// Applies what an invalid file takes away, and nothing else.
    fn apply_invalid(&self, contents: &Contents, cause: String) {
        error!("The tenants file is invalid, so only its removals apply: {cause}");
        let mut state = self.state.write().unwrap_or_else(PoisonError::into_inner);
        state.error = Some(cause);
        // A missing or empty file says nothing about who should have access.
        let Some(bytes) = contents.as_ref().ok().filter(|bytes| !bytes.trim_ascii().is_empty())
        else {
            return;
        };
        state.entries = revocations::apply(&state.last_valid, bytes);
        for (digest, grant) in &state.last_valid.by_key {
            if !state.entries.by_key.contains_key(digest) {
                warn!(tenant = grant.tenant.id.0, "A key is revoked, as the tenants file lacks it");
            }
        }
    }

    fn state(&self) -> RwLockReadGuard<'_, State> {
        self.state.read().unwrap_or_else(PoisonError::into_inner)
    }
}

fn read(file: &Path) -> Contents {
    std::fs::read(file).map_err(|error| error.to_string())
}

/// Decides when the file's contents take effect.
#[derive(Default)]
struct Watcher {
    applied: Option<Contents>,
    last_poll: Option<Contents>,
}

impl Watcher {
    /// Returns the tenants that these contents have removed.
    fn on_poll(&mut self, tenants: &Tenants, contents: Contents) -> Vec<TenantId> {
        let is_unchanged = self.last_poll.replace(contents.clone()).as_ref() == Some(&contents);
        if self.applied.as_ref() == Some(&contents) {
            return Vec::new();
        }
        let mut removed = Vec::from_iter(tenants.state().entries.by_id.keys().copied());
        match tenants.parse(&contents) {
            Ok(entries) => {
                tenants.apply(entries);
                info!("Read the tenants file");
            }
            // An editor may be halfway through saving it.
            Err(_) if !is_unchanged => return Vec::new(),
            Err(cause) => tenants.apply_invalid(&contents, format!("{cause:#}")),
        }
        self.applied = Some(contents);
        removed.retain(|id| tenants.get(*id).is_none());
        removed
    }
}

#[test]
fn an_invalid_file_takes_effect_only_once_it_has_stopped_changing() {
    let tenants = Tenants::default();
    let mut watcher = Watcher::default();
    let mut poll = |text: &str| watcher.on_poll(&tenants, Ok(text.into()));
    let has_access = |key| tenants.find_by_key(&Key::hash(key)).is_some();
    let both = r#"[{"name": "a", "key": "key-a"}, {"name": "b", "key": "key-b"}]"#;
    let half = &both[..32];
    for text in [both, half, both, half] {
        assert!(poll(text).is_empty() && has_access("key-b") && tenants.file_error().is_none());
    }
    assert_eq!(poll(half), [TenantId::named("b")]);
    assert!(has_access("key-a") && !has_access("key-b") && tenants.file_error().is_some());

    // An empty file neither revokes a key nor gives one back.
    assert!(poll("\n").is_empty() && poll("\n").is_empty());
    assert!(has_access("key-a") && !has_access("key-b") && tenants.file_error().is_some());
    poll(both);
    assert!(has_access("key-b") && tenants.file_error().is_none());
}
