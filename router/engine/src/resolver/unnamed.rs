//! Adapters that requests name by where they are. Unlike a name, such an id follows its source.

use super::AdapterResolver;
use super::local_dirs::LocalDirState;
use crate::driver::Lease;
use crate::driver::RevalidationPolicy;
use lorabay_scheduler::{AdapterSpec, DownloadQueue};
use lorabay_types::proto::AdapterSource;
use lorabay_types::proto::download_request::Origin;
use lorabay_types::{ErrorKind, Result, TenantId};
use std::time::Instant;
use tracing::warn;

impl AdapterResolver {
    /// What can be read without a token is shared. The rest is cached under the caller's token,
    /// where nobody else finds it. Tenants share neither.
    pub(super) async fn lease_unnamed(
        &self,
        tenant: TenantId,
        id: String,
        source: Option<String>,
        token: Option<String>,
    ) -> Result<Lease> {
        let public = AdapterSource {
            id,
            source,
            use_server_token: self.lends_token && tenant.is_operator(),
            tenant_dir: self.tenant_dir(tenant),
            ..AdapterSource::default()
        };
        if token.is_none() {
            return self.lease_current(tenant, public, false).await;
        }
        let private = AdapterSource { token, use_server_token: false, ..public.clone() };
        if self.driver.cached_version(self.unnamed(tenant, &private)).await?.is_none() {
            match self.lease_current(tenant, public, true).await {
                Err(error) if error.kind == ErrorKind::AdapterNotFound => {}
                public => return public,
            }
        }
        self.lease_current(tenant, private, false).await
    }

    /// Leases what the source holds: a cached copy while that is known to be current, and otherwise
    /// a new one. A directory's files are also compared at each request, which costs little.
    async fn lease_current(
        &self,
        tenant: TenantId,
        adapter: AdapterSource,
        is_probe: bool,
    ) -> Result<Lease> {
        let mut spec = self.unnamed(tenant, &adapter);
        let (lane, found) = match adapter.source.as_deref() {
            None | Some("local") if spec.download_queue != DownloadQueue::S3 => {
                self.folders(&adapter.tenant_dir).look_up(&adapter.id).await
            }
            _ => (None, None),
        };
        let is_mount_hung = lane.is_some() && found.is_none();
        spec.download_queue = lane.unwrap_or(spec.download_queue);

        let Some((version, copy)) = self.driver.acquire_cached(spec.clone()).await? else {
            spec.version = found.map_or(0, |found| found.stamp);
            return self.driver.acquire_or_probe(spec, is_probe).await;
        };
        spec.version = version;
        let mut policy = self.revalidation_policy(&adapter, &copy);
        match found {
            Some(found) if found.stamp != version => {
                return self.read_changed_directory(spec, copy, &found, policy).await;
            }
            // Otherwise the shard has passed over that directory, as the caller cannot reach it.
            Some(found)
                if found.directory == copy.metadata.freshness.borrow().version.directory =>
            {
                policy.watches_files = true;
                // Only the shard can tell whether a new file has a bearing on the adapter.
                policy.not_before = policy.not_before.max(found.listing_changed_at);
                copy.metadata.freshness.send_modify(|known| known.confirm(&policy, Instant::now()));
            }
            None if is_mount_hung && is_local(&copy) => return Ok(copy),
            _ => {}
        }
        self.driver.revalidate(spec, copy, policy).await
    }

    /// While the directory is being written, its cached copy serves.
    async fn read_changed_directory(
        &self,
        cached: AdapterSpec,
        copy: Lease,
        found: &LocalDirState,
        policy: RevalidationPolicy,
    ) -> Result<Lease> {
        let changed = AdapterSpec { version: found.stamp, ..cached.clone() };
        let error = match self.driver.acquire(changed).await {
            Ok(lease) => {
                self.driver.invalidate(cached);
                return Ok(lease);
            }
            Err(error) => error,
        };
        let is_fresh = copy.metadata.freshness.borrow().is_fresh(&policy, Instant::now());
        let may_be_being_written = match error.kind {
            ErrorKind::AdapterUnusable => found.has_just_changed,
            ErrorKind::HalfWritten => found.has_just_changed || is_fresh,
            ErrorKind::AdapterNotFound => is_fresh,
            _ => false,
        };
        if !(may_be_being_written && is_local(&copy)) {
            return Err(error);
        }
        warn!(cause = error.message, "Serving the copy of a directory that was read before");
        Ok(copy)
    }

    fn revalidation_policy(&self, adapter: &AdapterSource, copy: &Lease) -> RevalidationPolicy {
        let mut policy = RevalidationPolicy {
            interval: self.revalidation_interval,
            max_staleness: None,
            not_before: None,
            watches_files: false,
        };
        if is_local(copy) {
            // The directory may have become a tenant's.
            policy.not_before = self.tenants.read_at();
        } else if adapter.token.is_some() {
            policy.interval = self.hub_token_ttl.min(self.revalidation_interval);
            policy.max_staleness = Some(self.hub_token_ttl.max(self.revalidation_interval));
        }
        policy
    }

    fn unnamed(&self, tenant: TenantId, adapter: &AdapterSource) -> AdapterSpec {
        AdapterSpec {
            tenant,
            id: adapter.id.clone(),
            download_queue: self.folders(&adapter.tenant_dir).lane(adapter),
            origin: Origin::Adapter(adapter.clone()),
            version: 0,
            fingerprint: None,
            pinned: false,
        }
    }
}

fn is_local(copy: &Lease) -> bool {
    copy.source == "local"
}
