//! Estimates how often an adapter's draft tokens are accepted, by the evidence for them.

/// The shortest match length of each class, and its prior acceptance rate.
const LENGTH_CLASSES: [(usize, f32); 7] =
    [(1, 0.1), (2, 0.25), (3, 0.45), (4, 0.6), (6, 0.7), (10, 0.8), (20, 0.9)];
/// The prior counts for this many observations.
const PRIOR_WEIGHT: u8 = 4;
/// Observations older than this fade, so that the rates follow a change of workload.
const MAX_COUNT: u8 = 100;

#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    Context,
    Prediction,
    History,
}

impl Source {
    pub const ALL: [Self; 3] = [Self::Context, Self::Prediction, Self::History];
}

#[derive(Clone, Copy)]
pub struct Evidence {
    pub source: Source,
    pub is_sampled: bool,
    /// The length of the match.
    pub length: usize,
    pub was_predicted: bool,
}

#[derive(Clone, Copy)]
struct Estimate {
    rate: f32,
    /// The number of observations that `rate` averages.
    count: u8,
}

/// An estimate for each kind of evidence and each class of match length.
pub struct AcceptanceRates([[Estimate; LENGTH_CLASSES.len()]; 4 * Source::ALL.len()]);

impl AcceptanceRates {
    pub fn new() -> Self {
        Self([LENGTH_CLASSES.map(|(_, rate)| Estimate { rate, count: PRIOR_WEIGHT }); _])
    }

    pub fn rate(&self, evidence: Evidence) -> f32 {
        let (kind, class) = index_of(evidence);
        self.0[kind][class].rate
    }

    pub fn add(&mut self, evidence: Evidence, was_accepted: bool) {
        let (kind, class) = index_of(evidence);
        let Estimate { rate, count } = &mut self.0[kind][class];
        *count = MAX_COUNT.min(*count + 1);
        *rate += (f32::from(was_accepted) - *rate) / f32::from(*count);
    }
}

fn index_of(Evidence { source, is_sampled, length, was_predicted }: Evidence) -> (usize, usize) {
    let kind = 4 * source as usize + 2 * usize::from(is_sampled) + usize::from(was_predicted);
    (kind, LENGTH_CLASSES.iter().rposition(|(shortest, _)| *shortest <= length).unwrap_or(0))
}
