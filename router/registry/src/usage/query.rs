//! Adds up the records of a range of days, and this replica's unwritten usage.

use super::record::{self, ROOT};
use super::table::UsageTable;
use super::{Account, Batch, Day, DayRange, Usage, UsageLog};
use crate::registry::store_failed;
use crate::store::DocumentKey;
use lorabay_types::{ErrorKind, Result, Viewer};
use std::collections::BTreeMap;
use std::sync::Arc;
use tokio::task::spawn_blocking;

/// A longer range lists all records at once.
const MAX_MONTHS_LISTED_SINGLY: usize = 24;

#[derive(Debug, PartialEq)]
pub struct UsageRow {
    pub day: Day,
    pub account: Account,
    pub usage: Usage,
}

/// Where one day's usage is.
#[derive(Default)]
struct Sources {
    keys: Vec<DocumentKey>,
    batches: Vec<Arc<Batch>>,
}

/// The sums of one day's usage, as far as one viewer may see it.
struct Totals {
    viewer: Viewer,
    by_account: BTreeMap<Account, Usage>,
}

impl UsageLog {
    /// Returns the rows that `viewer` may see, sorted by day and account. It fails if any record
    /// in the range cannot be read, so that a bill is never silently short. `reserve` gets each
    /// day's rows before they are kept, and may refuse them.
    pub async fn query(
        &self,
        range: DayRange,
        viewer: Viewer,
        mut reserve: impl FnMut(&[UsageRow]) -> Result<()>,
    ) -> Result<Vec<UsageRow>> {
        // Memory is read first, so that a flush in between cannot hide usage from both reads.
        let mut days = BTreeMap::<Day, Sources>::new();
        for batch in self.unwritten_batches() {
            days.entry(batch.day).or_default().batches.push(batch);
        }
        for key in self.list_records(range).await? {
            if let Some(day) = record::day_of(&key) {
                days.entry(day).or_default().keys.push(key);
            }
        }
        let mut rows = Vec::new();
        for (day, sources) in days.into_iter().filter(|(day, _)| range.contains(*day)) {
            let day_rows = self.add_up(sources, viewer).await?.into_rows(day);
            reserve(&day_rows)?;
            rows.extend(day_rows);
        }
        Ok(rows)
    }

    /// Returns the rows that the store is not known to have.
    pub fn unwritten_rows(&self) -> Vec<UsageRow> {
        let batches = self.unwritten_batches();
        let rows_of =
            |batch: &Arc<Batch>| Totals::new(Viewer::Admin).with(&batch.table).into_rows(batch.day);
        batches.iter().flat_map(rows_of).collect()
    }

    /// Returns a copy of the unwritten usage. What is in no batch yet gets the lowest number that
    /// its batch can have.
    fn unwritten_batches(&self) -> Vec<Arc<Batch>> {
        let unwritten = self.unwritten().clone();
        let number = unwritten.next_batch_number;
        let recent = unwritten.recent.into_iter().map(|(day, table)| Batch { number, day, table });
        unwritten.batches.into_iter().chain(recent.map(Arc::new)).collect()
    }

    /// Lists the records of the range's months, and perhaps others.
    async fn list_records(&self, range: DayRange) -> Result<Vec<DocumentKey>> {
        // Another replica's clock may be ahead.
        let end = range.end.unwrap_or(Day::today().next());
        let months = range.start.map(|start| {
            Vec::from_iter(start.months_until(end).take(MAX_MONTHS_LISTED_SINGLY + 1))
        });
        let prefixes = match months.filter(|months| months.len() <= MAX_MONTHS_LISTED_SINGLY) {
            Some(months) => months.iter().map(|month| format!("{ROOT}/{month}")).collect(),
            None => vec![ROOT.to_owned()],
        };
        let mut keys = Vec::new();
        for prefix in prefixes {
            let prefix = DocumentKey::new(&prefix).expect("it has only plain characters");
            keys.extend(self.store.list_documents(&prefix).await.map_err(store_failed)?);
        }
        Ok(keys)
    }

    async fn add_up(&self, sources: Sources, viewer: Viewer) -> Result<Totals> {
        let Sources { keys, mut batches } = sources;
        let mut totals = Totals::new(viewer);
        for key in keys {
            let Some(found) = self.read_record(&key).await? else { continue };
            let record = found.parsed.map_err(|problem| {
                ErrorKind::Unavailable.error(format!("{key} in the adapter registry {problem}"))
            })?;
            if let Some(receipt) = record.receipt_of(self.writer_id) {
                batches.retain(|batch| batch.number > receipt.batch);
            }
            totals = spawn_blocking(move || totals.with(&record.table)).await?;
        }
        Ok(batches.iter().fold(totals, |totals, batch| totals.with(&batch.table)))
    }
}

impl Totals {
    fn new(viewer: Viewer) -> Self {
        Self { viewer, by_account: BTreeMap::new() }
    }

    fn with(mut self, table: &UsageTable) -> Self {
        for (account, usage) in table.rows() {
            if self.viewer.can_see(account.tenant) {
                *self.by_account.entry(account.clone()).or_default() += usage;
            }
        }
        self
    }

    fn into_rows(self, day: Day) -> Vec<UsageRow> {
        let rows = self.by_account.into_iter();
        rows.map(|(account, usage)| UsageRow { day, account, usage }).collect()
    }
}
