//! Stores usage, and adds up that of all replicas.
//!
//! Usage gathers in memory. A flush turns each day's into a numbered *batch*, and adds that to the
//! day's record in this replica's *slot*. A new process starts in slot 0, and a replica that finds
//! its slot taken moves to the next. So each replica comes to write records of its own, and a day
//! has about as many records as there were replicas at once, however often they restart.
//!
//! Every write is conditional, and leaves a *receipt* with the batch's number. After a write whose
//! outcome is unknown, the receipt tells whether to repeat it.

mod day;
mod query;
mod record;
mod table;
#[cfg(test)]
mod tests;
mod writer;

pub use day::{Day, DayRange};
pub use query::UsageRow;
pub use table::{Account, OTHER_ADAPTERS, Usage};

use crate::registry::store_failed;
use crate::store::{Document, DocumentKey, DocumentStore};
use lorabay_types::Result;
use record::UsageRecord;
use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use table::UsageTable;
use tokio::task::spawn_blocking;
use writer::Writer;

pub struct UsageLog {
    store: Arc<dyn DocumentStore>,
    /// Identifies this process in receipts.
    writer_id: u64,
    unwritten: Mutex<Unwritten>,
    /// This is held for the length of a flush.
    writer: tokio::sync::Mutex<Writer>,
}

/// The usage that the store is not known to have.
#[derive(Clone, Default)]
struct Unwritten {
    /// A flush has begun on these batches. They never change, and are written in this order.
    batches: VecDeque<Arc<Batch>>,
    /// The usage that is in no batch yet.
    recent: BTreeMap<Day, UsageTable>,
    next_batch_number: u64,
}

struct Batch {
    number: u64,
    day: Day,
    table: UsageTable,
}

/// A record as it was read.
struct FoundRecord {
    document: Document,
    /// The error says what is wrong with the document.
    parsed: std::result::Result<UsageRecord, String>,
}

impl UsageLog {
    pub(crate) fn new(store: Arc<dyn DocumentStore>) -> Self {
        // Any JSON tool can copy 53 bits exactly.
        let writer_id = fastrand::u64(..1 << 53);
        Self { store, writer_id, unwritten: Mutex::default(), writer: Default::default() }
    }

    /// Counts usage in memory, from where the next flush takes it.
    pub fn add(&self, day: Day, account: &Account, usage: Usage) {
        self.unwritten().recent.entry(day).or_default().add(account, usage);
    }

    /// Stores all usage that has been added. After an error or a cancellation, the next flush
    /// continues where this one stopped.
    pub async fn flush(&self) -> Result<()> {
        let mut writer = self.writer.lock().await;
        // New batches wait for the old ones, so that an outage does not pile them up.
        self.write_batches(&mut writer).await?;
        self.unwritten().batch_recent();
        self.write_batches(&mut writer).await
    }

    async fn write_batches(&self, writer: &mut Writer) -> Result<()> {
        loop {
            let Some(batch) = self.unwritten().batches.front().cloned() else { return Ok(()) };
            writer.write(self, batch).await?;
            self.unwritten().batches.pop_front();
        }
    }

    async fn read_record(&self, key: &DocumentKey) -> Result<Option<FoundRecord>> {
        let Some(document) = self.store.get_document(key).await.map_err(store_failed)? else {
            return Ok(None);
        };
        let parse = || FoundRecord { parsed: UsageRecord::parse(&document.bytes), document };
        Ok(Some(spawn_blocking(parse).await?))
    }

    fn unwritten(&self) -> MutexGuard<'_, Unwritten> {
        self.unwritten.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Unwritten {
    fn batch_recent(&mut self) {
        for (day, table) in std::mem::take(&mut self.recent) {
            self.batches.push_back(Arc::new(Batch { number: self.next_batch_number, day, table }));
            self.next_batch_number += 1;
        }
    }
}
