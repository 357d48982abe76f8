//! Leases adapters that requests give by their location. Unlike a name, such an id follows the
//! changes of its source.

use super::AdapterResolver;
use super::local_dirs::{DirLookup, LocalDirState};
use crate::driver::{Lease, RevalidationPolicy};
use lorabay_scheduler::{AdapterSpec, DownloadQueue};
use lorabay_types::proto::AdapterSource;
use lorabay_types::{ErrorKind, Priority, Result, TenantId};
use std::time::Instant;
use tracing::warn;

impl AdapterResolver {
    /// Leases an adapter by its location. A tenant's callers share one copy of a public adapter. A
    /// private one is cached under the caller's Hub token, so that nobody else finds it. Different
    /// tenants never share a copy.
    pub(super) async fn lease_unnamed(
        &self,
        tenant: TenantId,
        priority: Priority,
        id: String,
        source: Option<String>,
        token: Option<String>,
    ) -> Result<Lease> {
        let public = AdapterSource {
            id,
            source,
            use_server_token: self.shares_server_hub_token && tenant.is_operator(),
            tenant_dir: self.specs.tenant_dir(tenant),
            ..AdapterSource::default()
        };
        if token.is_none() {
            return self.lease_current(tenant, priority, public, false).await;
        }
        let private = AdapterSource { token, use_server_token: false, ..public.clone() };
        if self.driver.cached_version(self.specs.for_unnamed(tenant, &private)).await?.is_none() {
            match self.lease_current(tenant, priority, public, true).await {
                Err(error) if error.kind == ErrorKind::AdapterNotFound => {}
                result => return result,
            }
        }
        let mut lease = self.lease_current(tenant, priority, private, false).await?;
        lease.is_private = true;
        Ok(lease)
    }

    /// Leases what the source holds: a cached copy while that is known to be current, and otherwise
    /// a new one. A directory's files are also compared at each request, which costs little.
    async fn lease_current(
        &self,
        tenant: TenantId,
        priority: Priority,
        adapter: AdapterSource,
        is_probe: bool,
    ) -> Result<Lease> {
        let mut spec = self.specs.for_unnamed(tenant, &adapter);
        let DirLookup { download_queue, state: dir_state } = match adapter.source.as_deref() {
            None | Some("local") if spec.download_queue != DownloadQueue::S3 => {
                self.specs.local_dirs(&adapter.tenant_dir).look_up(&adapter.id).await
            }
            _ => DirLookup { download_queue: None, state: None },
        };
        let is_mount_hung = download_queue.is_some() && dir_state.is_none();
        spec.download_queue = download_queue.unwrap_or(spec.download_queue);

        let Some((version, cached_lease)) = self.driver.acquire_cached(spec.clone()).await? else {
            spec.version = dir_state.map_or(0, |dir_state| dir_state.stamp);
            return self.driver.acquire_or_probe(tenant, priority, spec, is_probe).await;
        };
        spec.version = version;
        let mut policy = self.revalidation_policy(&adapter, &cached_lease);
        let freshness = &cached_lease.metadata.freshness;
        match dir_state {
            Some(dir_state) if dir_state.stamp != version => {
                return self.read_changed_directory(spec, cached_lease, &dir_state, policy).await;
            }
            // The directories differ if the shard skipped this one, which the caller may not read.
            Some(dir_state) if dir_state.directory == freshness.borrow().version.directory => {
                policy.watches_files = true;
                // Only the shard can tell whether a new file affects the adapter.
                policy.not_before = policy.not_before.max(dir_state.listing_changed_at);
                freshness.send_modify(|freshness| freshness.confirm(&policy, Instant::now()));
            }
            None if is_mount_hung && is_local(&cached_lease) => return Ok(cached_lease),
            _ => {}
        }
        self.driver.revalidate(spec, cached_lease, policy).await
    }

    /// Reads a directory whose files have changed. If it seems to be half written, this returns the
    /// cached copy.
    async fn read_changed_directory(
        &self,
        cached_spec: AdapterSpec,
        cached_lease: Lease,
        dir_state: &LocalDirState,
        policy: RevalidationPolicy,
    ) -> Result<Lease> {
        let changed = AdapterSpec { version: dir_state.stamp, ..cached_spec.clone() };
        let error = match self.driver.acquire(changed).await {
            Ok(lease) => {
                self.driver.invalidate(cached_spec);
                return Ok(lease);
            }
            Err(error) => error,
        };
        let is_fresh = cached_lease.metadata.freshness.borrow().is_fresh(&policy, Instant::now());
        let may_be_being_written = match error.kind {
            ErrorKind::AdapterUnusable => dir_state.has_just_changed,
            ErrorKind::HalfWritten => dir_state.has_just_changed || is_fresh,
            ErrorKind::AdapterNotFound => is_fresh,
            _ => false,
        };
        if !(may_be_being_written && is_local(&cached_lease)) {
            return Err(error);
        }
        warn!(cause = error.message, "Serving the copy of a directory that was read before");
        Ok(cached_lease)
    }

    fn revalidation_policy(
        &self,
        adapter: &AdapterSource,
        cached_lease: &Lease,
    ) -> RevalidationPolicy {
        let mut policy = RevalidationPolicy {
            interval: self.revalidation_interval,
            max_staleness: None,
            not_before: None,
            watches_files: false,
        };
        if is_local(cached_lease) {
            // The directory may have become a tenant's.
            policy.not_before = self.tenants.read_at();
        } else if adapter.token.is_some() {
            policy.interval = self.hub_token_ttl.min(self.revalidation_interval);
            policy.max_staleness = Some(self.hub_token_ttl.max(self.revalidation_interval));
        }
        policy
    }
}

fn is_local(cached_lease: &Lease) -> bool {
    cached_lease.source == "local"
}
