//! A request's guesses for one step, and which are worth their time.

/// Chances and costs are estimates, so a guess must promise more than it costs.
const MARGIN: f32 = 1.1;

#[derive(Clone, Copy, Debug, Default)]
pub struct Speculation {
    /// The most guesses in a draft.
    pub tokens: usize,
    /// As `ShardInfo::fixed_cost`.
    pub fixed_cost: usize,
}

#[derive(Clone)]
pub struct Guess {
    pub token: u32,
    /// That it is right, if those before it are.
    pub chance: f32,
    /// Under a grammar, the mask for the token after it.
    pub allowed: Vec<u8>,
}

/// The default one wants nothing.
#[derive(Clone, Default)]
pub struct Draft {
    pub guesses: Vec<Guess>,
    speculation: Speculation,
    rows: usize,
}

impl Speculation {
    /// An empty draft of at most `room` guesses, for a request in a batch of `rows`.
    pub fn draft(self, room: usize, rows: usize) -> Draft {
        let speculation = Self { tokens: self.tokens.min(room), ..self };
        Draft { guesses: Vec::new(), speculation, rows }
    }
}

impl Draft {
    /// Whether one more guess speeds its request up by more than it slows all rows down together.
    pub fn wants(&self, chance: f32) -> bool {
        let (Speculation { tokens, fixed_cost }, length) = (self.speculation, self.guesses.len());
        let chance = chance * self.chances().last().unwrap_or(1.0);
        let step = (fixed_cost + self.rows + length) as f32;
        length < tokens && chance / (1.0 + self.gain()) > MARGIN * self.rows as f32 / step
    }

    /// The guesses that will be accepted, on average.
    pub fn gain(&self) -> f32 {
        self.chances().sum()
    }

    fn chances(&self) -> impl Iterator<Item = f32> {
        self.guesses.iter().scan(1.0, |chance, guess| {
            *chance *= guess.chance;
            Some(*chance)
        })
    }
}
