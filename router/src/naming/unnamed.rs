//! Adapters that requests name by where they are.

use super::Names;
use crate::driver::Lease;
use crate::error::{Kind, Result};
use crate::proto::{AdapterSource, download_request::Origin};
use crate::scheduler::AdapterSpec;
use crate::tenant::TenantId;
use std::time::Instant;
use tracing::warn;

impl Names {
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
            return self.lease_public(tenant, public, false).await;
        }
        let private = AdapterSource { token, use_server_token: false, ..public.clone() };
        if self.driver.held_version(self.unnamed(tenant, &private)).await?.is_none() {
            match self.lease_public(tenant, public, true).await {
                Err(error) if error.kind == Kind::AdapterNotFound => {}
                public => return public,
            }
        }
        self.lease_private(tenant, private).await
    }

    /// A folder gives what it now holds. While it is gone or half written, the cached copy serves.
    async fn lease_public(
        &self,
        tenant: TenantId,
        adapter: AdapterSource,
        is_probe: bool,
    ) -> Result<Lease> {
        let spec = self.unnamed(tenant, &adapter);
        if adapter.source.as_deref().is_some_and(|source| source != "local") {
            return self.driver.acquire_or_probe(spec, is_probe).await;
        }
        let (lane, found) = self.folders(&adapter.tenant_dir).look_up(&adapter.id).await;
        let cached = self.driver.held_version(spec.clone()).await?;
        let may_pass = |kind| {
            matches!(kind, Kind::HalfWritten | Kind::AdapterNotFound)
                || (kind == Kind::AdapterUnusable
                    && found.as_ref().is_some_and(|found| found.has_just_changed))
        };
        let version = found.as_ref().map(|found| found.stamp).or(cached).unwrap_or(0);
        let spec = AdapterSpec { lane: lane.unwrap_or(spec.lane), version, ..spec };
        let Some(cached) = cached.filter(|cached| *cached != spec.version) else {
            return self.driver.acquire_or_probe(spec, is_probe).await;
        };
        let old = AdapterSpec { version: cached, ..spec.clone() };
        match self.driver.acquire(spec).await {
            Err(error) if may_pass(error.kind) => {
                warn!(cause = error.message, "Serving the copy of a folder that was read before");
                self.driver.acquire(old).await
            }
            outcome => outcome.inspect(|_| self.driver.forget(old)),
        }
    }

    /// The Hub is asked again now and then. While it is down, the last answer holds.
    async fn lease_private(&self, tenant: TenantId, adapter: AdapterSource) -> Result<Lease> {
        let spec = self.unnamed(tenant, &adapter);
        let lease = self.driver.acquire(spec.clone()).await?;
        let mut authorised = lease.info.authorised.lock().await;
        if authorised.elapsed() >= self.hub_token_ttl {
            match self.driver.check_access(adapter).await {
                Err(error) if error.kind == Kind::AdapterNotFound => {
                    self.driver.forget(spec.clone());
                    return Err(spec.blame(error));
                }
                _ => *authorised = Instant::now(),
            }
        }
        drop(authorised);
        Ok(lease)
    }

    fn unnamed(&self, tenant: TenantId, adapter: &AdapterSource) -> AdapterSpec {
        AdapterSpec {
            tenant,
            id: adapter.id.clone(),
            lane: self.folders(&adapter.tenant_dir).lane(adapter),
            origin: Origin::Adapter(adapter.clone()),
            version: 0,
            fingerprint: None,
            pinned: false,
        }
    }
}
