//! Writes usage to the registry at intervals, and reads it back.

use crate::memory::MemoryReservation;
use lorabay_registry::{DayRange, UsageLog, UsageRow};
use lorabay_types::{Result, Viewer, require};
use std::convert::Infallible;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use tokio::time::{sleep, timeout};
use tracing::{error, info, warn};

/// A crash loses the usage of this interval, and of the write that follows it.
const FLUSH_INTERVAL: Duration = Duration::from_secs(2);
const FINAL_FLUSH_ATTEMPTS: usize = 3;
const FINAL_FLUSH_PAUSE: Duration = Duration::from_millis(250);
const FINAL_FLUSH_TIMEOUT: Duration = Duration::from_secs(10);
/// The memory that a row and its JSON take, apart from the names in that JSON.
const BYTES_PER_ROW: usize = 256;

pub struct UsageStorage {
    pub(super) log: UsageLog,
    is_failing: AtomicBool,
}

impl UsageStorage {
    pub fn new(log: UsageLog) -> Self {
        Self { log, is_failing: AtomicBool::new(false) }
    }

    /// Returns whether the last flush failed.
    pub fn is_failing(&self) -> bool {
        self.is_failing.load(Relaxed)
    }

    /// Returns the rows that `viewer` may see, and grows `memory` to cover them.
    pub async fn query(
        &self,
        range: DayRange,
        viewer: Viewer,
        memory: &mut MemoryReservation,
    ) -> Result<Vec<UsageRow>> {
        require!(
            range.start.zip(range.end).is_none_or(|(start, end)| start <= end),
            "`start` is after `end`"
        );
        let reserve = |rows: &[UsageRow]| {
            let bytes = rows.iter().map(|row| BYTES_PER_ROW + 2 * row.account.adapter.len()).sum();
            memory.grow(bytes).map_err(|error| {
                error.with_message(format!("{error}; ask for fewer days with `start` and `end`"))
            })
        };
        self.log.query(range, viewer, reserve).await
    }

    /// It is safe to cancel this.
    pub async fn flush_periodically(&self) -> Infallible {
        loop {
            sleep(FLUSH_INTERVAL).await;
            self.flush().await;
        }
    }

    /// Writes the rest before the process exits. What the registry does not take goes to the log,
    /// from which the operator can still bill it.
    pub async fn flush_finally(&self) {
        let attempts = async {
            for _ in 0..FINAL_FLUSH_ATTEMPTS {
                if self.flush().await {
                    return;
                }
                sleep(FINAL_FLUSH_PAUSE).await;
            }
        };
        _ = timeout(FINAL_FLUSH_TIMEOUT, attempts).await;
        for UsageRow { day, account, usage } in self.log.unwritten_rows() {
            error!(
                %day,
                tenant = account.tenant.0,
                adapter = &*account.adapter,
                version = account.version,
                requests = usage.requests,
                prompt_tokens = usage.prompt_tokens,
                cached_tokens = usage.cached_tokens,
                completion_tokens = usage.completion_tokens,
                "Usage was not stored"
            );
        }
    }

    /// Returns whether it succeeded. Only the start and the end of an outage are logged.
    async fn flush(&self) -> bool {
        let result = self.log.flush().await;
        let was_failing = self.is_failing.swap(result.is_err(), Relaxed);
        match &result {
            Err(cause) if !was_failing => warn!("Usage stays in memory for now, since {cause}"),
            Ok(()) if was_failing => info!("Usage is being stored again"),
            _ => {}
        }
        result.is_ok()
    }
}
