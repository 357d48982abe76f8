//! Gives an id to each prefix of whole blocks that is cached or running.
//!
//! A full block enters the prefix cache once the shard has acknowledged the step that filled it.
//! Its key has three parts: its tokens, the digests of the adapter and the images that start among
//! them, and the prefix before it. A first block has the tenant and the request's `cache_salt` in
//! place of that prefix. Keys are compared in full and not by hash, so no collision can mix two
//! contexts.
//!
//! A prefix is known while anything refers to it: a cached block, a request or a longer prefix. So
//! it can outlive its own blocks, which a sliding window or a recurrent state does not need to
//! continue.

use lorabay_types::TenantId;
use std::collections::HashMap;
use std::sync::Arc;

pub type PrefixId = u64;

/// The start of every key. Requests share prefixes only if their roots are equal.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Root {
    pub tenant: TenantId,
    pub salt: Option<Arc<str>>,
    /// Whether the sequence is beyond the LongRoPE threshold.
    pub is_long: bool,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Prefix {
    Empty(Root),
    Known(PrefixId),
}

/// The digest of an adapter or an image, and the position at which it starts. Besides the tokens,
/// only these change a request's KV cache.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct DigestAt {
    pub position: usize,
    pub digest: Arc<str>,
}

/// What tells a block from the others that follow the same prefix.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct BlockContent {
    tokens: Arc<[u32]>,
    digests: Vec<DigestAt>,
}

impl BlockContent {
    /// Returns the content of each full block from index `first` on.
    pub fn of_blocks(
        tokens: &[u32],
        digests: &[DigestAt],
        block_size: usize,
        first: usize,
    ) -> impl Iterator<Item = Self> {
        tokens.chunks_exact(block_size).enumerate().skip(first).map(move |(block, tokens)| {
            let in_block = digests.iter().filter(|digest| digest.position / block_size == block);
            Self { tokens: tokens.into(), digests: in_block.cloned().collect() }
        })
    }
}

/// A prefix and the next block. They are compared in full, so that no hash collision can give one
/// request another's context.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Key {
    parent: Prefix,
    block: BlockContent,
}

struct Node {
    key: Key,
    ref_count: usize,
}

#[derive(Default)]
pub struct PrefixIndex {
    ids: HashMap<Key, PrefixId>,
    nodes: HashMap<PrefixId, Node>,
    last_id: PrefixId,
}

impl PrefixIndex {
    /// Returns the known prefixes of these blocks, shortest first.
    pub fn path(&self, root: &Root, blocks: impl Iterator<Item = BlockContent>) -> Vec<PrefixId> {
        let step = |prefix: &mut Prefix, block| {
            let id = *self.ids.get(&Key { parent: prefix.clone(), block })?;
            *prefix = Prefix::Known(id);
            Some(id)
        };
        blocks.scan(Prefix::Empty(root.clone()), step).collect()
    }

    /// Extends `prefix` by a block, and moves the caller's reference to the longer prefix.
    pub fn extend(&mut self, prefix: &mut Prefix, block: BlockContent) -> PrefixId {
        let id = *self.ids.entry(Key { parent: prefix.clone(), block }).or_insert_with_key(|key| {
            self.last_id += 1;
            self.nodes.insert(self.last_id, Node { key: key.clone(), ref_count: 0 });
            self.last_id
        });
        let is_new = self.nodes[&id].ref_count == 0;
        self.hold(&Prefix::Known(id));
        let shorter = std::mem::replace(prefix, Prefix::Known(id));
        // A new node takes over the caller's reference to its parent.
        if !is_new {
            self.release(shorter);
        }
        id
    }

    pub fn hold(&mut self, prefix: &Prefix) {
        if let Prefix::Known(id) = prefix {
            self.node(*id).ref_count += 1;
        }
    }

    pub fn release(&mut self, mut prefix: Prefix) {
        while let Prefix::Known(id) = prefix {
            let node = self.node(id);
            node.ref_count -= 1;
            if node.ref_count > 0 {
                return;
            }
            let key = node.key.clone();
            self.nodes.remove(&id);
            self.ids.remove(&key);
            prefix = key.parent;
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
