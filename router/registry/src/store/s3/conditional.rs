//! Conditional writes whose outcome is known even if S3's answer is lost.
//!
//! A write that is repeated after a lost answer fails its own condition. Taking that for a lost
//! race would apply a change twice. Each write therefore has an id, and an object's metadata lists
//! the ids of its last writes, so that a writer finds its own even after others have followed it.

use super::bucket::{Bucket, ObjectVersion};
use crate::record::random_id;
use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use object_store::{PutMode, UpdateVersion};

/// S3 allows 2 kB of metadata.
const MAX_LISTED_WRITES: usize = 64;
const MAX_ATTEMPTS: usize = 3;

impl Bucket {
    /// Writes an object if it is still at `expected`, or still missing, and returns whether it did.
    pub async fn put_if(
        &self,
        key: &str,
        bytes: Bytes,
        expected: Option<&ObjectVersion>,
    ) -> Result<bool> {
        let id = format!("{:x}", random_id());
        let earlier = expected.map_or(&[][..], |version| &version.writes);
        let mut writes = earlier[earlier.len().saturating_sub(MAX_LISTED_WRITES - 1)..].to_vec();
        writes.push(id.clone());
        let mode = expected.map_or(PutMode::Create, |version| if_match(&version.etag));
        let mut last_answer = Ok(false);
        for _ in 0..MAX_ATTEMPTS {
            last_answer = self.put(key, bytes.clone(), mode.clone(), &writes).await;
            if let Ok(true) = last_answer {
                return Ok(true);
            }
            let stored = self.get(key).await.context("the change may or may not be stored")?;
            let stored = stored.map(|object| object.version);
            // While the object is unchanged, the write may still be on its way. Only the same
            // write can safely follow it.
            if stored.as_ref() != expected {
                let later = stored.map(|version| version.writes).unwrap_or_default();
                return was_applied(&id, earlier, &later);
            }
        }
        last_answer?;
        bail!("S3 refuses a write whose condition holds")
    }

    /// Fails unless S3 enforces both kinds of condition, and keeps metadata. Some stores ignore
    /// them, and replicas would then overwrite each other's changes.
    pub async fn check_conditional_writes(&self) -> Result<()> {
        let key = format!("probes/{}", random_id());
        let writes = ["probe".to_owned()];
        self.put(&key, "first".into(), PutMode::Overwrite, &writes).await?;
        let probe = async {
            let stored = self.get(&key).await?.context("it does not read what was written")?;
            ensure!(stored.version.writes == writes, "it does not keep objects' metadata");
            let put = async |text: &'static str, mode| self.put(&key, text.into(), mode, &[]).await;
            ensure!(!put("second", PutMode::Create).await?, "it ignores If-None-Match");
            let first = if_match(&stored.version.etag);
            ensure!(put("third", first.clone()).await?, "it refuses an If-Match that holds");
            ensure!(!put("fourth", first).await?, "it ignores If-Match");
            Ok(())
        };
        let probed = probe.await;
        let deleted = self.delete(&key).await.context("cannot delete from it");
        probed.context("the store must support conditional writes").and(deleted)
    }
}

fn if_match(etag: &str) -> PutMode {
    PutMode::Update(UpdateVersion { e_tag: Some(etag.into()), version: None })
}

/// Tells whether the write `id` was applied, from the object's lists of writes before and after.
fn was_applied(id: &str, earlier: &[String], later: &[String]) -> Result<bool> {
    if later.iter().any(|write| write == id) {
        return Ok(true);
    }
    let reaches_back =
        later.len() < MAX_LISTED_WRITES || earlier.last().is_some_and(|last| later.contains(last));
    ensure!(reaches_back, "the change may or may not be stored, as too many others followed it");
    Ok(false)
}

#[test]
fn a_write_is_called_lost_only_if_the_list_reaches_back_to_it() {
    let writes = |first: usize, count: usize| {
        Vec::from_iter((first..first + count).map(|number| number.to_string()))
    };
    let earlier = writes(0, 10);
    assert!(was_applied("10", &earlier, &writes(10, MAX_LISTED_WRITES)).unwrap());
    assert!(!was_applied("mine", &earlier, &writes(9, MAX_LISTED_WRITES)).unwrap());
    assert!(!was_applied("mine", &[], &writes(0, 3)).unwrap());
    assert!(was_applied("10", &earlier, &writes(11, MAX_LISTED_WRITES)).is_err());
}
