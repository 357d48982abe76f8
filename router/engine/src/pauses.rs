//! Starts and ends pauses, on all replicas that share an `--adapter-registry`.
//!
//! The registry has one document with the pauses in effect, which each replica polls. A pause lives
//! only as long as some replica that applies it, as it does without a registry: a forgotten one
//! would otherwise hold every request after any number of restarts. A replica that starts therefore
//! marks the stored pauses as unconfirmed, and applies only those that a running one confirms.

use crate::driver::Driver;
use lorabay_registry::Documents;
use lorabay_scheduler::PauseMode;
use lorabay_types::{Result, TenantId};
use serde::{Deserialize, Serialize};
use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use tokio::time::sleep;
use tracing::{info, warn};

const KEY: &str = "pauses/current.json";
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(200);
/// A replica that starts waits this long for others to confirm the stored pauses.
const CONFIRMATION_TIME: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Pause {
    /// Who asked for it. The operator's pause holds all tenants.
    tenant: TenantId,
    mode: PauseMode,
    /// A random number that tells it from the tenant's earlier pauses.
    id: u32,
    #[serde(rename = "confirmed")]
    is_confirmed: bool,
}

#[derive(Default)]
struct LocalPauses {
    /// The pauses that the scheduler has been given.
    applied: HashMap<TenantId, Pause>,
    /// The ids of the pauses that have ended here, but may still be stored.
    ended: HashSet<u32>,
    /// Whether this replica has marked the pauses from before its start as unconfirmed.
    has_joined: bool,
}

impl LocalPauses {
    fn is_applied(&self, pause: &Pause) -> bool {
        self.applied.get(&pause.tenant).is_some_and(|applied| applied.id == pause.id)
    }

    /// Adds what this replica knows to the stored pauses.
    fn reconcile(&self, mut stored: Vec<Pause>) -> Vec<Pause> {
        stored.retain(|pause| !self.ended.contains(&pause.id));
        for pause in &mut stored {
            pause.is_confirmed = (pause.is_confirmed && self.has_joined) || self.is_applied(pause);
        }
        stored
    }
}

pub struct Pauses {
    driver: Driver,
    /// This is `None` with the default registry, which unrelated servers may share.
    documents: Option<Documents>,
    local: Mutex<LocalPauses>,
    /// Is held from reading the document to applying it, so that an older one is never applied last.
    /// It holds the time at which the last sync began.
    last_sync: tokio::sync::Mutex<Option<Instant>>,
}

impl Pauses {
    pub fn new(driver: Driver, documents: Option<Documents>) -> Arc<Self> {
        Arc::new(Self { driver, documents, local: Mutex::default(), last_sync: Default::default() })
    }

    /// Applies the pauses of the running replicas, and follows them from then on, also while the
    /// server drains.
    pub async fn join_replicas(self: &Arc<Self>) {
        if self.documents.is_none() {
            return;
        }
        if let Err(error) = self.await_confirmations().await {
            warn!("The stored pauses cannot be checked: {error}");
        }
        let pauses = self.clone();
        tokio::spawn(async move {
            loop {
                sleep(pauses.poll_interval()).await;
                // The registry's scan logs an outage, during which the pauses stay as they are.
                _ = pauses.poll().await;
            }
        });
    }

    /// Returns once this replica generates no further token for the tenant, and the others have had
    /// the time to follow.
    pub async fn pause(&self, tenant: TenantId, mode: PauseMode) -> Result<()> {
        let new = Pause { tenant, mode, id: fastrand::u32(..), is_confirmed: true };
        self.sync(|pauses| {
            pauses.retain(|pause| pause.tenant != tenant);
            pauses.push(new);
        })
        .await?;
        if self.documents.is_some() {
            sleep(2 * self.poll_interval()).await;
        }
        self.driver.wait_until_paused(tenant).await
    }

    pub async fn resume(&self, tenant: TenantId) -> Result<()> {
        self.end_here(tenant);
        let synced = self.sync(|pauses| pauses.retain(|pause| pause.tenant != tenant)).await;
        synced.map(drop).map_err(|error| {
            error.with_message(format!(
                "this replica has resumed, but others may stay paused for now, as {error}"
            ))
        })
    }

