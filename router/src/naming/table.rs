//! The names as this replica knows them, kept in step with the registry. No lock is held while a
//! file is read. Instead, a record that was read before an entry's last change is not applied.

use super::Names;
use super::record::{Name, Record};
use super::registry::{Registry, Stored};
use crate::error::{Kind, Result};
use crate::mount::Mount;
use crate::scheduler::AdapterSpec;
use crate::tenant::TenantId;
use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, MutexGuard, PoisonError};
use std::time::{Duration, Instant, SystemTime};

/// A folder's time of change is coarse, so it proves nothing until it is this old.
const SETTLED: Duration = Duration::from_secs(2);
/// Between two turns of the serving thread.
const APPLIED_AT_ONCE: usize = 256;

#[derive(Default)]
pub struct Table {
    /// Each with the number of its last change. With a registry, unloads stay in it.
    entries: BTreeMap<Name, (Arc<Record>, u64)>,
    pub changes: u64,
}

impl Table {
    pub fn insert(&mut self, record: Record) -> Option<Arc<Record>> {
        self.changes += 1;
        let old = self.entries.insert(record.name.clone(), (Arc::new(record), self.changes));
        old.map(|(record, _)| record)
    }

    pub fn get(&self, name: &Name) -> Option<Arc<Record>> {
        self.entries.get(name).map(|(record, _)| record.clone())
    }

    /// The loaded ones, from a tenant's first on. The operator's are the first of all.
    pub fn records_from(&self, tenant: TenantId) -> impl Iterator<Item = &Arc<Record>> {
        let entries = self.entries.range(Name::new(tenant, "")..);
        entries.map(|(_, (record, _))| record).filter(|record| record.is_loaded())
    }

    pub fn records_of(&self, tenant: TenantId) -> impl Iterator<Item = &Arc<Record>> {
        self.records_from(tenant).take_while(move |record| record.name.tenant == tenant)
    }
}

/// A registry, with threads for each kind of call, so that none waits for another.
pub struct Shared {
    pub registry: Registry,
    reads: Mount,
    writes: Mount,
    scans: Mount,
    /// When the last scan began, and the registry's last change if no later one can look the same.
    last_scan: tokio::sync::Mutex<(Instant, Option<SystemTime>)>,
}

impl Shared {
    pub fn new(registry: Registry) -> Self {
        let [reads, writes, scans] = [10, 60, 300].map(Duration::from_secs).map(Mount::new);
        Self { registry, reads, writes, scans, last_scan: (Instant::now(), None).into() }
    }

    async fn call<T: Send + 'static>(
        &self,
        mount: &Mount,
        job: impl FnOnce(Registry) -> anyhow::Result<T> + Send + 'static,
    ) -> Result<T> {
        let registry = self.registry.clone();
        let done = mount.run(|| job(registry)).await;
        let done = done.unwrap_or_else(|| Err(anyhow::anyhow!("it does not answer")));
        done.map_err(|error| {
            Kind::Unavailable.error(format!("--adapter-registry failed: {error:#}"))
        })
    }
}

impl Names {
    pub(super) fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A name as it is now.
    pub(super) async fn current(&self, name: &Name) -> Result<Stored> {
        while let Some(shared) = &self.registry {
            let (seen, name) = (self.table().changes, name.clone());
            match shared.call(&shared.reads, move |registry| registry.read(&name)).await? {
                Stored::Record(record) if self.apply(&record, seen) => break,
                Stored::Record(_) => {}
                Stored::Nothing => break,
                damaged => return Ok(damaged),
            }
        }
        Ok(self.known(name))
    }

    /// After a write that failed, and so may have happened or may yet.
    pub(super) async fn surely_lacks(&self, name: &Name, id: u64) -> bool {
        let has_it = |record: &Record| record.history.as_ref().is_some_and(|all| all.has(id));
        self.registry.as_ref().is_none_or(|shared| shared.writes.is_idle())
            && self.current(name).await.is_ok_and(|stored| !stored.record().is_some_and(has_it))
    }

