//! Checks a cached adapter against its source, when its [`Freshness`] says so.
//!
//! [`Freshness`]: super::Freshness

use super::freshness::{CheckResult, CheckWait, RevalidationDecision, RevalidationPolicy};
use super::{AdapterMetadata, Driver, Lease};
use lorabay_scheduler::AdapterSpec;
use lorabay_types::proto::download_request::Origin;
use lorabay_types::proto::{AdapterSource, SourceCheck, SourceVersion};
use lorabay_types::{ErrorKind, Result};
use std::sync::Arc;
use std::time::Instant;
use tracing::{info, warn};

impl Driver {
    /// Returns the cached `copy` of `spec`, or else what its source holds now.
    pub async fn revalidate(
        &self,
        spec: AdapterSpec,
        copy: Lease,
        policy: RevalidationPolicy,
    ) -> Result<Lease> {
        let arrival = Instant::now();
        let freshness = &copy.metadata.freshness;
        if freshness.send_if_modified(|freshness| freshness.begin_check_if_due(&policy, arrival)) {
            tokio::spawn(self.clone().check_and_update(
                spec.clone(),
                copy.source.clone(),
                copy.metadata.clone(),
                policy,
            ));
        }
        wait_for_check(&copy.metadata, &policy, arrival).await;
        let decision = freshness.borrow().decide(&policy, arrival);
        match decision {
            RevalidationDecision::Serve => Ok(copy),
            RevalidationDecision::Refuse(error) => Err(spec.annotate_error(error)),
            RevalidationDecision::Replace { successor } => {
                let result = self.acquire(AdapterSpec { version: successor, ..spec.clone() }).await;
                self.invalidate(spec);
                result
            }
        }
    }

    /// Runs one check. It downloads changed files while the old copy still serves.
    async fn check_and_update(
        self,
        spec: AdapterSpec,
        source: String,
        copy: Arc<AdapterMetadata>,
        policy: RevalidationPolicy,
    ) {
        let cached = copy.freshness.borrow().version.clone();
        let end_check = |result| {
            copy.freshness.send_modify(|freshness| freshness.end_check(result, Instant::now()));
        };
        let successor = fastrand::u64(..);
        match self.check_source(&spec, &source, cached.clone()).await {
            Ok(current) if policy.is_unchanged(&cached, &current) => {
                copy.freshness.send_modify(|freshness| freshness.version = current);
                end_check(CheckResult::Unchanged);
            }
            Ok(_) => {
                info!("The files of adapter {:?} have changed", spec.id);
                end_check(CheckResult::Outdated { successor });
                let new_copy =
                    self.acquire(AdapterSpec { version: successor, ..spec.clone() }).await;
                if new_copy.is_ok() {
                    self.invalidate(spec);
                }
            }
            Err(error) if error.kind == ErrorKind::AdapterNotFound => {
                end_check(CheckResult::Outdated { successor });
                self.invalidate(spec);
            }
            Err(error)
                if matches!(error.kind, ErrorKind::AdapterUnusable | ErrorKind::HalfWritten) =>
            {
                end_check(CheckResult::Outdated { successor });
            }
            Err(error) => {
                warn!(cause = error.message, "Cannot check the source of adapter {:?}", spec.id);
                end_check(CheckResult::SourceDown(error));
            }
        }
    }

    /// Asks only the source that the copy came from, so that no other can hold up the answer.
    async fn check_source(
        &self,
        spec: &AdapterSpec,
        source: &str,
        cached: SourceVersion,
    ) -> Result<SourceVersion> {
        let Origin::Adapter(adapter) = &spec.origin else { return Ok(cached) };
        let private_dirs = self.query(|state| state.tenants.adapter_dirs()).await?;
        let adapter =
            AdapterSource { source: Some(source.into()), private_dirs, ..adapter.clone() };
        let check = SourceCheck { adapter: Some(adapter), cached: Some(cached) };
        let tenant = spec.tenant;
        let share = self.query(move |state| state.share_of(tenant)).await?;
        self.call_shards(move |shards| shards.check_source(share.into(), check)).await
    }
}

/// Waits for the running check, for as long as the policy requires.
async fn wait_for_check(copy: &AdapterMetadata, policy: &RevalidationPolicy, arrival: Instant) {
    let wait = copy.freshness.borrow().wait(policy, arrival);
    let running_since = copy.freshness.borrow().checking_since;
    let ended = async {
        let mut updates = copy.freshness.subscribe();
        _ = updates.wait_for(|freshness| freshness.checking_since != running_since).await;
    };
    match wait {
        CheckWait::No => {}
        CheckWait::Until(deadline) => _ = tokio::time::timeout_at(deadline.into(), ended).await,
        CheckWait::UntilFinished => ended.await,
    }
}
