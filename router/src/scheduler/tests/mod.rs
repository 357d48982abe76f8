//! The scheduler against a simulated shard, in virtual time.

mod properties;
mod scenarios;
mod shard;
mod world;
