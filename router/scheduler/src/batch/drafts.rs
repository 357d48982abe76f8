//! Drafts take only what a step has left, in tokens and in blocks.

use super::Batch;

/// For each row: the accepted guesses that make up for a second step in flight.
const GAIN_OF_A_SECOND_STEP: f32 = 0.5;

impl Batch {
    /// A draft needs the last token, so it cannot go with a second step in flight.
    pub(super) fn prefers_drafts(&self) -> bool {
        let gain: f32 = self.rows.iter().map(|row| row.job.draft.expected_accepted_tokens()).sum();
        gain > GAIN_OF_A_SECOND_STEP * self.rows.len() as f32
    }

    pub(super) fn plan_drafts(&mut self) {
        let (mut budget, count) = (self.budget(), self.rows.len());
        for row in &mut self.rows {
            let (length, wanted) = (row.length(), row.draft_length().min(budget));
            if wanted > 0 {
                if self.blocks.has_room_for_another(count) {
                    self.blocks.extend(&mut row.table, length + wanted);
                }
                row.drafted = wanted.min(row.table.reach(length) - length);
                budget -= row.drafted;
            }
        }
    }
}
