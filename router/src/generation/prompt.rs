//! From a prompt in any form to its tokens.

use super::checks;
use crate::chat::{CallReader, Conversation};
use crate::error::{Kind, Result, require};
use crate::grammar::Grammar;
use crate::text::Vocabulary;

pub enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
    Chat(Box<Conversation>),
}

#[derive(Clone, Copy)]
pub struct Encoding {
    pub add_special_tokens: bool,
    /// Keeps only this many of the last tokens.
    pub truncate: Option<usize>,
}

pub struct Encoded {
    pub ids: Vec<u32>,
    /// The text that the ids stand for, if there was one and all of it was kept.
    pub text: Option<String>,
}

impl Prompt {
    pub(super) fn must_call(&self) -> bool {
        matches!(self, Self::Chat(chat) if chat.tools.as_ref().is_some_and(|tools| tools.must_call))
    }

    /// Slow for a long text.
    pub fn encode(self, encoding: Encoding, vocabulary: &Vocabulary) -> Result<Encoded> {
        let (mut ids, text) = match self {
            Prompt::Tokens(ids) => (ids, None),
            Prompt::Chat(conversation) => {
                let (text, _) = conversation.render(&vocabulary.templates)?;
                return Prompt::Text(text).encode(encoding, vocabulary);
            }
            Prompt::Text(text) => {
                let tokens = vocabulary.tokenizer.encode_fast(&*text, encoding.add_special_tokens);
                let failed =
                    |error| Kind::Invalid.error(format!("cannot tokenize the prompt: {error}"));
                (tokens.map_err(failed)?.get_ids().to_vec(), Some(text))
            }
        };
        let excess = encoding.truncate.map_or(0, |kept| ids.len().saturating_sub(kept));
        ids.drain(..excess);
        Ok(Encoded { ids, text: text.filter(|_| excess == 0) })
    }
}

/// A conversation's tools also change the grammar, and bring a reader for their calls.
pub(super) fn encode_all(
    prompts: Vec<Prompt>,
    encoding: Encoding,
    mut grammar: Option<Grammar>,
    vocabulary: &Vocabulary,
) -> Result<(Vec<Encoded>, Option<Grammar>, Option<CallReader>)> {
    let (mut all, mut calls) = (Vec::new(), None);
    for mut prompt in prompts {
        if let Prompt::Chat(conversation) = prompt {
            let (text, syntax) = conversation.render(&vocabulary.templates)?;
            if let Some(tools) = conversation.tools {
                (grammar, calls) = tools.constrain(syntax, grammar)?;
            }
            prompt = Prompt::Text(text);
        }
        let encoded = prompt.encode(encoding, vocabulary)?;
        require!(!encoded.ids.is_empty(), "the prompt is empty");
        checks::within(vocabulary, "the prompt", &encoded.ids)?;
        all.push(encoded);
    }
    Ok((all, grammar, calls))
}
