//! A request's draft tokens for one step, and the rule for which are worth their cost.

/// Acceptance rates and costs are estimates, so a draft token must promise more than it costs.
const MARGIN: f32 = 1.1;

#[derive(Clone, Copy, Debug, Default)]
pub struct SpeculativeConfig {
    /// The most tokens in a draft.
    pub num_speculative_tokens: usize,
    /// The fixed cost of a step, in tokens, from `ShardInfo::step_overhead_tokens`.
    pub step_overhead_tokens: usize,
}

#[derive(Clone)]
pub struct DraftToken {
    pub id: u32,
    /// The probability that it is accepted, if those before it are.
    pub acceptance_rate: f32,
    /// Under a grammar, the token bitmask for the position after it.
    pub grammar_bitmask: Vec<u8>,
}

/// The draft tokens for a request's next step. The default draft takes none.
#[derive(Clone, Default)]
pub struct Draft {
    pub tokens: Vec<DraftToken>,
    speculation: SpeculativeConfig,
    batch_size: usize,
}

impl SpeculativeConfig {
    /// Returns an empty draft that takes at most `max_tokens`, for a request in a batch of that
    /// size.
    pub fn empty_draft(self, max_tokens: usize, batch_size: usize) -> Draft {
        let num_speculative_tokens = self.num_speculative_tokens.min(max_tokens);
        Draft {
            tokens: Vec::new(),
            speculation: Self { num_speculative_tokens, ..self },
            batch_size,
        }
    }
}

impl Draft {
    /// Returns whether one more draft token speeds its request up by more than it slows down all
    /// requests of the batch together.
    pub fn is_worth_extending(&self, acceptance_rate: f32) -> bool {
        if self.tokens.len() >= self.speculation.num_speculative_tokens {
            return false;
        }
        let probability = acceptance_rate * self.cumulative_probabilities().last().unwrap_or(1.0);
        let speedup = probability / (1.0 + self.expected_accepted_tokens());
        let step_cost = self.speculation.step_overhead_tokens + self.batch_size + self.tokens.len();
        speedup > MARGIN * self.batch_size as f32 / step_cost as f32
    }

    /// Returns the mean number of draft tokens that will be accepted.
    pub fn expected_accepted_tokens(&self) -> f32 {
        self.cumulative_probabilities().sum()
    }

    /// Returns the probability that each token is accepted, together with all before it.
    fn cumulative_probabilities(&self) -> impl Iterator<Item = f32> {
        self.tokens.iter().scan(1.0, |probability, token| {
            *probability *= token.acceptance_rate;
            Some(*probability)
        })
    }
}
