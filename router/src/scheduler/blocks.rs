//! KV block numbers, and the prefix cache in them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

/// Requests share prefixes only if they agree in this.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Root {
    /// The base model has none.
    pub digest: Option<Arc<str>>,
    pub salt: Option<Arc<str>>,
}

/// What precedes a block.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Parent {
    Start(Root),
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

    /// The cached blocks that `tokens` begin with. They are not the caller's until `allocate`.
    pub fn find(&self, root: Root, tokens: &[u32]) -> Chain {
        let mut chain = Chain { blocks: Vec::new(), published: 0, tip: Parent::Start(root) };
        for tokens in tokens.chunks_exact(self.size) {
            let Some(&(block, serial)) = self.cached.get(&(chain.tip.clone(), tokens.into()))
            else {
                break;
            };
            chain.blocks.push(block);
            (chain.published, chain.tip) = (chain.published + 1, Parent::Block(serial));
        }
        chain
    }

    /// How many more blocks must be available for a found chain to grow to `length` tokens.
    pub fn shortfall(&self, found: &Chain, length: usize) -> usize {
        let shared = found.blocks.iter().filter(|block| self.users(**block) > 0).count();
        (length.div_ceil(self.size) - shared).saturating_sub(self.available())
    }

    pub fn users(&self, block: u32) -> usize {
        self.blocks[block as usize].users
    }

    /// Blocks for all the tokens or for none, and how many of the tokens are cached.
    pub fn allocate(&mut self, mut chain: Chain, length: usize) -> Option<(Chain, usize)> {
        if self.shortfall(&chain, length) > 0 {
            return None;
        }
        for &number in &chain.blocks {
            let block = &mut self.blocks[number as usize];
            if block.users == 0 {
                self.idle.remove(&block.idle_since);
            }
            block.users += 1;
        }
        for _ in chain.published..length.div_ceil(self.size) {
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
