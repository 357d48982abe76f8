//! The three shapes of log-probabilities: of completions, of chat, and vLLM's of a prompt. A reply
//! may have a million, so they take over the tokens' strings and build no JSON values.

use lorabay_engine::{DecodedToken, Sequence};
use serde::{Serialize, Serializer};
use std::mem::take;
use utoipa::ToSchema;

/// JSON has no minus infinity.
const LOWEST: f32 = -9999.0;

/// `return_tokens_as_token_ids`, which keeps apart tokens that read the same.
pub fn name_by_id(token: &mut DecodedToken) {
    token.set_text(format!("token_id:{}", token.id));
    token.top_logprobs.iter_mut().for_each(name_by_id);
}

pub fn logprob(token: &DecodedToken) -> f32 {
    token.logprob.map_or(LOWEST, |logprob| logprob.max(LOWEST))
}

pub fn take_top_logprobs(
    token: &mut DecodedToken,
    count: u32,
) -> impl Iterator<Item = DecodedToken> + use<> {
    take(&mut token.top_logprobs).into_iter().take(count as usize)
}

/// A JSON object.
pub struct Entries<K, V>(Vec<(K, V)>);

impl<K: Serialize, V: Serialize> Serialize for Entries<K, V> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(key, value)| (key, value)))
    }
}

/// Parallel lists. The first token of an echoed prompt has nulls.
#[derive(Default, Serialize, ToSchema)]
pub struct CompletionLogprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f64>>,
    #[schema(value_type = Vec<Value>)]
    top_logprobs: Vec<Option<Entries<String, f64>>>,
    text_offset: Vec<usize>,
}

impl CompletionLogprobs {
    /// `offset` counts the characters of the tokens so far.
    pub fn new(tokens: Vec<DecodedToken>, count: u32, offset: &mut usize) -> Self {
        let mut lists = Self::default();
        for mut token in tokens {
            // All as f64, since lm-eval compares a token's value with these for equality.
            let own = token.logprob.map(|_| f64::from(logprob(&token)));
            let top = own.map(|own| {
                // Where tokens read the same, the actual one wins, and then the likeliest.
                let mut top = Vec::with_capacity(count as usize + 1);
                let others = take_top_logprobs(&mut token, count);
                let others = others.map(|other| (logprob(&other).into(), other.text));
                for (value, text) in others.chain([(own, token.text.clone())]) {
                    if top.iter().all(|(known, _)| *known != text) {
                        let value = if text == token.text { own } else { value };
                        top.push((text, value));
                    }
                }
                Entries(top)
            });
            lists.token_logprobs.push(own);
            lists.top_logprobs.push(top);
            lists.text_offset.push(*offset);
            *offset += token.text.chars().count();
            lists.tokens.push(token.text);
        }
        lists
    }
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
    /// The token's own, which may be a part of a character.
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

/// For each token but the first, the likeliest and the actual one by their ids.
pub type PromptLogprobs = Vec<Option<Entries<u32, PromptLogprob>>>;

pub fn prompt_logprobs(sequence: &Sequence, count: u32) -> PromptLogprobs {
    let entry = |token: DecodedToken| {
        let logprob = logprob(&token).into();
        (token.id, PromptLogprob { logprob, rank: token.rank, decoded_token: token.text })
    };
    let candidates = |mut token: DecodedToken| {
        token.logprob?;
        let mut entries = Vec::with_capacity(count as usize + 1);
        entries.extend(take_top_logprobs(&mut token, count).map(entry));
        if entries.iter().all(|(id, _)| *id != token.id) {
            entries.push(entry(token));
        }
        Some(Entries(entries))
    };
    sequence.prompt_tokens().map(candidates).collect()
}
