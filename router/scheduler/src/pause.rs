//! Pauses and resumes a tenant's requests, or those of the whole server.
//!
//! A pause preempts its requests and keeps them out of the queues. They then hold no batch slot, KV
//! block or room in the pool, so one tenant's pause delays no other, however long it lasts.

use crate::request::Job;
use lorabay_types::TenantId;
use serde::{Deserialize, Serialize};
use std::collections::HashMap;

/// vLLM's modes. New requests wait in both.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum PauseMode {
    /// Running requests stop where they are.
    #[default]
    Keep,
    /// Running requests finish.
    Wait,
}

/// The pauses in effect, by the tenant that asked for each. The operator's pauses the whole server.
#[derive(Default)]
pub(super) struct Pauses(HashMap<TenantId, PauseMode>);

impl Pauses {
    /// Starts a pause or, without a mode, ends it.
    pub fn set(&mut self, by: TenantId, mode: Option<PauseMode>) {
        match mode {
            Some(mode) => self.0.insert(by, mode),
            None => self.0.remove(&by),
        };
    }

    pub fn is_paused_by(&self, by: TenantId) -> bool {
        self.0.contains_key(&by)
    }

    /// Returns whether a pause keeps this request from running.
    pub fn holds(&self, job: &Job) -> bool {
        self.modes_for(job.request.share.tenant).any(|mode| mode == PauseMode::Keep || !job.has_run)
    }

    /// Returns whether the tenant's or the operator's pause applies to a tenant.
    pub fn applies_to(&self, tenant: TenantId) -> bool {
        self.modes_for(tenant).next().is_some()
    }

    fn modes_for(&self, tenant: TenantId) -> impl Iterator<Item = PauseMode> {
        [TenantId::OPERATOR, tenant].into_iter().filter_map(|by| self.0.get(&by).copied())
    }
}
