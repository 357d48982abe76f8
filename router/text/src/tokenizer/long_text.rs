//! A text far past a limit is refused or cut without being tokenised whole.

/// A cut can change this many of the tokens next to it, unless it falls in a longer word.
const NEAR_A_CUT: usize = 1024;
/// About twice that of prose, so that a prompt within the limit is seldom read twice.
const BYTES_PER_TOKEN: usize = 8;

/// How many tokens a part of the text must exceed for `needed` of them to be those of the whole,
/// and the lengths to try for that part, in bytes.
pub fn trial_lengths(text: &str, needed: usize) -> (usize, impl Iterator<Item = usize>) {
    let enough = needed.saturating_add(NEAR_A_CUT);
    let first = enough.saturating_mul(BYTES_PER_TOKEN);
    let lengths = std::iter::successors(Some(first), |bytes| bytes.checked_mul(2));
    (enough, lengths.take_while(|bytes| *bytes < text.len()))
}
