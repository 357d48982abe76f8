//! Identifies the tenant that a request, a name or an adapter belongs to.

use serde::{Deserialize, Deserializer, Serialize};
use std::collections::BTreeSet;
use std::num::NonZeroU64;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

/// A tenant's name, which is cheap to copy. The operator has none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct TenantId(pub Option<&'static str>);

impl TenantId {
    pub const OPERATOR: Self = Self(None);
    /// A caller without a key, on a server with keys. It owns nothing.
    pub const NOBODY: Self = Self(Some(""));

    /// Interns a tenant's name. It is never freed, so it must not come from a request.
    pub fn named(name: &str) -> Self {
        static NAMES: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
        let mut names = NAMES.lock().unwrap_or_else(PoisonError::into_inner);
        let name = names.get(name).copied().unwrap_or_else(|| name.to_owned().leak());
        names.insert(name);
        Self(Some(name))
    }

    pub fn is_operator(&self) -> bool {
        *self == Self::OPERATOR
    }
}

impl<'de> Deserialize<'de> for TenantId {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Option::<String>::deserialize(deserializer)?
            .as_deref()
            .map_or(Self::OPERATOR, Self::named))
    }
}

/// An entry of `--tenants`. The default is the operator.
#[derive(Default)]
pub struct Tenant {
    pub id: TenantId,
    pub weight: Option<f64>,
    pub max_concurrent_requests: Option<usize>,
    pub requests_per_minute: Option<NonZeroU64>,
    pub tokens_per_minute: Option<NonZeroU64>,
    pub max_adapter_names: Option<usize>,
    pub max_stored_size: Option<u64>,
    /// The absolute path of the tenant's adapter directory.
    pub adapter_dir: Option<PathBuf>,
}

/// The sender of a request.
#[derive(Clone, Default)]
pub struct Caller {
    pub tenant: Arc<Tenant>,
    /// Whether it also sees tenants' adapters, and those that were read with a caller's Hub token.
    pub has_full_view: bool,
}

impl Caller {
    pub fn viewer(&self) -> Viewer {
        if self.has_full_view { Viewer::Admin } else { Viewer::Tenant(self.tenant.id) }
    }
}

/// Decides whose adapters and requests a status may show.
#[derive(Clone, Copy)]
pub enum Viewer {
    Admin,
    Tenant(TenantId),
}

impl Viewer {
    pub fn can_see(self, owner: TenantId) -> bool {
        match self {
            Viewer::Admin => true,
            Viewer::Tenant(tenant) => tenant == owner,
        }
    }
}
