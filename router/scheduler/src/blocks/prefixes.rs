//! Numbers the prefixes, of whole blocks, that are cached or running.
//!
//! A prefix is known while anything holds it: a cached block, a request or a longer prefix. So it
//! outlives its own blocks, which a window or a state does not need in order to go on.

use lorabay_types::TenantId;
use std::collections::HashMap;
use std::sync::Arc;

pub type PrefixId = u64;

/// Requests share prefixes only if they agree in this.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Root {
    pub tenant: TenantId,
    pub salt: Option<Arc<str>>,
    /// Beyond the model's short context.
    pub is_long: bool,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Prefix {
    Empty(Root),
    Known(PrefixId),
}

/// What changes a request's cache from a position on, besides its tokens: the digest of an adapter
/// that starts there, or of an image.
pub type Digest = (usize, Arc<str>);

/// What tells a block from the others that follow the same prefix.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Content {
    tokens: Arc<[u32]>,
    digests: Vec<Digest>,
}

impl Content {
    /// Of each full block from number `first` on.
    pub fn of_blocks(
        tokens: &[u32],
        digests: &[Digest],
        size: usize,
        first: usize,
    ) -> impl Iterator<Item = Self> {
        tokens.chunks_exact(size).enumerate().skip(first).map(move |(block, tokens)| {
            let own = digests.iter().filter(|(position, _)| position / size == block);
            Self { tokens: tokens.into(), digests: own.cloned().collect() }
        })
    }
}

/// A prefix and the next block. They are compared in full, so that no hash collision can give one
/// request another's context.
type Key = (Prefix, Content);

struct Node {
    key: Key,
    holders: usize,
}

#[derive(Default)]
pub struct Prefixes {
    ids: HashMap<Key, PrefixId>,
    nodes: HashMap<PrefixId, Node>,
    last_id: PrefixId,
}

impl Prefixes {
    /// The known prefixes of these blocks, shortest first.
    pub fn path(&self, root: &Root, blocks: impl Iterator<Item = Content>) -> Vec<PrefixId> {
        let step = |prefix: &mut Prefix, block| {
            let id = *self.ids.get(&(prefix.clone(), block))?;
            *prefix = Prefix::Known(id);
            Some(id)
        };
        blocks.scan(Prefix::Empty(root.clone()), step).collect()
    }

    /// Trades a hold on `prefix` for one on the prefix that is a block longer.
    pub fn extend(&mut self, prefix: &mut Prefix, block: Content) -> PrefixId {
        let id = *self.ids.entry((prefix.clone(), block)).or_insert_with_key(|key| {
            self.last_id += 1;
            self.nodes.insert(self.last_id, Node { key: key.clone(), holders: 0 });
            self.last_id
        });
        let is_new = self.nodes[&id].holders == 0;
        self.hold(&Prefix::Known(id));
        let shorter = std::mem::replace(prefix, Prefix::Known(id));
        if !is_new {
            self.release(shorter);
        }
        id
    }

    pub fn hold(&mut self, prefix: &Prefix) {
        if let Prefix::Known(id) = prefix {
            self.node(*id).holders += 1;
        }
    }

    pub fn release(&mut self, mut prefix: Prefix) {
        while let Prefix::Known(id) = prefix {
            let node = self.node(id);
            node.holders -= 1;
            if node.holders > 0 {
                return;
            }
            let key = node.key.clone();
            self.nodes.remove(&id);
            self.ids.remove(&key);
            prefix = key.0;
        }
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.ids.is_empty() && self.nodes.is_empty()
    }

    fn node(&mut self, id: PrefixId) -> &mut Node {
        self.nodes.get_mut(&id).expect("a held prefix is known")
    }
}
