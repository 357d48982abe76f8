//! Fits messages to a template, so that each reaches the prompt. Templates drop or refuse what they
//! were not written for, each in its own way, so this tries rewrites on the template itself.

use super::message::ChatMessage;
use super::rewrites::REWRITES;
use super::template::{Rendering, failed};
use super::tool_calls::ToolCallSyntax;
use lorabay_types::{ErrorKind, Result};
use std::collections::HashMap;

/// Stands before a number in place of a text. No filter changes digits.
const MARK: &str = "730519284606";
const DIGITS: usize = 8;

/// Returns the messages with no more rewrites than the template needs. Most need none.
pub fn fit(
    messages: Vec<ChatMessage>,
    syntax: &ToolCallSyntax,
    render: impl Fn(&[ChatMessage]) -> Rendering,
) -> Result<Vec<ChatMessage>> {
    let rewrite = |messages, chosen: &[bool]| {
        let rewrites = REWRITES.iter().zip(chosen).filter(|(_, is_chosen)| **is_chosen);
        rewrites.fold(messages, |messages, (rewrite, _)| rewrite(messages, syntax))
    };
    let (marked, owners) = mark(messages.clone());
    let first_lost = |chosen: &[bool]| -> std::result::Result<_, minijinja::Error> {
        let text = render(&rewrite(marked.clone(), chosen))?;
        let numbers = text.split(MARK).filter_map(|rest| rest.get(..DIGITS)?.parse().ok());
        let places: HashMap<usize, usize> = numbers.zip(0..).collect();
        let is_lost = |(number, owner): &(usize, &Owner)| {
            let result = owner.result.and_then(|result| places.get(&result));
            places.get(number).is_none_or(|place| result.is_some_and(|result| result < place))
        };
        Ok(owners.iter().enumerate().find(is_lost).map(|(_, owner)| owner.index))
    };
    let problem = match first_lost(&[]) {
        Ok(None) => return Ok(messages),
        Ok(Some(index)) => ErrorKind::InvalidRequest
            .error(format!("the chat template leaves out messages[{index}]")),
        Err(error) if error.kind() == minijinja::ErrorKind::OutOfFuel => return Err(failed(error)),
        Err(error) => failed(error),
    };
    let fits = |chosen: &[bool]| matches!(first_lost(chosen), Ok(None));
    // The mildest that do together, and then without each that is not needed.
    let mut chosen =
        (1..=REWRITES.len()).map(|count| vec![true; count]).find(|all| fits(all)).ok_or(problem)?;
    for index in (0..chosen.len() - 1).rev() {
        chosen[index] = false;
        chosen[index] = !fits(&chosen);
    }
    Ok(rewrite(messages, &chosen))
}

/// What a number stands for.
struct Owner {
    /// Of its message.
    index: usize,
    /// For a text beside calls, the number of their first result. Shown after that, the text would
    /// pass for the answer to it.
    result: Option<usize>,
}

/// Numbers each text and each call.
fn mark(mut messages: Vec<ChatMessage>) -> (Vec<ChatMessage>, Vec<Owner>) {
    let (mut owners, mut beside_calls) = (Vec::<Owner>::new(), None::<usize>);
    for (index, message) in messages.iter_mut().enumerate() {
        let (first, is_result) = (owners.len(), message.role() == "tool");
        if let Some(text) = beside_calls.filter(|_| is_result) {
            owners[text].result = Some(first);
        }
        let mut next = || {
            owners.push(Owner { index, result: None });
            format!("{MARK}{:0DIGITS$}", owners.len() - 1)
        };
        // Blanks are not worth a rewrite, but even an empty result says that its call has ended.
        let has_text = !message.text().trim().is_empty() || is_result;
        if has_text {
            message.set("content", next());
        }
        for function in message.calls_mut().filter_map(|call| call.get_mut("function")) {
            function["name"] = next().into();
        }
        beside_calls = (has_text && message.has_calls()).then_some(first);
    }
    (messages, owners)
}
