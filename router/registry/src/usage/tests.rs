//! Tests of replicas that share a store whose writes fail in every way.

use super::*;
use crate::store::{DirectoryStore, Precondition};
use anyhow::bail;
use async_trait::async_trait;
use lorabay_types::{TenantId, Viewer};

const ONE_REQUEST: Usage =
    Usage { requests: 1, prompt_tokens: 0, cached_tokens: 0, completion_tokens: 0 };

#[derive(Clone, Copy, Default)]
enum Fault {
    #[default]
    None,
    /// The write fails, and has no effect.
    Lost,
    /// The write takes effect, but is reported as an error.
    AnswerLost,
    /// The write takes effect, and its retry is refused.
    Repeated,
    /// The write is refused, although its precondition holds.
    Busy,
    /// The write times out, and arrives later.
    Late,
}

type Write = (DocumentKey, Vec<u8>, Precondition);

/// Passes calls to a directory, and applies a fault to the next write.
struct FlakyStore {
    inner: DirectoryStore,
    next_fault: Mutex<Fault>,
    late_writes: Mutex<Vec<Write>>,
    /// The keys and prefixes that have been read.
    reads: Mutex<Vec<String>>,
    dir: tempfile::TempDir,
}

impl FlakyStore {
    fn new() -> Arc<Self> {
        let dir = tempfile::tempdir().unwrap();
        Arc::new(Self {
            inner: DirectoryStore::open(dir.path(), false).unwrap(),
            next_fault: Mutex::default(),
            late_writes: Mutex::default(),
            reads: Mutex::default(),
            dir,
        })
    }

    async fn deliver_late_writes(&self) {
        let writes = std::mem::take(&mut *self.late_writes.lock().unwrap());
        for (key, bytes, precondition) in writes {
            self.inner.put_document(&key, bytes, precondition).await.unwrap();
        }
    }

    async fn keys(&self) -> Vec<DocumentKey> {
        self.inner.list_documents(&DocumentKey::new("usage").unwrap()).await.unwrap()
    }
}

#[async_trait]
impl DocumentStore for FlakyStore {
    async fn get_document(&self, key: &DocumentKey) -> anyhow::Result<Option<Document>> {
        self.reads.lock().unwrap().push(key.to_string());
        self.inner.get_document(key).await
    }

    async fn put_document(
        &self,
        key: &DocumentKey,
        bytes: Vec<u8>,
        precondition: Precondition,
    ) -> anyhow::Result<bool> {
        let fault = std::mem::take(&mut *self.next_fault.lock().unwrap());
        match fault {
            Fault::None => return self.inner.put_document(key, bytes, precondition).await,
            Fault::Repeated => {
                return self.inner.put_document(key, bytes, precondition).await.map(|_| false);
            }
            Fault::AnswerLost => _ = self.inner.put_document(key, bytes, precondition).await,
            Fault::Late => {
                self.late_writes.lock().unwrap().push((key.clone(), bytes, precondition))
            }
            Fault::Busy => return Ok(false),
            Fault::Lost => {}
        }
        bail!("it does not answer")
    }

    async fn list_documents(&self, prefix: &DocumentKey) -> anyhow::Result<Vec<DocumentKey>> {
        self.reads.lock().unwrap().push(prefix.to_string());
        self.inner.list_documents(prefix).await
    }
}

fn day(text: &str) -> Day {
    Day::parse(text).unwrap()
}

fn account(tenant: &str) -> Account {
    Account { tenant: TenantId::named(tenant), adapter: "sql".into(), version: Some(1) }
}

async fn bill_and_flush(log: &UsageLog, on: &str) -> Result<()> {
    log.add(day(on), &account("acme"), ONE_REQUEST);
    log.flush().await
}

async fn count_requests(log: &UsageLog, range: DayRange, viewer: Viewer) -> Result<u64> {
    let rows = log.query(range, viewer, |_| Ok(())).await?;
    Ok(rows.iter().map(|row| row.usage.requests).sum())
}

async fn all_requests(log: &UsageLog) -> u64 {
    count_requests(log, DayRange::default(), Viewer::Admin).await.unwrap()
}

