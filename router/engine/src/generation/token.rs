//! A token as replies describe it.

use crate::memory::BYTES_PER_HELD_TOKEN;
use lorabay_text::Detokenizer;
use lorabay_types::proto;

/// A text is held in the token, and again in the reply's JSON as a string and as numbers.
const COPIES_OF_TEXT: usize = 8;
/// As a number, and as digits.
const BYTES_PER_CANDIDATE: usize = 12;

pub struct DecodedToken {
    pub id: u32,
    /// What it adds to the text, or its own name if it is special.
    pub text: String,
    /// Its own bytes, where they differ: it holds a part of a character.
    bytes: Option<Box<[u8]>>,
    pub special: bool,
    pub logprob: Option<f32>,
    pub rank: u32,
    /// The likeliest tokens at its position, best first. It may be among them.
    pub top_logprobs: Box<[DecodedToken]>,
    /// The tokens that it was drawn from, if the request asked.
    pub sampling_mask: Box<[u32]>,
}

impl DecodedToken {
    /// Also returns what the token adds to the text, which is nothing if it is hidden.
    pub(super) fn read(
        detokenizer: &mut Detokenizer,
        id: u32,
        score: Option<&proto::Token>,
        is_hidden: bool,
        is_last: bool,
    ) -> (Self, String) {
        // A filter or a grammar may leave fewer tokens than were asked for.
        let others = score.iter().flat_map(|score| &score.top_logprobs);
        let alternatives = others.filter(|other| other.logprob.is_finite()).map(|other| {
            let (bytes, special) = (detokenizer.bytes(other.id), detokenizer.is_special(other.id));
            Self::new(other.id, Some(other), detokenizer.preview(&bytes), &bytes, special)
        });
        let mut alternatives: Box<[_]> = alternatives.collect();

        let bytes = detokenizer.bytes(id);
        let mut added = if is_hidden { String::new() } else { detokenizer.push(&bytes) };
        if is_last {
            added += &detokenizer.flush();
        }
        let special = is_hidden || detokenizer.is_special(id);
        let text = if special { String::from_utf8_lossy(&bytes).into() } else { added.clone() };
        let token = || Self::new(id, score, text.clone(), &bytes, special);
        if let Some(same) = alternatives.iter_mut().find(|other| other.id == id) {
            *same = Self { logprob: same.logprob, rank: same.rank, ..token() };
        }
        let candidates = score.iter().flat_map(|score| set_bits(&score.sampling_mask)).collect();
        (Self { top_logprobs: alternatives, sampling_mask: candidates, ..token() }, added)
    }

    fn new(
        id: u32,
        score: Option<&proto::Token>,
        text: String,
        bytes: &[u8],
        special: bool,
    ) -> Self {
        Self {
            id,
            bytes: (bytes != text.as_bytes()).then(|| bytes.into()),
            text,
            special,
            logprob: score.map(|score| score.logprob),
            rank: score.map_or(0, |score| score.rank),
            top_logprobs: Box::default(),
            sampling_mask: Box::default(),
        }
    }

    pub fn bytes(&self) -> &[u8] {
        self.bytes.as_deref().unwrap_or(self.text.as_bytes())
    }

    /// Its bytes stay.
    pub fn set_text(&mut self, text: String) {
        let old = std::mem::replace(&mut self.text, text);
        self.bytes.get_or_insert_with(|| old.into_bytes().into());
    }

    /// What holding it for a whole reply takes.
    pub(super) fn memory(&self) -> usize {
        let own = BYTES_PER_HELD_TOKEN.max(self.text.len() * COPIES_OF_TEXT);
        let own = own + self.sampling_mask.len() * BYTES_PER_CANDIDATE;
        own + self.top_logprobs.iter().map(Self::memory).sum::<usize>()
    }
}

fn set_bits(mask: &[u8]) -> impl Iterator<Item = u32> {
    let bytes = (0..).zip(mask).filter(|(_, byte)| **byte != 0);
    bytes.flat_map(|(at, byte)| {
        (0..8).filter(move |bit| byte >> bit & 1 == 1).map(move |bit| 8 * at + bit)
    })
}
