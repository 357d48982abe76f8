//! Computes tenants' weighted shares of a step's tokens.

/// The fractional parts of its multiples are spread evenly between 0 and 1.
const GOLDEN_RATIO: f64 = 0.618_033_988_749_895;

pub(super) struct TokenDemand {
    pub weight: f64,
    /// It gets at least this many tokens, while any are left.
    pub min_tokens: usize,
}

/// Divides all of `tokens` by weight. The rounding changes with the step number, and so evens out
/// over time without any record of debts.
pub(super) fn allot(tokens: usize, demands: &[TokenDemand], step: u64) -> Vec<usize> {
    let phase = (step as f64 * GOLDEN_RATIO).fract();
    let total_weight: f64 = demands.iter().map(|demand| demand.weight).sum();
    let mut parts = Vec::with_capacity(demands.len());
    let mut cumulative_weight = 0.0;
    let mut allotted = 0;
    for demand in demands {
        cumulative_weight += demand.weight;
        let fair_end = (tokens as f64 * (cumulative_weight / total_weight) + phase) as usize;
        let end = fair_end.max(allotted + demand.min_tokens).min(tokens);
        parts.push(end - allotted);
        allotted = end;
    }
    parts
}

#[test]
fn rounding_evens_out() {
    let mut sums = [0; 3];
    for step in 0..1000 {
        let demands = [1.0, 6.0, 3.0].map(|weight| TokenDemand { weight, min_tokens: 0 });
        let parts = allot(2, &demands, step);
        assert_eq!(parts.iter().sum::<usize>(), 2);
        sums.iter_mut().zip(parts).for_each(|(sum, part)| *sum += part);
    }
    assert!(
        sums.iter().zip([200, 1200, 600]).all(|(sum, due)| sum.abs_diff(due) < due / 10),
        "{sums:?}"
    );
}
