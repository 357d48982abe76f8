//! Turns tokens into text as they come. The pieces join up to the decoding of the whole.

use std::sync::Arc;
use tokenizers::Tokenizer;

/// Some decoders treat the first token differently, so a few earlier ones are decoded with it.
const CONTEXT: usize = 4;
/// Bytes that have not become a character after this many tokens never will.
const MAX_HELD: usize = 16;

pub struct Detokenizer {
    tokenizer: Arc<Tokenizer>,
    skips_special: bool,
    /// Tokens whose text is out, for context, and from `fresh` on those whose text may not be.
    window: Vec<u32>,
    fresh: usize,
    /// The bytes of the window's text that are out.
    sent: usize,
    held: usize,
}

impl Detokenizer {
    pub fn new(tokenizer: Arc<Tokenizer>, prompt: &[u32], skips_special: bool) -> Self {
        let mut this = Self {
            tokenizer,
            skips_special,
            window: prompt[prompt.len().saturating_sub(CONTEXT)..].to_vec(),
            fresh: 0,
            sent: 0,
            held: 0,
        };
        if this.decode().ends_with(char::REPLACEMENT_CHARACTER) {
            this.window.clear();
        }
        this.slide();
        this
    }

    /// A token's own text, even if it is special.
    pub fn literal(&self, id: u32) -> String {
        self.tokenizer.decode(&[id], false).unwrap_or_default()
    }

    pub fn is_special(&self, id: u32) -> bool {
        self.tokenizer
            .get_added_vocabulary()
            .get_added_tokens_decoder()
            .get(&id)
            .is_some_and(|token| token.special)
    }

    /// The text that a token adds, which is none for a skipped one or half a character.
    pub fn push(&mut self, id: u32) -> String {
        if self.skips_special && self.is_special(id) {
            return String::new();
        }
        self.window.push(id);
        let text = self.decode();
        let complete = text.trim_end_matches(char::REPLACEMENT_CHARACTER);
        if complete.len() == text.len() || self.held == MAX_HELD {
            return self.finish(&text);
        }
        let piece = complete.get(self.sent..).unwrap_or_default();
        self.sent += piece.len();
        self.held = if piece.is_empty() { self.held + 1 } else { 0 };
        piece.to_owned()
    }

    /// What [`Self::push`] would have added for another token, with its own text as a stand-in.
    pub fn preview(&self, id: u32) -> String {
        let ids = [&self.window[..], &[id]].concat();
        let text = self.tokenizer.decode(&ids, self.skips_special).unwrap_or_default();
        text.get(self.sent..)
            .filter(|piece| !piece.is_empty())
            .map_or_else(|| self.literal(id), str::to_owned)
    }

    /// Whatever is still held, with U+FFFD for an unfinished character.
    pub fn flush(&mut self) -> String {
        self.finish(&self.decode())
    }

    fn finish(&mut self, text: &str) -> String {
        let piece = text.get(self.sent..).unwrap_or_default().to_owned();
        if text.ends_with(char::REPLACEMENT_CHARACTER) {
            self.fresh = self.window.len();
        }
        self.slide();
        piece
    }

    fn slide(&mut self) {
        self.window.drain(..self.fresh);
        (self.fresh, self.sent, self.held) = (self.window.len(), self.decode().len(), 0);
    }

    fn decode(&self) -> String {
        self.tokenizer.decode(&self.window, self.skips_special).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use serde_json::json;

    /// Token n is byte n. Some more tokens hold the end of one character and the start of another.
    fn byte_level() -> Arc<Tokenizer> {
        let is_printable = |byte: &u32| matches!(byte, 33..=126 | 161..=172 | 174..=255);
        let letter = |byte: u32| {
            let shifted = 256 + (0..byte).filter(|byte| !is_printable(byte)).count() as u32;
            char::from_u32(if is_printable(&byte) { byte } else { shifted }).unwrap()
        };
        let tokens =
            (0..256).map(|byte| vec![byte]).chain([vec![0xad, 0xe4], vec![0xb8, 0xad, 0x20, 0xf0]]);
        let vocab: serde_json::Map<_, _> = tokens
            .zip(0..)
            .map(|(bytes, id)| (bytes.into_iter().map(letter).collect(), json!(id)))
            .collect();
        let decoder =
            json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
        let model = json!({"type": "BPE", "vocab": vocab, "merges": []});
        Arc::new(json!({"model": model, "decoder": decoder}).to_string().parse().unwrap())
    }

    proptest! {
        #![proptest_config(crate::seeded(300))]

        #[test]
        fn pieces_join_up_to_the_whole(
            parts in prop::collection::vec(prop_oneof![
                "[a 中é😀]".prop_map(|text| text.bytes().map(u32::from).collect()),
                Just(vec![0xe4, 0xb8, 256, 257, 0x9f, 0x98, 0x80]),
                (0..258_u32).prop_map(|id| vec![id, 32]),
            ], 0..20),
            cut in 0..4_usize,
        ) {
            let ids = parts.concat();
            let (ids, tokenizer) = (&ids[..ids.len().saturating_sub(cut)], byte_level());
            let mut detokenizer = Detokenizer::new(tokenizer.clone(), &[104, 105], true);
            let pieces: String = ids.iter().map(|id| detokenizer.push(*id)).collect();
            prop_assert_eq!(pieces + &detokenizer.flush(), tokenizer.decode(ids, true).unwrap());
        }
    }

    #[test]
    fn the_first_token_keeps_its_space() {
        let model = json!({"type": "WordLevel", "vocab": {"▁a": 0, "▁b": 1}, "unk_token": "▁a"});
        let decoder = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"});
        let tokenizer = json!({"model": model, "decoder": decoder}).to_string().parse().unwrap();
        let mut detokenizer = Detokenizer::new(Arc::new(tokenizer), &[0], true);
        assert_eq!([detokenizer.push(1), detokenizer.push(0)], [" b", " a"]);
    }
}
