//! The scheduler against a simulated shard, in virtual time.

mod cache;
mod cache_groups;
mod client;
mod drafts;
mod fairness;
mod faults;
mod grammars;
mod model;
mod overload;
mod priority;
mod properties;
mod scenarios;
mod schedules;
mod scoring;
mod shard;
mod simulation;
mod step_time;
mod tasks;
mod tenants;
