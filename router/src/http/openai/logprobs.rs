//! The three shapes of log-probabilities: of completions, of chat, and vLLM's of a prompt.

use crate::generation::{Sequence, Token};
use serde::Serialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

/// JSON has no minus infinity.
const LOWEST: f32 = -9999.0;

fn logprob(token: &Token) -> Option<f32> {
    token.logprob.map(|logprob| logprob.max(LOWEST))
}

/// The likeliest tokens, and then the actual one if it is not among them.
fn candidates(token: &Token, count: u32) -> impl Iterator<Item = &Token> {
    let top = token.alternatives.iter().take(count as usize);
    let is_among = top.clone().any(|other| other.id == token.id);
    top.chain((!is_among).then_some(token))
}

/// Parallel lists. The first token of an echoed prompt has nulls.
#[derive(Default, Serialize, ToSchema)]
pub struct CompletionLogprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f64>>,
    #[schema(value_type = Vec<Value>)]
    top_logprobs: Vec<Option<Map<String, Value>>>,
    text_offset: Vec<usize>,
}

impl CompletionLogprobs {
    /// `offset` counts the characters of the tokens so far.
    pub fn new(tokens: Vec<Token>, count: u32, offset: &mut usize) -> Self {
        let mut lists = Self::default();
        for token in tokens {
            // All as f64, since lm-eval compares a token's value with these for equality.
            let own = logprob(&token).map(f64::from);
            let top = own.map(|own| {
                // Where tokens read the same, the actual one wins, and then the likeliest.
                let mut top = Map::new();
                for other in candidates(&token, count) {
                    top.entry(&other.text).or_insert(json!(logprob(other).map(f64::from)));
                }
                top.insert(token.text.clone(), json!(own));
                top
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
    bytes: Vec<u32>,
}

impl ChatLogprobs {
    pub fn new<'a>(tokens: impl Iterator<Item = &'a Token>, count: u32) -> Self {
        let describe = |token: &Token| TokenLogprob {
            token: token.text.clone(),
            logprob: logprob(token).unwrap_or(LOWEST),
            bytes: token.text.bytes().map(u32::from).collect(),
        };
        let entry = |token: &Token| ChatLogprob {
            token: describe(token),
            top_logprobs: token.alternatives.iter().take(count as usize).map(describe).collect(),
        };
        Self { content: tokens.map(entry).collect() }
    }
}

/// For each token but the first, its candidates by their ids.
pub type PromptLogprobs = Vec<Option<Map<String, Value>>>;

pub fn prompt_logprobs(sequence: &Sequence, count: u32) -> PromptLogprobs {
    let entry = |token: &Token| {
        let fields =
            json!({"logprob": logprob(token), "rank": token.rank, "decoded_token": token.text});
        (token.id.to_string(), fields)
    };
    let tokens = sequence.prompt_tokens();
    tokens
        .iter()
        .map(|token| token.logprob.map(|_| candidates(token, count).map(entry).collect()))
        .collect()
}