    /// Replaces a record by what `change` makes of it, and returns the old one and the new.
    pub(super) async fn revise(
        &self,
        name: &Name,
        change: impl Fn(&Stored) -> Result<Record>,
    ) -> Result<(Stored, Record)> {
        let version = |stored: &Stored| stored.record().map(|record| record.version);
        loop {
            let old = self.current(name).await?;
            let (new, seen) = (change(&old)?, version(&old));
            if self.replace(new.clone(), move |stored| version(stored) == seen).await? {
                return Ok((old, new));
            }
        }
    }

    /// Returns false, and changes nothing, unless `allows` what the name is at that moment.
    pub(super) async fn replace(
        &self,
        record: Record,
        allows: impl FnOnce(&Stored) -> bool + Send + 'static,
    ) -> Result<bool> {
        let (known, seen) = (self.known(&record.name), self.table().changes);
        let Some(shared) = &self.registry else {
            return Ok(allows(&known) && self.apply(&record, seen));
        };
        let allows = move |stored: &Stored| {
            allows(if matches!(stored, Stored::Nothing) { &known } else { stored })
        };
        let name = record.name.clone();
        let write = move |registry: Registry| registry.write_if(&record, allows);
        let is_written = shared.call(&shared.writes, write).await?;
        // Should this fail, the next request reads it.
        _ = self.current(&name).await;
        Ok(is_written)
    }

    /// The names that a tenant can use: its own, and then the operator's.
    pub async fn list(&self, tenant: TenantId) -> Result<Vec<Arc<Record>>> {
        self.scan().await?;
        let table = self.table();
        let is_hidden = |record: &Record| {
            table.get(&Name::new(tenant, &record.name.text)).is_some_and(|own| own.is_loaded())
        };
        let shared = table.records_of(TenantId::OPERATOR).filter(|record| !is_hidden(record));
        Ok(table.records_of(tenant).chain(shared).cloned().collect())
    }

    /// Callers that come during a scan share the next.
    pub(super) async fn scan(&self) -> Result<()> {
        let (Some(shared), arrived) = (&self.registry, Instant::now()) else { return Ok(()) };
        let mut last_scan = shared.last_scan.lock().await;
        let (began, known) = *last_scan;
        if began > arrived {
            return Ok(());
        }
        let (began, seen) = (Instant::now(), self.table().changes);
        let read = move |registry: Registry| {
            let changed = registry.last_change()?;
            let settled = changed.elapsed().is_ok_and(|age| age > SETTLED).then_some(changed);
            Ok((settled, if known == Some(changed) { Vec::new() } else { registry.read_all()? }))
        };
        let (settled, records) = shared.call(&shared.scans, read).await?;
        for (index, record) in records.into_iter().enumerate() {
            self.apply(&record, seen);
            if index % APPLIED_AT_ONCE == 0 {
                tokio::task::yield_now().await;
            }
        }
        *last_scan = (began, settled);
        Ok(())
    }

    /// Returns false if the entry has changed since change number `seen`, so this may be older.
    pub(super) fn apply(&self, record: &Record, seen: u64) -> bool {
        let mut table = self.table();
        if let Some((old, change)) = table.entries.get(&record.name) {
            if old.agrees_with(record) && (old.sha256.is_some() || record.sha256.is_none()) {
                return true;
            } else if *change > seen {
                return false;
            }
        }
        let old = match (record.is_loaded(), &self.registry) {
            (false, None) => table.entries.remove(&record.name).map(|(old, _)| old),
            _ => table.insert(record.clone()),
        };
        if let Some(old) = old.filter(|old| !old.agrees_with(record)) {
            // Versions that stay keep their places in the tiers, unless a pin comes or goes.
            let kept = HashSet::<_>::from_iter(self.specs(record).map(|o| (o.version, o.pinned)));
            let is_kept = |spec: &AdapterSpec| {
                old.history.is_some() && kept.contains(&(spec.version, spec.pinned))
            };
            self.specs(&old).filter(|spec| !is_kept(spec)).for_each(|o| self.driver.forget(o));
        }
        true
    }

    fn known(&self, name: &Name) -> Stored {
        self.table().get(name).map_or(Stored::Nothing, |record| Stored::Record((*record).clone()))
    }
}
