//! N-gram matching: finds the position in a token sequence that an output seems to be copying.

/// This bit is set on a history's token if the history predicted it. It tells the fixed parts of a
/// template from its variable ones.
pub const PREDICTED: u32 = 1 << 31;
/// This separator comes before each output in a history.
pub const START: u32 = PREDICTED - 1;
/// A search compares at most this many tokens.
const MAX_MATCH_LENGTH: usize = 16;
/// A shorter match may well be chance.
const MIN_CONVINCING_MATCH: usize = 3;

/// The part of a token sequence from position `first` on.
#[derive(Clone, Copy)]
pub struct Text<'a> {
    pub tokens: &'a [u32],
    pub first: usize,
}

#[derive(Clone, Copy, Default)]
pub struct Cursor {
    /// The position of the token that would come next.
    position: usize,
    /// How many tokens before that position match the end of the output.
    pub length: usize,
    /// Where it last had a convincing match. After an edit, the copy probably continues near there.
    anchor: Option<usize>,
}

impl Cursor {
    pub fn at_start() -> Self {
        Self { position: 0, length: MIN_CONVINCING_MATCH, anchor: Some(0) }
    }

    /// Returns the token at the cursor, and whether it has the `PREDICTED` bit.
    pub fn predict(self, text: Text) -> Option<(u32, bool)> {
        let token = *text.tokens.get(self.position.checked_sub(text.first)?)?;
        (self.length > 0 && token != START).then_some((token & !PREDICTED, token >= PREDICTED))
    }

    pub fn next(self) -> Self {
        self.moved(self.position + 1, self.length + 1)
    }

    /// Advances past the output's new last token. Only a misprediction needs a search.
    pub fn follow(self, text: Text, output: &[u32]) -> Self {
        let last = output[output.len() - 1];
        if self.predict(text).is_some_and(|(token, _)| is_same_token(token, last)) {
            return self.next();
        }
        let anchor = self.anchor.unwrap_or(text.first + text.tokens.len());
        let ends = (1..text.tokens.len()).zip(text.tokens);
        let matches = ends.filter(|(_, token)| is_same_token(**token, last)).map(|(end, _)| {
            let pairs =
                text.tokens[..end].iter().rev().zip(output.iter().rev()).take(MAX_MATCH_LENGTH);
            (text.first + end, pairs.take_while(|(a, b)| is_same_token(**a, **b)).count())
        });
        // A match ahead of the anchor is preferred to one in what has already been copied.
        let distance = |at: usize| if at > anchor { at - anchor } else { 4 * (anchor - at) };
        let best = matches.min_by_key(|&(at, length)| (MAX_MATCH_LENGTH - length, distance(at)));
        best.map_or(Self { length: 0, ..self }, |(position, length)| self.moved(position, length))
    }

    fn moved(self, position: usize, length: usize) -> Self {
        Self {
            position,
            length,
            anchor: (length >= MIN_CONVINCING_MATCH).then_some(position).or(self.anchor),
        }
    }
}

fn is_same_token(a: u32, b: u32) -> bool {
    (a ^ b) & !PREDICTED == 0
}
