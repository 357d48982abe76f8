//! The stored form of usage. A record has what was written to one slot on one day.

use super::day::Day;
use super::table::{Account, Usage, UsageTable};
use crate::store::DocumentKey;
use lorabay_types::{TenantId, without_bom};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

pub const ROOT: &str = "usage";
const FORMAT_VERSION: u32 = 1;
/// A record has the receipts of only this many processes, so that restarts do not make it grow.
pub const MAX_RECEIPTS: usize = 64;

/// Returns a key such as `usage/2027-01/2027-01-31.0.json`.
pub fn key(day: Day, slot: u32) -> DocumentKey {
    let key = format!("{ROOT}/{}/{day}.{slot}.json", day.month());
    DocumentKey::new(&key).expect("it has only plain characters")
}

/// Returns the day of a record's key, or `None` for any other file, such as a copy of a record.
pub fn day_of(stored_key: &DocumentKey) -> Option<Day> {
    let file_name = stored_key.as_str().rsplit('/').next()?;
    let (day, slot) = file_name.strip_suffix(".json")?.split_once('.')?;
    let day = Day::parse(day)?;
    (key(day, slot.parse().ok()?) == *stored_key).then_some(day)
}

#[derive(Default)]
pub struct UsageRecord {
    pub table: UsageTable,
    /// The last write of each process that has written here, oldest first.
    pub receipts: Vec<Receipt>,
}

/// Shows that a record includes a process's batch. It is written atomically with that batch.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Receipt {
    pub writer: u64,
    pub batch: u64,
    /// The number of writes that the record has had, including this one.
    pub revision: u64,
}

#[derive(Deserialize)]
struct Header {
    format_version: u32,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    format_version: u32,
    receipts: Vec<Receipt>,
    rows: Vec<StoredRow>,
}

/// A row is a list, as field names would triple the size of each write. It has the tenant, the
/// adapter, the version, the requests, and the prompt, cached and completion tokens.
type StoredRow = (TenantId, Arc<str>, Option<u32>, u64, u64, u64, u64);

impl UsageRecord {
    /// The error completes a sentence about the record. It quotes nothing, as the record has every
    /// tenant's rows.
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        let bytes = without_bom(bytes);
        let damaged = |error: serde_json::Error| {
            format!("is damaged at line {}, column {}", error.line(), error.column())
        };
        let Header { format_version } = serde_json::from_slice(bytes).map_err(damaged)?;
        if format_version != FORMAT_VERSION {
            return Err(format!("has format {format_version}, which needs a later lorabay"));
        }
        let Stored { receipts, rows, .. } = serde_json::from_slice(bytes).map_err(damaged)?;
        let mut table = UsageTable::default();
        for row in rows {
            let (
                tenant,
                adapter,
                version,
                requests,
                prompt_tokens,
                cached_tokens,
                completion_tokens,
            ) = row;
            let usage = Usage { requests, prompt_tokens, cached_tokens, completion_tokens };
            table.add(&Account { tenant, adapter, version }, usage);
        }
        Ok(Self { table, receipts })
    }

    pub fn serialize(&self) -> Vec<u8> {
        let rows = self.table.rows().map(|(account, usage)| {
            let Account { tenant, adapter, version } = account.clone();
            let Usage { requests, prompt_tokens, cached_tokens, completion_tokens } = usage;
            (tenant, adapter, version, requests, prompt_tokens, cached_tokens, completion_tokens)
        });
        let receipts = self.receipts.clone();
        let stored = Stored { format_version: FORMAT_VERSION, receipts, rows: rows.collect() };
        serde_json::to_vec(&stored).expect("it has no maps")
    }

    pub fn revision(&self) -> u64 {
        self.receipts.last().map_or(0, |receipt| receipt.revision)
    }

    pub fn receipt_of(&self, writer: u64) -> Option<Receipt> {
        self.receipts.iter().copied().find(|receipt| receipt.writer == writer)
    }

    /// Returns whether the receipt of this revision may have been dropped to make room.
    pub fn may_have_forgotten(&self, revision: u64) -> bool {
        self.receipts.len() >= MAX_RECEIPTS && self.receipts[0].revision > revision
    }

    /// Adds a process's batch, together with its receipt.
    pub fn add(&mut self, writer: u64, batch: u64, table: &UsageTable) {
        let receipt = Receipt { writer, batch, revision: self.revision() + 1 };
        self.receipts.retain(|earlier| earlier.writer != writer);
        self.receipts.push(receipt);
        self.receipts.drain(..self.receipts.len().saturating_sub(MAX_RECEIPTS));
        self.table.add_table(table);
    }
}
