//! Removes the files of deleted versions and of unfinished uploads from S3, which has no locks.
//!
//! Such a version has a marker. Each replica that writes the version or runs requests on it keeps
//! renewing that marker. One that has not changed for the grace period is *condemned* by a
//! conditional write, and its files are then removed unless the name's record lists them. A
//! replica measures that period on its own clock, and only while it can reach S3.

use super::bucket::{Bucket, ListedObject};
use crate::record::{AdapterRecord, random_id};
use crate::store::record_format::{self, RECORD_SUFFIX};
use crate::store::versions::Holds;
use crate::store::{Guard, StoredRecord, VersionKey};
use anyhow::{Context, Result};
use bytes::Bytes;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tracing::{info, warn};

const MARKERS_DIR: &str = "disposable";
const CONDEMNED: &[u8] = b"condemned";
/// S3 refuses a request that was signed over 15 minutes ago, so no record's write arrives later.
const DEFAULT_GRACE: Duration = Duration::from_secs(20 * 60);
const GRACE_VARIABLE: &str = "LORABAY_REGISTRY_GRACE_S";
const PASSES_PER_GRACE: u32 = 10;

pub struct GarbageCollector {
    bucket: Arc<Bucket>,
    grace: Duration,
    /// The versions that this replica writes or runs requests on.
    holds: Holds,
    last_pass: tokio::sync::Mutex<Pass>,
}

#[derive(Default)]
struct Pass {
    began_at: Option<Instant>,
    /// When each marker was first seen with its present ETag.
    unchanged_since: HashMap<(String, String), Instant>,
}

impl GarbageCollector {
    pub fn new(bucket: Arc<Bucket>) -> Result<Self> {
        let grace = match std::env::var(GRACE_VARIABLE) {
            Ok(text) => (text.parse().ok().filter(|seconds| *seconds > 0).map(Duration::from_secs))
                .with_context(|| format!("{GRACE_VARIABLE} must be a whole number above 0"))?,
            Err(_) => DEFAULT_GRACE,
        };
        Ok(Self { bucket, grace, holds: Holds::default(), last_pass: Default::default() })
    }

    /// Renews the version's marker, if it has or gets one, for as long as the guard lives.
    pub fn hold(&self, key: &VersionKey) -> Guard {
        self.holds.get_or_insert(key, Arc::new(()))
    }

    /// Makes a pass over all markers, if one is due.
    pub async fn collect(&self) {
        let mut last_pass = self.last_pass.lock().await;
        if last_pass.began_at.is_some_and(|time| time.elapsed() < self.grace / PASSES_PER_GRACE) {
            return;
        }
        self.holds.prune();
        let earlier = std::mem::take(&mut last_pass.unchanged_since);
        last_pass.began_at = Some(Instant::now());
        // After a failure all periods start again, as the other replicas may not have reached S3.
        let Ok(markers) = self.bucket.list_below(MARKERS_DIR).await else { return };
        let listed_at = Instant::now();
        let (in_use, unused): (Vec<_>, Vec<_>) =
            markers.into_iter().partition(|marker| self.holds.get(&version_of(marker)).is_some());
        for marker in in_use {
            if let Err(error) = renew_marker(&self.bucket, &version_of(&marker)).await {
                warn!("Cannot renew {:?} in the adapter registry: {error:#}", marker.key);
            }
        }
        for marker in unused {
            let state = (marker.key.clone(), marker.etag.clone());
            let since = earlier.get(&state).copied().unwrap_or(listed_at);
            // A long run of removals must not delay the next renewals.
            let is_due = listed_at - since >= self.grace
                && listed_at.elapsed() < self.grace / PASSES_PER_GRACE;
            if !is_due {
                last_pass.unchanged_since.insert(state, since);
            } else if let Err(error) = self.remove(&marker).await {
                warn!("Cannot clean up {:?} in the adapter registry: {error:#}", marker.key);
            }
        }
    }

    async fn remove(&self, marker: &ListedObject) -> Result<()> {
        let Some(stored) = self.bucket.get(&marker.key).await? else { return Ok(()) };
        let is_renewed = stored.version.etag.trim_matches('"') != marker.etag.trim_matches('"');
        if is_renewed
            || !self.bucket.put_if(&marker.key, CONDEMNED.into(), Some(&stored.version)).await?
        {
            return Ok(());
        }
        // The record is read only now, since an upload that is committed later is not acknowledged.
        let key = version_of(marker);
        match read_record(&self.bucket, &key).await? {
            StoredRecord::Record(record) if lists(&record, &key) => {
                return keep_version(&self.bucket, &key).await;
            }
            // Such a record may list it.
            StoredRecord::Damaged(_) | StoredRecord::Unreadable(_) => return Ok(()),
            StoredRecord::Record(_) | StoredRecord::Missing => {}
        }
        info!("Removing {:?}, which is no stored version", key.path());
        remove_version(&self.bucket, &key).await
    }
}

pub async fn write_marker(bucket: &Bucket, key: &VersionKey) -> Result<()> {
    bucket.overwrite(&marker_of(key), new_content()).await
}

/// Starts a marker's grace period again. Returns false if the marker is condemned or gone.
pub async fn renew_marker(bucket: &Bucket, key: &VersionKey) -> Result<bool> {
    let marker = marker_of(key);
    loop {
        let stored = bucket.get(&marker).await?.filter(|stored| stored.bytes != CONDEMNED);
        let Some(stored) = stored else { return Ok(false) };
        if bucket.put_if(&marker, new_content(), Some(&stored.version)).await? {
            return Ok(true);
        }
    }
}

/// Removes the marker of a version that its record has just listed.
pub async fn keep_version(bucket: &Bucket, key: &VersionKey) -> Result<()> {
    bucket.delete(&marker_of(key)).await?;
    // Another replica may have deleted the version meanwhile, and written that marker.
    match read_record(bucket, key).await? {
        StoredRecord::Record(record) if !lists(&record, key) => write_marker(bucket, key).await,
        _ => Ok(()),
    }
}

/// Removes a version's files, and last its marker, so that a failure is made up for later.
pub async fn remove_version(bucket: &Bucket, key: &VersionKey) -> Result<()> {
    for file in bucket.list_below(&key.path()).await? {
        bucket.delete(&file.key).await?;
    }
    bucket.delete(&marker_of(key)).await
}

/// Reads the record of the name that a version belongs to.
async fn read_record(bucket: &Bucket, key: &VersionKey) -> Result<StoredRecord> {
    let record_key = key.0.split('-').next().unwrap_or_default().to_owned() + RECORD_SUFFIX;
    let object = bucket.get(&record_key).await?;
    Ok(object
        .map_or(StoredRecord::Missing, |object| record_format::parse(&record_key, &object.bytes)))
}

fn lists(record: &AdapterRecord, key: &VersionKey) -> bool {
    record.versions().iter().any(|version| VersionKey::new(&record.name, version.id) == *key)
}

fn marker_of(key: &VersionKey) -> String {
    format!("{MARKERS_DIR}/{}", key.0)
}

fn version_of(marker: &ListedObject) -> VersionKey {
    VersionKey(marker.key.strip_prefix(MARKERS_DIR).unwrap_or_default().trim_matches('/').into())
}

/// An ETag changes only with the content.
fn new_content() -> Bytes {
    random_id().to_string().into()
}
