//! KV block numbers, and the prefix cache in them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

/// What precedes a block.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Parent {
    /// The digest of the adapter, or none for the base model.
    Start(Option<Arc<str>>),
    /// A serial number is never used again, so an evicted parent can match nothing.
    Block(u64),
}

/// Compared in full: a hash collision cannot give one request another's context.
type Content = (Parent, Arc<[u32]>);

#[derive(Default)]
struct Block {
    users: usize,
    content: Option<Content>,
    idle_since: u64,
}

/// The blocks of one request.
pub(super) struct Chain {
    pub blocks: Vec<u32>,
    /// How many of them the cache has seen, and the last of those.
    published: usize,
    tip: Parent,
}

pub(super) struct Blocks {
    size: usize,
    capacity: usize,
    /// Grows on demand and hands out low numbers first, as memory is committed when first touched.
    blocks: Vec<Block>,
    free: BTreeSet<u32>,
    /// Cached blocks without a user, least recently used first.
    idle: BTreeMap<u64, u32>,
    /// The block and its serial number.
    cached: HashMap<Content, (u32, u64)>,
    clock: u64,
}

impl Blocks {
    pub fn new(size: usize, capacity: usize) -> Self {
        Self {
            size,
            capacity,
            blocks: Vec::new(),
            free: BTreeSet::new(),
            idle: BTreeMap::new(),
            cached: HashMap::new(),
            clock: 0,
        }
    }

    pub fn available(&self) -> usize {
        self.capacity - self.blocks.len() + self.free.len() + self.idle.len()
    }

    /// Blocks for all the tokens or for none, and how many of the first `reusable` are cached.
    pub fn allocate(
        &mut self,
        digest: Option<Arc<str>>,
        tokens: &[u32],
        reusable: usize,
    ) -> Option<(Chain, usize)> {
        let mut chain = Chain { blocks: Vec::new(), published: 0, tip: Parent::Start(digest) };
        for tokens in tokens[..reusable].chunks_exact(self.size) {
            let Some(&(block, serial)) = self.cached.get(&(chain.tip.clone(), tokens.into()))
            else {
                break;
            };
            chain.blocks.push(block);
            (chain.published, chain.tip) = (chain.published + 1, Parent::Block(serial));
        }
        let missing = tokens.len().div_ceil(self.size) - chain.published;
        let revived =
            chain.blocks.iter().filter(|block| self.blocks[**block as usize].users == 0).count();
        if missing + revived > self.available() {
            return None;
        }
        for &number in &chain.blocks {
            let block = &mut self.blocks[number as usize];
            if block.users == 0 {
                self.idle.remove(&block.idle_since);
            }
            block.users += 1;
        }
        for _ in 0..missing {
            self.extend(&mut chain)?;
        }
        let cached = chain.published * self.size;
        Some((chain, cached))
    }

    pub fn extend(&mut self, chain: &mut Chain) -> Option<u32> {
        let number = match self.free.pop_first() {
            Some(number) => number,
            None if self.blocks.len() < self.capacity => {
                self.blocks.push(Block::default());
                self.blocks.len() as u32 - 1
            }
            None => self.idle.pop_first()?.1,
        };
        let block = &mut self.blocks[number as usize];
        block.users = 1;
        if let Some(content) = block.content.take() {
            self.cached.remove(&content);
        }
        chain.blocks.push(number);
        Some(number)
    }

    /// Offers the full blocks among the tokens that the shard has computed.
    pub fn publish(&mut self, chain: &mut Chain, computed: &[u32]) {
        for tokens in computed.chunks_exact(self.size).skip(chain.published) {
            let (number, content) =
                (chain.blocks[chain.published], (chain.tip.clone(), tokens.into()));
            self.clock += 1;
            let (_, serial) = *self.cached.entry(content).or_insert_with_key(|content| {
                self.blocks[number as usize].content = Some(content.clone());
                (number, self.clock)
            });
            (chain.published, chain.tip) = (chain.published + 1, Parent::Block(serial));
        }
    }

    pub fn release(&mut self, chain: Chain) {
        // From the end, so that a prefix outlives what follows it.
        for number in chain.blocks.into_iter().rev() {
            let block = &mut self.blocks[number as usize];
            block.users -= 1;
            self.clock += 1;
            match (block.users, &block.content) {
                (0, None) => _ = self.free.insert(number),
                (0, Some(_)) => {
                    block.idle_since = self.clock;
                    self.idle.insert(self.clock, number);
                }
                _ => {}
            }
        }
    }
}
