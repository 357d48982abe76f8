//! Finds the few logits that matter among a large vocabulary's, without sorting.

use crate::Isa;
use crate::simd::{LANES, vectorized};

/// Appends the indices of the values that `is_wanted`, until there are `limit` in all. Runs without
/// any are skipped at the speed of vector instructions.
pub fn find(
    isa: Isa,
    values: &[f32],
    is_wanted: impl Fn(f32) -> bool,
    limit: usize,
    indices: &mut Vec<u32>,
) {
    const RUN: usize = 4 * LANES;
    vectorized!(isa, {
        for (run, first) in values.chunks(RUN).zip((0..).step_by(RUN)) {
            if indices.len() >= limit {
                break;
            }
            if !run.iter().fold(false, |found, &value| found | is_wanted(value)) {
                continue;
            }
            // Each index is written, and kept only if it is wanted, so that no branch is mispredicted.
            let mut found = [0; RUN];
            let mut count = 0;
            for (&value, index) in run.iter().zip(first..) {
                found[count % RUN] = index;
                count += usize::from(is_wanted(value));
            }
            indices.extend_from_slice(&found[..count]);
        }
        indices.truncate(limit);
    })
}

/// Returns the `k`-th largest of the values, of which there are at least that many.
pub fn kth_largest(isa: Isa, values: &[f32], k: usize) -> f32 {
    const RUN: usize = 64 * LANES;
    // The maxima of disjoint groups are distinct values, so the k-th of those is a lower bound.
    let mut maxima = Vec::with_capacity(values.len().div_ceil(RUN) * LANES);
    vectorized!(
        isa,
        for run in values.chunks(RUN) {
            let mut lanes = [f32::NEG_INFINITY; LANES];
            for vector in run.as_chunks::<LANES>().0 {
                lanes =
                    std::array::from_fn(
                        |i| if vector[i] > lanes[i] { vector[i] } else { lanes[i] },
                    );
            }
            maxima.extend_from_slice(&lanes);
        }
    );
    let bound = select(maxima, k).unwrap_or(f32::NEG_INFINITY);
    let mut above = Vec::new();
    find(isa, values, |value| value > bound, usize::MAX, &mut above);
    let above = above.into_iter().map(|index| values[index as usize]);
    select(above.collect(), k).unwrap_or(bound)
}

fn select(mut values: Vec<f32>, k: usize) -> Option<f32> {
    let index = values.len().checked_sub(k)?;
    Some(*values.select_nth_unstable_by(index, f32::total_cmp).1)
}

#[test]
fn the_kth_largest_is_that_of_the_sorted_values() {
    for length in [1, 17, 1000, 5003] {
        // They have ties, and most of the second list is masked.
        let ties = Vec::from_iter((0..length).map(|index| (index * index % 997) as f32 - 500.0));
        let masked =
            ties.iter().map(|&value| if value > 490.0 { value } else { f32::NEG_INFINITY });
        for values in [masked.collect(), ties] {
            let mut sorted = values.clone();
            sorted.sort_by(|a, b| b.total_cmp(a));
            for k in [1, 2, 16, 17, 80, 81, 999, length].into_iter().filter(|&k| k <= length) {
                for isa in Isa::available() {
                    assert_eq!(kth_largest(isa, &values, k), sorted[k - 1]);
                }
            }
        }
    }
}
