//! A request's guesses for one step, and which are worth their time.

/// Chances and costs are estimates, so a guess must promise more than it costs.
const MARGIN: f32 = 1.1;

#[derive(Clone, Copy, Debug, Default)]
pub struct SpeculativeConfig {
    /// The most guesses in a draft.
    pub num_speculative_tokens: usize,
    /// As `ShardInfo::step_overhead_tokens`.
    pub step_overhead_tokens: usize,
}

#[derive(Clone)]
pub struct DraftToken {
    pub id: u32,
    /// That it is right, if those before it are.
    pub acceptance_rate: f32,
    /// Under a grammar, the mask for the token after it.
    pub grammar_bitmask: Vec<u8>,
}

/// The default one wants nothing.
#[derive(Clone, Default)]
pub struct Draft {
    pub tokens: Vec<DraftToken>,
    speculation: SpeculativeConfig,
    rows: usize,
}

impl SpeculativeConfig {
    /// An empty draft of at most `room` guesses, for a request in a batch of `rows`.
    pub fn empty_draft(self, room: usize, rows: usize) -> Draft {
        let speculation =
            Self { num_speculative_tokens: self.num_speculative_tokens.min(room), ..self };
        Draft { tokens: Vec::new(), speculation, rows }
    }
}

impl Draft {
    /// Whether one more guess speeds its request up by more than it slows all rows down together.
    pub fn is_worth_extending(&self, chance: f32) -> bool {
        let (
            SpeculativeConfig { num_speculative_tokens: tokens, step_overhead_tokens: fixed_cost },
            length,
        ) = (self.speculation, self.tokens.len());
        let chance = chance * self.chances().last().unwrap_or(1.0);
        let step = (fixed_cost + self.rows + length) as f32;
        length < tokens
            && chance / (1.0 + self.expected_accepted_tokens()) > MARGIN * self.rows as f32 / step
    }

    /// The guesses that will be accepted, on average.
    pub fn expected_accepted_tokens(&self) -> f32 {
        self.chances().sum()
    }

    fn chances(&self) -> impl Iterator<Item = f32> {
        self.tokens.iter().scan(1.0, |chance, guess| {
            *chance *= guess.acceptance_rate;
            Some(*chance)
        })
    }
}
