//! `--max-concurrent-requests`. One adapter may fill it, but that leaves an eighth for the others.

use crate::error::{Error, Kind, Result, require};
use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// What a request calls its adapter. `None` is the base model.
type Owner = Option<String>;

pub struct Places {
    limit: usize,
    taken: Mutex<Taken>,
}

#[derive(Default)]
struct Taken {
    by_owner: HashMap<Owner, usize>,
    total: usize,
    is_closed: bool,
}

/// Gives its places back when it is dropped.
pub struct Permit {
    places: Arc<Places>,
    owner: Owner,
    count: usize,
}

impl Places {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, taken: Mutex::default() })
    }

    pub fn take(self: &Arc<Self>, owner: Owner, count: usize) -> Result<Permit> {
        let (limit, mut taken) = (self.limit, self.taken());
        require!(
            count <= limit,
            "the request asks for {count} outputs, but --max-concurrent-requests is {limit}"
        );
        if taken.is_closed {
            return Err(Error::stopping());
        }
        if taken.total + count > limit {
            let share = limit - limit.div_ceil(8);
            let counted: usize = taken.by_owner.values().map(|own| share.min(*own)).sum();
            if counted + count > limit || taken.by_owner.get(&owner).unwrap_or(&0) + count > share {
                return Err(Kind::Overloaded
                    .error(format!("Model is overloaded: --max-concurrent-requests is {limit}")));
            }
        }
        taken.total += count;
        *taken.by_owner.entry(owner.clone()).or_default() += count;
        Ok(Permit { places: self.clone(), owner, count })
    }

    /// The server is stopping.
    pub fn close(&self) {
        self.taken().is_closed = true;
    }

    pub fn is_closed(&self) -> bool {
        self.taken().is_closed
    }

    pub fn is_empty(&self) -> bool {
        self.taken().total == 0
    }

    fn taken(&self) -> MutexGuard<'_, Taken> {
        self.taken.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut taken = self.places.taken();
        taken.total -= self.count;
        let own = taken.by_owner.remove(&self.owner).unwrap_or(0) - self.count;
        if own > 0 {
            taken.by_owner.insert(self.owner.take(), own);
        }
    }
}

#[test]
fn one_adapter_cannot_take_the_last_places() {
    let places = Places::new(1024);
    let take = |owner: &str, count| places.take(Some(owner.into()), count).ok();
    let flood = take("flood", 1024);
    assert!(flood.is_some() && take("flood", 1).is_none() && take("other", 129).is_none());
    let others = [take("other", 127), take("third", 1)];
    assert!(others.iter().all(Option::is_some) && take("fourth", 1).is_none());
    drop((flood, others));
    assert!(places.is_empty() && places.taken().by_owner.is_empty());
}