    /// Ends a tenant's pause on this replica. The next poll that succeeds ends it on the others.
    pub fn end_here(&self, tenant: TenantId) {
        let mut local = self.local();
        if let Some(pause) = local.applied.remove(&tenant) {
            local.ended.insert(pause.id);
            self.driver.set_pause(tenant, None);
        }
    }

    pub async fn is_paused(&self, tenant: TenantId) -> Result<bool> {
        if let Some(documents) = &self.documents {
            // Another replica may have acknowledged a resume since the last poll.
            _ = documents.unless_down(self.poll()).await;
        }
        self.driver.is_paused(tenant).await
    }

    async fn await_confirmations(&self) -> Result<()> {
        let mut stored = self.sync(|_| {}).await?;
        let deadline = Instant::now() + CONFIRMATION_TIME;
        while stored.iter().any(|pause| !pause.is_confirmed) {
            if Instant::now() > deadline {
                info!("Ignoring a stored pause that no running replica applies");
                break;
            }
            sleep(MIN_POLL_INTERVAL).await;
            stored = self.sync(|_| {}).await?;
        }
        Ok(())
    }

    /// Applies the stored pauses. Callers that arrive during a read share the next one, so that a
    /// flood of `/is_paused` cannot delay a pause or a resume.
    async fn poll(&self) -> Result<()> {
        let arrived_at = Instant::now();
        let mut last_sync = self.last_sync.lock().await;
        if *last_sync < Some(arrived_at) {
            self.sync_locked(&mut last_sync, |_| {}).await?;
        }
        Ok(())
    }

    /// Edits the stored pauses, applies them, and returns them. It writes only if they change.
    async fn sync(&self, edit: impl Fn(&mut Vec<Pause>)) -> Result<Vec<Pause>> {
        let mut last_sync = self.last_sync.lock().await;
        self.sync_locked(&mut last_sync, edit).await
    }

    async fn sync_locked(
        &self,
        last_sync: &mut Option<Instant>,
        edit: impl Fn(&mut Vec<Pause>),
    ) -> Result<Vec<Pause>> {
        let began_at = Instant::now();
        let change = |stored: Option<Vec<Pause>>| {
            let mut pauses = self.local().reconcile(stored.unwrap_or_default());
            edit(&mut pauses);
            pauses
        };
        let pauses = match &self.documents {
            Some(documents) => {
                let stored: Vec<Pause> = documents.get(KEY).await?.unwrap_or_default();
                if change(Some(stored.clone())) == stored {
                    stored
                } else {
                    documents.update(KEY, |stored| Ok(change(stored))).await?
                }
            }
            None => {
                let applied = self.local().applied.values().copied().collect();
                change(Some(applied))
            }
        };
        self.apply(&pauses);
        *last_sync = Some(began_at);
        Ok(pauses)
    }

    fn apply(&self, stored: &[Pause]) {
        let mut local = self.local();
        local.has_joined = true;
        local.ended.retain(|id| stored.iter().any(|pause| pause.id == *id));
        let in_effect =
            local.reconcile(stored.to_vec()).into_iter().filter(|pause| pause.is_confirmed);
        let in_effect: HashMap<_, _> = in_effect.map(|pause| (pause.tenant, pause)).collect();
        for tenant in local.applied.keys().filter(|tenant| !in_effect.contains_key(tenant)) {
            info!(tenant = tenant.0, "Resuming, as another replica has");
            self.driver.set_pause(*tenant, None);
        }
        for pause in in_effect.values().filter(|pause| !local.is_applied(pause)) {
            info!(tenant = pause.tenant.0, "Pausing");
            self.driver.set_pause(pause.tenant, Some(pause.mode));
        }
        local.applied = in_effect;
    }

    fn poll_interval(&self) -> Duration {
        let max_staleness =
            self.documents.as_ref().map_or(Duration::ZERO, Documents::max_staleness);
        MIN_POLL_INTERVAL.max(max_staleness / 2)
    }

    fn local(&self) -> MutexGuard<'_, LocalPauses> {
        self.local.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[test]
fn a_stored_pause_is_unconfirmed_until_the_first_sync_succeeds() {
    let pause =
        Pause { tenant: TenantId::OPERATOR, mode: PauseMode::Keep, id: 1, is_confirmed: true };
    let mut local = LocalPauses::default();
    assert!(!local.reconcile(vec![pause])[0].is_confirmed);
    local.has_joined = true;
    assert!(local.reconcile(vec![pause])[0].is_confirmed);
}
