//! Adds draft tokens to a step.
//!
//! After each step, [`crate::speculation`] makes a draft for each request that got a token, and a
//! request's grammar adds a token bitmask to each draft token. The next step takes drafts last,
//! from the tokens and blocks that are left, and no other step is in flight beside it. Only
//! accepted draft tokens count as computed, so later tokens overwrite the rest before any block is
//! shared.

use super::Batch;

/// The accepted draft tokens per request that make up for losing a second step in flight.
const GAIN_OF_A_SECOND_STEP: f32 = 0.5;

impl Batch {
    /// Returns whether drafts are likely to gain more than a second step in flight would. The two
    /// exclude each other, since a draft needs the last token.
    pub(super) fn prefers_drafts(&self) -> bool {
        let gain: f32 =
            self.running.iter().map(|req| req.job.draft.expected_accepted_tokens()).sum();
        gain > GAIN_OF_A_SECOND_STEP * self.running.len() as f32
    }

    pub(super) fn schedule_drafts(&mut self) {
        let mut budget = self.remaining_budget();
        let batch_size = self.running.len();
        for req in &mut self.running {
            let length = req.num_tokens_to_allocate();
            let wanted = req.draft_length().min(budget);
            if wanted > 0 {
                if self.kv_cache.has_room_for_another(batch_size) {
                    self.kv_cache.extend(&mut req.block_table, length + wanted);
                }
                req.num_draft_tokens = wanted.min(req.block_table.max_chunk_end(length) - length);
                budget -= req.num_draft_tokens;
            }
        }
    }
}
