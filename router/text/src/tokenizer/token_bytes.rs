//! The bytes that each token stands for, as the tokenizer's decoder has them.

use std::sync::Arc;
use tokenizers::{Decoder, Tokenizer};

/// Decoders treat the ends of a text differently, so a token is decoded between two of these.
const NEIGHBOUR: &str = "a";

pub struct TokenBytes {
    tokenizer: Arc<Tokenizer>,
    /// What the second neighbour adds.
    suffix: String,
}

impl TokenBytes {
    pub fn new(tokenizer: Arc<Tokenizer>) -> Self {
        let pair = decode(&tokenizer, &[NEIGHBOUR; 2]);
        Self { suffix: pair.strip_prefix(NEIGHBOUR).unwrap_or_default().into(), tokenizer }
    }

    /// At the start of a text, SentencePiece's decoders drop a token's leading space.
    pub fn bytes(&self, id: u32, is_start: bool) -> Vec<u8> {
        let Some(name) = self.tokenizer.id_to_token(id) else { return Vec::new() };
        let text = if is_start {
            decode(&self.tokenizer, &[&name])
        } else {
            let framed = decode(&self.tokenizer, &[NEIGHBOUR, &name, NEIGHBOUR]);
            let own = framed.strip_prefix(NEIGHBOUR).and_then(|own| own.strip_suffix(&self.suffix));
            own.unwrap_or(&name).to_owned()
        };
        // A decoder cannot show a part of a character.
        let raw = text.contains(char::REPLACEMENT_CHARACTER).then(|| bytes_in_name(&name));
        raw.flatten().unwrap_or(text.into_bytes())
    }

    pub fn is_special(&self, id: u32) -> bool {
        let added = self.tokenizer.get_added_vocabulary().get_added_tokens_decoder();
        added.get(&id).is_some_and(|token| token.special)
    }

    /// Llama 2's kind, whose rare characters are runs of tokens like `<0xE4>`.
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

/// GPT-2's alphabet: a printable byte is itself, and the others count up from 256.
fn byte_of_letter(letter: char) -> Option<u8> {
    let byte = match u32::from(letter) {
        code @ 256..=288 => code - 256,
        code @ 289..=322 => code - 289 + 127,
        323 => 173,
        code => code,
    };
    byte.try_into().ok()
}
