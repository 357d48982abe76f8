//! Finds the bytes that each token stands for, according to the tokenizer's decoder.

use super::Tokenizer;
use std::sync::Arc;
use tokenizers::Decoder;

/// Decoders treat the ends of a text differently, so a token is decoded between two of these.
const NEIGHBOUR: &str = "a";

pub struct TokenBytes {
    tokenizer: Arc<Tokenizer>,
    /// The text that the second neighbour adds.
    suffix: String,
}

impl TokenBytes {
    pub fn new(tokenizer: Arc<Tokenizer>) -> Self {
        let pair = decode(&tokenizer, &[NEIGHBOUR; 2]);
        Self { suffix: pair.strip_prefix(NEIGHBOUR).unwrap_or_default().into(), tokenizer }
    }

    /// Returns a token's bytes. `is_start` matters since SentencePiece's decoders drop the leading
    /// space of a text's first token.
    pub fn bytes(&self, id: u32, is_start: bool) -> Vec<u8> {
        let Some(name) = self.tokenizer.id_to_token(id) else { return Vec::new() };
        let text = if is_start {
            decode(&self.tokenizer, &[&name])
        } else {
            let framed = decode(&self.tokenizer, &[NEIGHBOUR, &name, NEIGHBOUR]);
            let inner =
                framed.strip_prefix(NEIGHBOUR).and_then(|inner| inner.strip_suffix(&self.suffix));
            inner.unwrap_or(&name).to_owned()
        };
        // A decoder cannot show a part of a character.
        let raw = text.contains(char::REPLACEMENT_CHARACTER).then(|| bytes_in_name(&name));
        raw.flatten().unwrap_or(text.into_bytes())
    }

    pub fn is_special(&self, id: u32) -> bool {
        let added = self.tokenizer.get_added_vocabulary().get_added_tokens_decoder();
        added.get(&id).is_some_and(|token| token.special)
    }

    /// Returns whether rare characters are runs of tokens like `<0xE4>`, as in Llama 2.
    pub fn has_byte_fallback(&self) -> bool {
        self.tokenizer.token_to_id("<0x80>").is_some()
    }
}

fn decode(tokenizer: &Tokenizer, names: &[&str]) -> String {
    let Some(decoder) = tokenizer.get_decoder() else { return names.join(" ") };
    decoder.decode(names.iter().map(|name| (*name).into()).collect()).unwrap_or_default()
}

fn bytes_in_name(name: &str) -> Option<Vec<u8>> {
    match name.strip_prefix("<0x").and_then(|name| name.strip_suffix('>')) {
        Some(digits) => Some(vec![u8::from_str_radix(digits, 16).ok()?]),
        None => name.chars().map(byte_of_letter).collect(),
    }
}

/// Inverts GPT-2's byte-level alphabet, in which a printable byte is itself and the others count up
/// from 256.
fn byte_of_letter(letter: char) -> Option<u8> {
    let byte = match u32::from(letter) {
        code @ 256..=288 => code - 256,
        code @ 289..=322 => code - 289 + 127,
        323 => 173,
        code => code,
    };
    byte.try_into().ok()
}
