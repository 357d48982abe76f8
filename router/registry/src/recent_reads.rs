//! Lets the requests for a name share one read of a remote store.
//!
//! A read is reused for the store's `max_staleness`, and a change is acknowledged only after that
//! time. So a change still applies to the next request on every replica.

use crate::record::AdapterName;
use crate::store::StoredRecord;
use lorabay_types::Result;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

/// A name's last read and the time at which it began. The lock is held during a read.
type LastRead = tokio::sync::Mutex<Option<(Instant, StoredRecord)>>;

pub struct RecentReads {
    max_staleness: Duration,
    by_name: Mutex<BTreeMap<AdapterName, Arc<LastRead>>>,
}

impl RecentReads {
    pub fn new(max_staleness: Duration) -> Self {
        Self { max_staleness, by_name: Mutex::default() }
    }

    /// Returns the result of a recent read, or else runs `read`.
    pub async fn get_or_read(
        &self,
        name: &AdapterName,
        read: impl Future<Output = Result<StoredRecord>>,
    ) -> Result<StoredRecord> {
        if self.max_staleness.is_zero() {
            return read.await;
        }
        let arrived_at = Instant::now();
        let slot = {
            let mut by_name = self.by_name.lock().unwrap_or_else(PoisonError::into_inner);
            by_name.entry(name.clone()).or_default().clone()
        };
        let mut last_read = slot.lock().await;
        if let Some((began_at, stored)) = &*last_read
            && arrived_at < *began_at + self.max_staleness
        {
            return Ok(stored.clone());
        }
        let began_at = Instant::now();
        let stored = read.await?;
        *last_read = Some((began_at, stored.clone()));
        Ok(stored)
    }

    /// Forgets the reads that are too old to be reused, since requests can make up names.
    pub fn prune(&self) {
        let is_expired = |slot: &LastRead| {
            let is_old = |(began_at, _): &(Instant, _)| began_at.elapsed() > self.max_staleness;
            slot.try_lock().is_ok_and(|last_read| last_read.as_ref().is_none_or(is_old))
        };
        let mut by_name = self.by_name.lock().unwrap_or_else(PoisonError::into_inner);
        by_name.retain(|_, slot| !is_expired(slot));
    }
}
