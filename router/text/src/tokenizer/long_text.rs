//! Lets a text far past a limit be refused or truncated without tokenizing all of it.

/// A cut can change this many of the tokens next to it, unless it falls in a longer word.
const TOKENS_AFFECTED_BY_CUT: usize = 1024;
/// This is about twice the figure for prose, so that a prompt within the limit is seldom tokenized
/// twice.
const BYTES_PER_TOKEN: usize = 8;

/// Returns how many tokens a part of the text must exceed so that `needed` of them match those of
/// the whole text, and the byte lengths to try for that part.
pub fn probe_lengths(text: &str, needed: usize) -> (usize, impl Iterator<Item = usize>) {
    let enough = needed.saturating_add(TOKENS_AFFECTED_BY_CUT);
    let first = enough.saturating_mul(BYTES_PER_TOKEN);
    let lengths = std::iter::successors(Some(first), |bytes| bytes.checked_mul(2));
    (enough, lengths.take_while(|bytes| *bytes < text.len()))
}
