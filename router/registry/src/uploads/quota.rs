//! Keeps a tenant's stored versions within its `max_stored_size`, whichever replicas take them.
//!
//! Two uploads to different names change different records, so no record's compare-and-swap orders
//! them. Before its commit, an upload therefore appends a reservation to the tenant's one list,
//! and then reads all records. Each earlier upload is then either in a record, or ahead of it in
//! the list.

use super::IncomingUpload;
use crate::history::UploadedVersion;
use crate::record::AdapterName;
use crate::registry::Registry;
use lorabay_types::{Result, TenantId, unix_time};
use serde::{Deserialize, Serialize};
use std::time::Duration;
use tracing::warn;

/// This outlasts every timeout of a commit. It frees the reservation of a replica that has died.
const RESERVATION_LIFETIME: Duration = Duration::from_secs(15 * 60);

#[derive(Serialize, Deserialize)]
struct Reservation {
    version_id: u64,
    size: u64,
    /// In seconds since 1970.
    expires: u64,
}

impl Registry {
    /// Returns the bytes that a tenant may still store, once `name` has made room for a version.
    pub(crate) async fn remaining_quota(
        &self,
        name: &AdapterName,
        is_staged: bool,
        quota: Option<u64>,
    ) -> Result<u64> {
        let Some(quota) = quota else { return Ok(u64::MAX) };
        self.refresh_all().await?;
        let mut stored_bytes = 0;
        for record in self.cache().loaded_of(name.tenant) {
            let mut history = record.history.clone().unwrap_or_default();
            if record.name == *name {
                let empty = UploadedVersion { is_staged, ..UploadedVersion::default() };
                history.push(empty, self.uploads.limits.max_versions);
            }
            stored_bytes += history.size();
        }
        Ok(quota.saturating_sub(stored_bytes))
    }

    /// Reserves an upload's size, and fails if it does not fit. In either case, the caller then
    /// calls [`Self::release_quota`].
    pub(crate) async fn reserve_quota(&self, upload: &IncomingUpload, quota: u64) -> Result<()> {
        let now = unix_time();
        let append = |reservations: Option<Vec<Reservation>>| {
            let mut reservations = reservations.unwrap_or_default();
            reservations.retain(|earlier| earlier.expires > now.as_secs());
            let expires = (now + RESERVATION_LIFETIME).as_secs();
            reservations.push(Reservation { version_id: upload.id, size: upload.size(), expires });
            Ok(reservations)
        };
        let tenant = upload.name.tenant;
        let mut earlier = self.documents().update(&reservations_key(tenant), append).await?;
        earlier.pop();
        let remaining = self.remaining_quota(&upload.name, upload.is_staged, Some(quota)).await?;
        for record in self.cache().loaded_of(tenant) {
            let is_stored = |id| record.versions().iter().any(|version| version.id == id);
            earlier.retain(|reservation| !is_stored(reservation.version_id));
        }
        let reserved: u64 = earlier.iter().map(|reservation| reservation.size).sum();
        upload.check_fits(remaining.saturating_sub(reserved))
    }

    pub(crate) async fn release_quota(&self, tenant: TenantId, version_id: u64) {
        let remove = |reservations: Option<Vec<Reservation>>| {
            let mut reservations = reservations.unwrap_or_default();
            reservations.retain(|reservation| reservation.version_id != version_id);
            Ok(reservations)
        };
        if let Err(error) = self.documents().update(&reservations_key(tenant), remove).await {
            warn!(
                tenant = tenant.0,
                "An upload may count against the quota for some minutes: {error}"
            );
        }
    }
}

fn reservations_key(tenant: TenantId) -> String {
    format!("reservations/{}.json", AdapterName::new(tenant, "").storage_key())
}
