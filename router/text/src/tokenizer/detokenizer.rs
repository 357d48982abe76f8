//! Detokenizes incrementally. The chunks join up to the decoding of the whole sequence.

use super::token_bytes::TokenBytes;
use std::mem::take;

pub struct Detokenizer {
    token_bytes: TokenBytes,
    is_start: bool,
    /// The first bytes of an incomplete character.
    pending: Vec<u8>,
}

impl Detokenizer {
    /// Creates a detokenizer. `is_start` is whether the tokens begin a text, rather than continue
    /// one.
    pub fn new(token_bytes: TokenBytes, is_start: bool) -> Self {
        Self { token_bytes, is_start, pending: Vec::new() }
    }

    pub fn is_special(&self, id: u32) -> bool {
        self.token_bytes.is_special(id)
    }

    /// Returns the bytes that a token would have if it came next.
    pub fn bytes(&self, id: u32) -> Vec<u8> {
        self.token_bytes.bytes(id, self.is_start)
    }

    /// Adds a token's bytes, and returns the new text. An incomplete character stays pending.
    pub fn push(&mut self, bytes: &[u8]) -> String {
        self.is_start = false;
        self.pending.extend(bytes);
        let unfinished = self.pending.utf8_chunks().last().map(|chunk| chunk.invalid());
        let unfinished = unfinished
            .filter(|bytes| str::from_utf8(bytes).is_err_and(|error| error.error_len().is_none()));
        let complete = self.pending.len() - unfinished.map_or(0, <[u8]>::len);
        let text = self.text(&self.pending[..complete]);
        self.pending.drain(..complete);
        text
    }

    /// Returns the text that these bytes would add if the sequence ended with them.
    pub fn preview(&self, bytes: &[u8]) -> String {
        self.text(&[&self.pending, bytes].concat())
    }

    /// Returns the pending bytes as text, with U+FFFD for an incomplete character.
    pub fn flush(&mut self) -> String {
        let pending = take(&mut self.pending);
        self.text(&pending)
    }

    fn text(&self, bytes: &[u8]) -> String {
        let mut text = String::with_capacity(bytes.len());
        for chunk in bytes.utf8_chunks() {
            text += chunk.valid();
            // A byte fallback marks each bad byte, and other decoders each bad character.
            let marks = match chunk.invalid().len() {
                count @ 2.. if self.token_bytes.has_byte_fallback() => count,
                count => count.min(1),
            };
            text.extend(std::iter::repeat_n(char::REPLACEMENT_CHARACTER, marks));
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Tokenizer;
    use proptest::prelude::*;
    use serde_json::json;
    use std::sync::Arc;

    /// Builds a byte-level tokenizer in which token n is byte n. Two more tokens hold the end of
    /// one character and the start of another.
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

    /// Builds a tokenizer with Llama 2's decoder. Token n is byte n, and then come a space and an
    /// "a".
    fn byte_fallback() -> Arc<Tokenizer> {
        let names = (0..256).map(|byte| format!("<0x{byte:02X}>")).chain(["▁".into(), "a".into()]);
        let vocab: serde_json::Map<_, _> = names.zip((0..).map(|id| json!(id))).collect();
        let decoders = json!([
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        ]);
        let decoder = json!({"type": "Sequence", "decoders": decoders});
        let model = json!({"type": "BPE", "vocab": vocab, "merges": []});
        Arc::new(json!({"model": model, "decoder": decoder}).to_string().parse().unwrap())
    }

    fn detokenize(tokenizer: &Arc<Tokenizer>, ids: &[u32], is_start: bool) -> String {
        let mut detokenizer = Detokenizer::new(TokenBytes::new(tokenizer.clone()), is_start);
        let chunks: String =
            ids.iter().map(|id| detokenizer.push(&detokenizer.bytes(*id))).collect();
        chunks + &detokenizer.flush()
    }

    proptest! {
        #![proptest_config(lorabay_types::seeded!(300))]

        #[test]
        fn the_chunks_join_up_to_the_whole_text(
            parts in prop::collection::vec(prop_oneof![
                "[a 中é😀]".prop_map(|text| text.bytes().map(u32::from).collect()),
                Just(vec![0xe4, 0xb8, 256, 257, 0x9f, 0x98, 0x80]),
                (0..258_u32).prop_map(|id| vec![id, 32]),
            ], 0..20),
            cut in 0..4_usize,
        ) {
            let ids = parts.concat();
            let ids = &ids[..ids.len().saturating_sub(cut)];
            let tokenizer = byte_level();
            prop_assert_eq!(detokenize(&tokenizer, ids, false), tokenizer.decode(ids, true).unwrap());
        }

        #[test]
        fn with_a_byte_fallback_a_prompt_and_its_completion_are_the_whole(
            prompt in "[a \n中😀]{1,6}",
            completion in "[a \n中😀]{0,6}",
        ) {
            let tokenizer = byte_fallback();
            let encode = |text: &str| {
                let id = |byte| match byte { b' ' => 256, b'a' => 257, byte => u32::from(byte) };
                text.bytes().map(id).collect::<Vec<_>>()
            };
            let prompt = encode(&prompt);
            let completion = encode(&completion);
            let joined = detokenize(&tokenizer, &prompt, true) + &detokenize(&tokenizer, &completion, false);
            prop_assert_eq!(joined, tokenizer.decode(&[prompt, completion].concat(), true).unwrap());
        }
    }

    #[test]
    fn only_the_start_of_a_text_loses_its_space() {
        let model = json!({"type": "WordLevel", "vocab": {"▁a": 0, "▁b": 1}, "unk_token": "▁a"});
        let decoder = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"});
        let tokenizer = json!({"model": model, "decoder": decoder}).to_string().parse().unwrap();
        let tokenizer = Arc::new(tokenizer);
        assert_eq!(detokenize(&tokenizer, &[1, 0], false), " b a");
        assert_eq!(detokenize(&tokenizer, &[1, 0], true), "b a");
    }
}
