//! Pauses. A paused request gives up its row, its blocks and its adapter's place in the pool, as at
//! a restart. So one tenant's pause holds up no other, however long it lasts.

use crate::request::Job;
use lorabay_types::TenantId;
use serde::Deserialize;
use std::collections::HashMap;

/// vLLM's modes. New requests wait in both.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum PauseMode {
    /// Running requests stop where they are.
    #[default]
    Keep,
    /// Running requests finish.
    Wait,
}

/// By who has paused. The operator's pause is that of the whole server.
#[derive(Default)]
pub(super) struct Pauses(HashMap<TenantId, PauseMode>);

impl Pauses {
    /// Without a mode, it resumes.
    pub fn set(&mut self, by: TenantId, mode: Option<PauseMode>) {
        self.0.remove(&by);
        self.0.extend(mode.map(|mode| (by, mode)));
    }

    pub fn has(&self, by: TenantId) -> bool {
        self.0.contains_key(&by)
    }

    pub fn hold(&self, job: &Job) -> bool {
        self.of(job.request.share.tenant).any(|mode| mode == PauseMode::Keep || !job.has_run)
    }

    pub fn cover(&self, tenant: TenantId) -> bool {
        self.of(tenant).next().is_some()
    }

    fn of(&self, tenant: TenantId) -> impl Iterator<Item = PauseMode> {
        [TenantId::OPERATOR, tenant].into_iter().filter_map(|by| self.0.get(&by).copied())
    }
}
