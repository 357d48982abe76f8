//! Adds a batch to a record exactly once, whichever writes fail.

use super::record::{self, UsageRecord};
use super::{Batch, FoundRecord, UsageLog};
use crate::registry::store_failed;
use anyhow::anyhow;
use lorabay_types::Result;
use std::sync::Arc;
use tokio::task::spawn_blocking;
use tracing::warn;

#[derive(Default)]
pub(super) struct Writer {
    slot: u32,
    /// The revision that the last write would give its record, while its outcome is unknown.
    attempted_revision: Option<u64>,
}

/// What to do about a batch, given its slot's record.
enum Next {
    Write,
    ChangeSlot,
    Done,
}

impl Writer {
    /// After an error, the next call must pass the same batch.
    pub async fn write(&mut self, log: &UsageLog, batch: Arc<Batch>) -> Result<()> {
        let mut refused_key = None;
        loop {
            let key = record::key(batch.day, self.slot);
            let (document, mut record) = match log.read_record(&key).await? {
                None => (None, UsageRecord::default()),
                Some(FoundRecord { document, parsed: Ok(record) }) => (Some(document), record),
                Some(FoundRecord { parsed: Err(problem), .. }) => {
                    warn!("Usage goes to another record, since {key} {problem}");
                    self.change_slot();
                    continue;
                }
            };
            match self.decide(&record, log.writer_id, batch.number) {
                Next::Done => break,
                Next::ChangeSlot => self.change_slot(),
                // Nobody has won in its place, so the store is busy. The next flush tries again.
                Next::Write if refused_key.as_ref() == Some(&key) => {
                    return Err(store_failed(anyhow!("it refused a write of {key}")));
                }
                Next::Write => {
                    self.attempted_revision = Some(record.revision() + 1);
                    let writer_id = log.writer_id;
                    let batch = batch.clone();
                    let bytes = spawn_blocking(move || {
                        record.add(writer_id, batch.number, &batch.table);
                        record.serialize()
                    });
                    let written = log.store.put_document(&key, bytes.await?, document.into()).await;
                    // Even a refusal may be the answer to a client's retry of a write that worked.
                    if written.map_err(store_failed)? {
                        break;
                    }
                    refused_key = Some(key);
                }
            }
        }
        self.attempted_revision = None;
        Ok(())
    }

    fn decide(&self, record: &UsageRecord, writer_id: u64, batch_number: u64) -> Next {
        let receipt = record.receipt_of(writer_id);
        if receipt.is_some_and(|receipt| receipt.batch >= batch_number) {
            return Next::Done;
        }
        match self.attempted_revision {
            // The attempt may yet take effect, but it and its repetition exclude each other.
            Some(attempted) if record.revision() < attempted => Next::Write,
            Some(attempted) if record.may_have_forgotten(attempted) => {
                warn!("A write of usage is not repeated, as it is unknown whether it took effect");
                Next::Done
            }
            // Another process has won that revision, so the attempt can never take effect.
            Some(_) => Next::ChangeSlot,
            None if receipt.is_some_and(|receipt| receipt.revision < record.revision()) => {
                Next::ChangeSlot
            }
            None => Next::Write,
        }
    }

    fn change_slot(&mut self) {
        *self = Self { slot: self.slot + 1, attempted_revision: None };
    }
}
