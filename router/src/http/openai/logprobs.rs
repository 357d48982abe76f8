//! The three formats of logprobs: completions, chat, and vLLM's `prompt_logprobs`. A response may
//! have a million of them, so these types take over the tokens' strings and build no JSON values.

use lorabay_engine::{DecodedToken, Sequence};
use serde::{Serialize, Serializer};
use std::mem::take;
use utoipa::ToSchema;

/// JSON has no minus infinity.
const MIN_LOGPROB: f32 = -9999.0;

/// Applies `return_tokens_as_token_ids`, which tells apart tokens that have the same text.
pub fn show_as_id(token: &mut DecodedToken) {
    token.set_text(format!("token_id:{}", token.id));
    token.top_logprobs.iter_mut().for_each(show_as_id);
}

pub fn logprob(token: &DecodedToken) -> f32 {
    token.logprob.map_or(MIN_LOGPROB, |logprob| logprob.max(MIN_LOGPROB))
}

pub fn take_top_logprobs(
    token: &mut DecodedToken,
    count: u32,
) -> impl Iterator<Item = DecodedToken> + use<> {
    take(&mut token.top_logprobs).into_iter().take(count as usize)
}

/// Serializes as a JSON object, with its entries in order.
pub struct Entries<K, V>(Vec<(K, V)>);

impl<K: Serialize, V: Serialize> Serialize for Entries<K, V> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(key, value)| (key, value)))
    }
}

/// Each list has one entry per token. The first token of an echoed prompt has null logprobs.
#[derive(Default, Serialize, ToSchema)]
pub struct CompletionLogprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f64>>,
    #[schema(value_type = Vec<Value>)]
    top_logprobs: Vec<Option<Entries<String, f64>>>,
    text_offset: Vec<usize>,
}

impl CompletionLogprobs {
    /// Lists the tokens' logprobs, and advances `offset` by the characters of their text.
    pub fn new(tokens: Vec<DecodedToken>, count: u32, offset: &mut usize) -> Self {
        let mut lists = Self::default();
        for mut token in tokens {
            // All values are f64, since lm-eval compares a token's value with these for equality.
            let token_logprob = token.logprob.map(|_| f64::from(logprob(&token)));
            let top = token_logprob.map(|_| top_logprobs_by_text(&mut token, count));
            lists.token_logprobs.push(token_logprob);
            lists.top_logprobs.push(top);
            lists.text_offset.push(*offset);
            *offset += token.text.chars().count();
            lists.tokens.push(token.text);
        }
        lists
    }
}

/// Returns the top logprobs and the sampled token's logprob, keyed by text. Among tokens with the
/// same text, the sampled one is listed, or else the most likely.
fn top_logprobs_by_text(token: &mut DecodedToken, count: u32) -> Entries<String, f64> {
    let sampled_logprob = f64::from(logprob(token));
    let mut entries: Vec<(String, f64)> = Vec::with_capacity(count as usize + 1);
    let mut insert_if_new = |text: String, value: f64| {
        if entries.iter().all(|(listed_text, _)| *listed_text != text) {
            entries.push((text, value));
        }
    };
    for top in take_top_logprobs(token, count) {
        let value = if top.text == token.text { sampled_logprob } else { logprob(&top).into() };
        insert_if_new(top.text, value);
    }
    insert_if_new(token.text.clone(), sampled_logprob);
    Entries(entries)
}

#[derive(Serialize, ToSchema)]
pub struct ChatLogprobs {
    content: Vec<ChatLogprob>,
}

#[derive(Serialize, ToSchema)]
struct ChatLogprob {
    #[serde(flatten)]
    token: TokenLogprob,
    top_logprobs: Vec<TokenLogprob>,
}

#[derive(Serialize, ToSchema)]
struct TokenLogprob {
    token: String,
    logprob: f32,
    /// The token's bytes, which may be only part of a UTF-8 character.
    #[schema(value_type = Vec<u32>)]
    bytes: Vec<u8>,
}

impl ChatLogprobs {
    pub fn new(tokens: Vec<DecodedToken>, count: u32) -> Self {
        let describe = |token: DecodedToken| TokenLogprob {
            logprob: logprob(&token),
            bytes: token.bytes().into(),
            token: token.text,
        };
        let entry = |mut token| ChatLogprob {
            top_logprobs: take_top_logprobs(&mut token, count).map(describe).collect(),
            token: describe(token),
        };
        Self { content: tokens.into_iter().map(entry).collect() }
    }
}

#[derive(Serialize)]
pub struct PromptLogprob {
    logprob: f64,
    rank: u32,
    decoded_token: String,
}

/// For each prompt token but the first: the most likely tokens and the actual one, by id.
pub type PromptLogprobs = Vec<Option<Entries<u32, PromptLogprob>>>;

pub fn prompt_logprobs(sequence: &Sequence, count: u32) -> PromptLogprobs {
    let entry = |token: DecodedToken| {
        let logprob = logprob(&token).into();
        (token.id, PromptLogprob { logprob, rank: token.rank, decoded_token: token.text })
    };
    let entries_of = |mut token: DecodedToken| {
        token.logprob?;
        let mut entries = Vec::with_capacity(count as usize + 1);
        entries.extend(take_top_logprobs(&mut token, count).map(entry));
        if entries.iter().all(|(id, _)| *id != token.id) {
            entries.push(entry(token));
        }
        Some(Entries(entries))
    };
    sequence.prompt_tokens().map(entries_of).collect()
}
