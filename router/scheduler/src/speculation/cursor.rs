//! The place in a text that an output seems to be copying.

/// Set on a history's token if the history had it right. It tells a template from its blanks.
pub const FORESEEN: u32 = 1 << 31;
/// Comes before each output.
pub const START: u32 = FORESEEN - 1;
/// A search compares no more tokens.
const LONGEST: usize = 16;
/// A shorter match may well be chance.
const CONVINCING: usize = 3;

/// The part from position `first` on.
#[derive(Clone, Copy)]
pub struct Text<'a> {
    pub tokens: &'a [u32],
    pub first: usize,
}

#[derive(Clone, Copy, Default)]
pub struct Cursor {
    /// Of the token that would come next.
    position: usize,
    /// How many tokens before it are like the output's last.
    pub length: usize,
    /// Where it last had a convincing match. After an edit, the copy goes on near there.
    anchor: Option<usize>,
}

impl Cursor {
    pub fn at_start() -> Self {
        Self { position: 0, length: CONVINCING, anchor: Some(0) }
    }

    /// Also returns whether that token is `FORESEEN`.
    pub fn guess(self, text: Text) -> Option<(u32, bool)> {
        let token = *text.tokens.get(self.position.checked_sub(text.first)?)?;
        (self.length > 0 && token != START).then_some((token & !FORESEEN, token >= FORESEEN))
    }

    pub fn next(self) -> Self {
        self.moved(self.position + 1, self.length + 1)
    }

    /// The output has one more token. Only a wrong guess takes a search.
    pub fn follow(self, text: Text, output: &[u32]) -> Self {
        let last = output[output.len() - 1];
        if self.guess(text).is_some_and(|(token, _)| are_alike(token, last)) {
            return self.next();
        }
        let anchor = self.anchor.unwrap_or(text.first + text.tokens.len());
        let ends = (1..text.tokens.len()).zip(text.tokens);
        let matches = ends.filter(|(_, token)| are_alike(**token, last)).map(|(end, _)| {
            let pairs = text.tokens[..end].iter().rev().zip(output.iter().rev()).take(LONGEST);
            (text.first + end, pairs.take_while(|(one, other)| are_alike(**one, **other)).count())
        });
        // What lies ahead is nearer than what has been copied.
        let distance = |at: usize| if at > anchor { at - anchor } else { 4 * (anchor - at) };
        let best = matches.min_by_key(|&(at, length)| (LONGEST - length, distance(at)));
        best.map_or(Self { length: 0, ..self }, |(position, length)| self.moved(position, length))
    }

    fn moved(self, position: usize, length: usize) -> Self {
        Self {
            position,
            length,
            anchor: (length >= CONVINCING).then_some(position).or(self.anchor),
        }
    }
}

fn are_alike(one: u32, other: u32) -> bool {
    (one ^ other) & !FORESEEN == 0
}