#[tokio::test]
async fn usage_counts_exactly_once_whichever_writes_fail() {
    let faults =
        [Fault::None, Fault::Lost, Fault::AnswerLost, Fault::Repeated, Fault::Busy, Fault::Late];
    for seed in 0..10 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let store = FlakyStore::new();
        let tenants = ["a", "b", "c"];
        let replicas = tenants.map(|_| UsageLog::new(store.clone()));
        let mut expected = [0; 3];
        let num_days = 1 + seed as usize % 2;
        for _ in 0..40 {
            let index = rng.usize(..3);
            let log = &replicas[index];
            let today = day(["2027-01-31", "2027-02-01"][rng.usize(..num_days)]);
            log.add(today, &account(tenants[index]), ONE_REQUEST);
            expected[index] += 1;
            *store.next_fault.lock().unwrap() = faults[rng.usize(..faults.len())];
            _ = log.flush().await;
            if rng.u8(..4) == 0 {
                store.deliver_late_writes().await;
            }
            // A replica knows its own usage, whether or not that has been written.
            let viewer = Viewer::Tenant(TenantId::named(tenants[index]));
            assert_eq!(count_requests(log, DayRange::default(), viewer).await, Ok(expected[index]));
        }
        *store.next_fault.lock().unwrap() = Fault::None;
        for log in &replicas {
            log.flush().await.unwrap();
        }
        store.deliver_late_writes().await;
        assert_eq!(all_requests(&UsageLog::new(store.clone())).await, 40, "seed {seed}");
        // Around midnight, two replicas can displace each other on different days, and both move.
        if num_days == 1 {
            assert_eq!(store.keys().await.len(), replicas.len(), "seed {seed}");
        }
    }
}

#[tokio::test]
async fn restarts_add_no_records_and_do_not_enlarge_them() {
    let store = FlakyStore::new();
    let steady = UsageLog::new(store.clone());
    for _ in 0..2 * record::MAX_RECEIPTS {
        bill_and_flush(&steady, "2027-01-31").await.unwrap();
        bill_and_flush(&UsageLog::new(store.clone()), "2027-01-31").await.unwrap();
    }
    assert_eq!(all_requests(&steady).await, 4 * record::MAX_RECEIPTS as u64);
    assert_eq!(store.keys().await.len(), 2);
    let record = steady.read_record(&record::key(day("2027-01-31"), 0)).await.unwrap().unwrap();
    assert_eq!(record.parsed.unwrap().receipts.len(), record::MAX_RECEIPTS);
}

#[tokio::test]
async fn a_write_whose_receipt_has_been_dropped_is_not_repeated() {
    let store = FlakyStore::new();
    let cut_off = UsageLog::new(store.clone());
    *store.next_fault.lock().unwrap() = Fault::AnswerLost;
    bill_and_flush(&cut_off, "2027-01-31").await.unwrap_err();
    for _ in 0..record::MAX_RECEIPTS {
        bill_and_flush(&UsageLog::new(store.clone()), "2027-01-31").await.unwrap();
    }
    cut_off.flush().await.unwrap();
    assert_eq!(all_requests(&cut_off).await, 1 + record::MAX_RECEIPTS as u64);
}

#[tokio::test]
async fn a_query_reads_only_its_days_and_an_idle_flush_nothing() {
    let store = FlakyStore::new();
    let log = UsageLog::new(store.clone());
    for on in ["2025-06-01", "2026-12-30", "2026-12-31", "2027-01-01", "2027-01-02"] {
        bill_and_flush(&log, on).await.unwrap();
    }
    store.reads.lock().unwrap().clear();
    log.flush().await.unwrap();
    let range = DayRange { start: Some(day("2026-12-31")), end: Some(day("2027-01-01")) };
    assert_eq!(count_requests(&log, range, Viewer::Admin).await, Ok(2));
    let records = ["usage/2026-12/2026-12-31.0.json", "usage/2027-01/2027-01-01.0.json"];
    let expected = [["usage/2026-12", "usage/2027-01"], records].concat();
    assert_eq!(*store.reads.lock().unwrap(), expected);
}

#[tokio::test]
async fn a_record_that_cannot_be_read_is_kept_and_fails_the_queries_of_its_day() {
    for (text, problem) in [("{\"format_", "is damaged"), ("{\"format_version\": 2}", "format 2")] {
        let store = FlakyStore::new();
        let log = UsageLog::new(store.clone());
        bill_and_flush(&log, "2027-01-31").await.unwrap();
        let path = store.dir.path().join("usage/2027-01/2027-01-31.0.json");
        let backup = path.with_extension("json.backup");
        std::fs::rename(&path, &backup).unwrap();
        std::fs::write(&path, text).unwrap();
        bill_and_flush(&log, "2027-01-31").await.unwrap();
        assert_eq!(std::fs::read_to_string(&path).unwrap(), text);
        let error = count_requests(&log, DayRange::default(), Viewer::Admin).await.unwrap_err();
        assert!(error.message.contains("2027-01-31.0.json") && error.message.contains(problem));
        std::fs::copy(&backup, &path).unwrap();
        assert_eq!(all_requests(&log).await, 2);
    }
}

#[test]
fn a_day_is_a_plain_date() {
    for text in ["2027-02-30", "20270131", "2027-01-31T10:00", "2027-1-31", "-000001-01-01", ""] {
        assert_eq!(Day::parse(text), None, "{text}");
    }
}
