//! How often an adapter's guesses have been right, by the evidence that they had.

/// The shortest match of each class, and its chance before anything is known.
const LENGTHS: [(usize, f32); 7] =
    [(1, 0.1), (2, 0.25), (3, 0.45), (4, 0.6), (6, 0.7), (10, 0.8), (20, 0.9)];
/// The guesses that this prior counts for.
const PRIOR_WEIGHT: u8 = 4;
/// Older guesses fade, so that the record follows a change of work.
const MEMORY: u8 = 100;

#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    Own,
    Prediction,
    History,
}

impl Source {
    pub const ALL: [Self; 3] = [Self::Own, Self::Prediction, Self::History];
}

#[derive(Clone, Copy)]
pub struct Evidence {
    pub source: Source,
    pub is_sampled: bool,
    /// Of the match.
    pub length: usize,
    pub was_foreseen: bool,
}

/// For each kind of evidence, its share of right guesses and their number.
pub struct Record([[(f32, u8); LENGTHS.len()]; 4 * Source::ALL.len()]);

impl Record {
    pub fn new() -> Self {
        Self([LENGTHS.map(|(_, chance)| (chance, PRIOR_WEIGHT)); _])
    }

    pub fn chance(&self, evidence: Evidence) -> f32 {
        let (kind, class) = place(evidence);
        self.0[kind][class].0
    }

    pub fn add(&mut self, evidence: Evidence, was_right: bool) {
        let (kind, class) = place(evidence);
        let (chance, count) = &mut self.0[kind][class];
        *count = MEMORY.min(*count + 1);
        *chance += (f32::from(was_right) - *chance) / f32::from(*count);
    }
}

fn place(Evidence { source, is_sampled, length, was_foreseen }: Evidence) -> (usize, usize) {
    let kind = 4 * source as usize + 2 * usize::from(is_sampled) + usize::from(was_foreseen);
    (kind, LENGTHS.iter().rposition(|(shortest, _)| *shortest <= length).unwrap_or(0))
}
