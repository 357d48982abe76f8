//! Describes a token with its text and logprobs, as responses show it.

use crate::memory::BYTES_PER_BUFFERED_TOKEN;
use lorabay_text::Detokenizer;
use lorabay_types::proto;

/// A token holds its text once, and the response's JSON repeats it as a string and as numbers.
const COPIES_OF_TEXT: usize = 8;
/// An id in a sampling mask is held as a number, and again as digits.
const BYTES_PER_MASK_ID: usize = 12;

pub struct DecodedToken {
    pub id: u32,
    /// What the token adds to the text. A special token has its own name here.
    pub text: String,
    /// The token's bytes if they differ from `text`, as when it holds part of a character.
    bytes: Option<Box<[u8]>>,
    pub special: bool,
    pub logprob: Option<f32>,
    pub rank: u32,
    /// The most likely tokens at its position, best first. The token itself may be among them.
    pub top_logprobs: Box<[DecodedToken]>,
    /// The tokens that it was sampled from, if the request asked for them.
    pub sampling_mask: Box<[u32]>,
}

impl DecodedToken {
    /// Decodes a token, and also returns the text that it adds, which is empty if it is hidden.
    pub(super) fn decode(
        detokenizer: &mut Detokenizer,
        id: u32,
        logprobs: Option<&proto::Token>,
        is_hidden: bool,
        is_last: bool,
    ) -> (Self, String) {
        let mut top_logprobs = Vec::new();
        for top in logprobs.iter().flat_map(|logprobs| &logprobs.top_logprobs) {
            // A filter or a grammar may leave fewer tokens than were asked for.
            if top.logprob.is_finite() {
                let bytes = detokenizer.bytes(top.id);
                let special = detokenizer.is_special(top.id);
                let text = detokenizer.preview(&bytes);
                top_logprobs.push(Self::new(top.id, Some(top), text, &bytes, special));
            }
        }

        let bytes = detokenizer.bytes(id);
        let mut new_text = if is_hidden { String::new() } else { detokenizer.push(&bytes) };
        if is_last {
            new_text += &detokenizer.flush();
        }
        let special = is_hidden || detokenizer.is_special(id);
        let text = if special { String::from_utf8_lossy(&bytes).into() } else { new_text.clone() };
        // The token reads the same among the top logprobs as it does in the output.
        if let Some(top) = top_logprobs.iter_mut().find(|top| top.id == id) {
            let token = Self::new(id, None, text.clone(), &bytes, special);
            *top = Self { logprob: top.logprob, rank: top.rank, ..token };
        }
        let sampling_mask = logprobs.map_or(&[][..], |logprobs| &logprobs.sampling_mask);
        let token = Self {
            top_logprobs: top_logprobs.into(),
            sampling_mask: ids_in_bitmask(sampling_mask).collect(),
            ..Self::new(id, logprobs, text, &bytes, special)
        };
        (token, new_text)
    }

    fn new(
        id: u32,
        logprobs: Option<&proto::Token>,
        text: String,
        bytes: &[u8],
        special: bool,
    ) -> Self {
        Self {
            id,
            bytes: (bytes != text.as_bytes()).then(|| bytes.into()),
            text,
            special,
            logprob: logprobs.map(|logprobs| logprobs.logprob),
            rank: logprobs.map_or(0, |logprobs| logprobs.rank),
            top_logprobs: Box::default(),
            sampling_mask: Box::default(),
        }
    }

    pub fn bytes(&self) -> &[u8] {
        self.bytes.as_deref().unwrap_or(self.text.as_bytes())
    }

    /// Replaces the token's text, and keeps its bytes.
    pub fn set_text(&mut self, text: String) {
        let old_text = std::mem::replace(&mut self.text, text);
        self.bytes.get_or_insert_with(|| old_text.into_bytes().into());
    }

    /// Estimates the memory that the token takes in a buffered response.
    pub(super) fn buffered_bytes(&self) -> usize {
        let text_bytes = BYTES_PER_BUFFERED_TOKEN.max(self.text.len() * COPIES_OF_TEXT);
        let mask_bytes = self.sampling_mask.len() * BYTES_PER_MASK_ID;
        text_bytes + mask_bytes + self.top_logprobs.iter().map(Self::buffered_bytes).sum::<usize>()
    }
}

fn ids_in_bitmask(bitmask: &[u8]) -> impl Iterator<Item = u32> {
    let nonzero_bytes = (0..).zip(bitmask).filter(|(_, byte)| **byte != 0);
    nonzero_bytes.flat_map(|(index, byte)| {
        (0..8).filter(move |bit| byte >> bit & 1 == 1).map(move |bit| 8 * index + bit)
    })
}
