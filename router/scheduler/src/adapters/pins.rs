//! Tracks which version of each pinned name holds the pin, and what fits beside the pinned
//! adapters.

use super::spec::Key;
use super::{AdapterHandle, AdapterManager, Group};
use lorabay_types::{Error, ErrorKind, Result, TenantId};

impl AdapterManager {
    /// Pins an adapter, in place of any other version of its name.
    pub(super) fn pin(&mut self, handle: AdapterHandle) {
        if let Some(old) = self.pins.insert(self.table[handle].spec.id.clone(), handle) {
            self.table.update(old, |old| old.is_pinned = false);
        }
        self.table.update(handle, |adapter| adapter.is_pinned = true);
    }

    /// Unpins an adapter. If an update is given up, the pin goes back to the version that still has
    /// the name.
    pub(super) fn unpin(&mut self, handle: AdapterHandle) {
        let was_pinned =
            self.table.update(handle, |adapter| std::mem::take(&mut adapter.is_pinned));
        if was_pinned != Some(true) {
            return;
        }
        let id = self.table[handle].spec.id.clone();
        self.pins.remove(&id);
        if let Some(successor) = self.oldest_claimant(&id)
            && self.check_fits_pool(successor).is_ok()
        {
            self.pin(successor);
        }
    }

    /// Returns the oldest downloaded version of a name that could take its pin.
    fn oldest_claimant(&self, id: &str) -> Option<AdapterHandle> {
        let first = Key {
            id: id.into(),
            tenant: TenantId::OPERATOR,
            is_named: false,
            origin: Vec::new(),
            version: 0,
        };
        let can_take_pin = |handle: &AdapterHandle| {
            let adapter = &self.table[*handle];
            adapter.claims_pin() && adapter.residency().is_some()
        };
        let versions = self.by_key.range(first..).take_while(|(key, _)| key.id == id);
        versions.map(|(_, handle)| *handle).filter(can_take_pin).min()
    }

    /// Checks that an adapter fits in the pool beside the pinned ones. A new version may count on
    /// taking its predecessor's pin.
    pub fn check_fits_pool(&self, handle: AdapterHandle) -> Result<()> {
        let adapter = &self.table[handle];
        let replaced = self.pins.get(&adapter.spec.id).filter(|_| adapter.claims_pin());
        let pinned =
            self.table.bytes(Group::Pinned) - replaced.map_or(0, |old| self.table[*old].bytes());
        if adapter.bytes() + pinned > self.config.pool_bytes {
            return Err(Error::adapter_too_large(adapter.bytes(), self.config.pool_bytes, pinned));
        }
        if self.pins.len() - usize::from(replaced.is_some()) >= self.config.max_active_adapters {
            return Err(
                ErrorKind::AdapterUnusable.error("pinned adapters fill --max-active-adapters")
            );
        }
        Ok(())
    }
}
