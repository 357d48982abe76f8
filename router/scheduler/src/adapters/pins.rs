//! Which version of each pinned name holds the pin, and what fits beside the pinned.

use super::{AdapterHandle, Adapters, Group};
use lorabay_types::{Error, ErrorKind, Result, TenantId};

impl Adapters {
    /// In place of any other version.
    pub(super) fn pin(&mut self, handle: AdapterHandle) {
        if let Some(old) = self.pins.insert(self.all[handle].spec.id.clone(), handle) {
            self.all.update(old, |old| old.is_pinned = false);
        }
        self.all.update(handle, |adapter| adapter.is_pinned = true);
    }

    /// If an update is given up, the pin goes back to the version that still has the name.
    pub(super) fn unpin(&mut self, handle: AdapterHandle) {
        if self.all.update(handle, |adapter| std::mem::take(&mut adapter.is_pinned)) != Some(true) {
            return;
        }
        let id = self.all[handle].spec.id.clone();
        self.pins.remove(&id);
        let versions =
            self.by_key.range(((id.clone(), TenantId::OPERATOR, false, Vec::new()), 0)..);
        let heir = (versions.take_while(|(((other, ..), _), _)| *other == id))
            .map(|(_, heir)| *heir)
            .filter(|heir| self.all[*heir].claims_pin() && self.all[*heir].place().is_some())
            .min();
        if let Some(heir) = heir.filter(|heir| self.can_ever_fit(*heir).is_ok()) {
            self.pin(heir);
        }
    }

    /// Whether it fits beside the pinned adapters. A new version may take its predecessor's pin.
    pub fn can_ever_fit(&self, handle: AdapterHandle) -> Result<()> {
        let adapter = &self.all[handle];
        let replaced = self.pins.get(&adapter.spec.id).filter(|_| adapter.claims_pin());
        let pinned =
            self.all.bytes(Group::Pinned) - replaced.map_or(0, |old| self.all[*old].bytes());
        if adapter.bytes() + pinned > self.limits.pool_bytes {
            return Err(Error::adapter_too_large(adapter.bytes(), self.limits.pool_bytes, pinned));
        }
        if self.pins.len() - usize::from(replaced.is_some()) >= self.limits.max_active_adapters {
            return Err(
                ErrorKind::AdapterUnusable.error("pinned adapters fill --max-active-adapters")
            );
        }
        Ok(())
    }
}
