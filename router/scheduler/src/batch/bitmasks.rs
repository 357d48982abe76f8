//! Sends a step's grammar bitmasks after the step, so that a grammar leaves two steps in flight.
//!
//! A bitmask depends on the request's last token. If that token is still in flight, the request
//! joins the next step all the same, and the shard waits for the bitmask only before it samples.
//! The first schedule after the token's arrival sends the bitmasks that are ready, before any
//! further step. It sends that message even if none is, so the shard never waits for a grammar that
//! is slow, or for a request that has ended.
//!
//! A request whose bitmask is late has its sample discarded. Once that step is answered and the
//! bitmask is ready, it computes the same token again. A recurrent state cannot take a token back,
//! so a model that has one keeps a single step in flight while a request follows a grammar.

use super::Batch;
use crate::kv_cache::KvCacheKind;
use crate::request::GrammarBitmask;
use lorabay_types::proto::GrammarBitmasks;
use std::mem::take;
use std::time::Instant;

impl Batch {
    /// Returns whether a running request's grammar rules out a second step in flight.
    pub(super) fn has_serial_grammar(&self) -> bool {
        let mut bitmasks = self.running.iter().map(|req| &req.job.request.grammar_bitmask);
        self.config.kv_cache.groups.iter().any(|group| group.kind == KvCacheKind::State)
            && bitmasks.any(|bitmask| *bitmask != GrammarBitmask::Unconstrained)
    }

    /// Returns the bitmasks that the shard waits for, once the step before theirs is answered.
    pub fn take_due_bitmasks(&mut self, now: Instant) -> Option<GrammarBitmasks> {
        let step = self.in_flight.front_mut()?;
        if step.awaiting_bitmasks.is_empty() {
            return None;
        }
        // The step timer must not count the wait.
        step.sent_at = now;
        let mut bitmasks = GrammarBitmasks::default();
        let mut running = self.running.iter_mut();
        for id in take(&mut step.awaiting_bitmasks) {
            let req = running
                .find(|req| req.job.id == id)
                .expect("a request in flight stays in the batch");
            match &req.job.request.grammar_bitmask {
                GrammarBitmask::Ready(bitmask) if !req.has_ended => {
                    bitmasks.by_request_id.insert(id, bitmask.clone());
                }
                _ => req.is_sample_discarded = true,
            }
        }
        Some(bitmasks)
    }
}
