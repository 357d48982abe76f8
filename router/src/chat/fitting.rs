//! Fits messages to a template, so that each reaches the prompt. Templates drop or refuse what they
//! were not written for, each in its own way, so this tries rewrites on the template itself.

use super::calls::Syntax;
use super::message::Message;
use super::rewrites::REWRITES;
use super::template::{Rendering, failed};
use crate::error::{Kind, Result};
use minijinja::ErrorKind;
use std::collections::HashSet;

/// Stands before a number in place of a text. No filter changes digits.
const MARK: &str = "730519284606";
const DIGITS: usize = 8;

/// Returns the messages with no more rewrites than the template needs. Most need none.
pub fn fit(
    messages: Vec<Message>,
    syntax: &Syntax,
    render: impl Fn(&[Message]) -> Rendering,
) -> Result<Vec<Message>> {
    let rewrite = |messages, chosen: &[bool]| {
        let rewrites = REWRITES.iter().zip(chosen).filter(|(_, is_chosen)| **is_chosen);
        rewrites.fold(messages, |messages, (rewrite, _)| rewrite(messages, syntax))
    };
    let (marked, owners) = mark(messages.clone());
    let first_lost = |chosen: &[bool]| -> std::result::Result<_, minijinja::Error> {
        let text = render(&rewrite(marked.clone(), chosen))?;
        let numbers = text.split(MARK).filter_map(|rest| rest.get(..DIGITS)?.parse().ok());
        let shown: HashSet<usize> = numbers.collect();
        Ok((0..owners.len()).find(|number| !shown.contains(number)).map(|number| owners[number]))
    };
    let problem = match first_lost(&[]) {
        Ok(None) => return Ok(messages),
        Ok(Some(index)) => {
            Kind::Invalid.error(format!("the chat template leaves out messages[{index}]"))
        }
        Err(error) if error.kind() == ErrorKind::OutOfFuel => return Err(failed(error)),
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

/// Numbers each text and each call. Also returns the index of each number's message.
fn mark(mut messages: Vec<Message>) -> (Vec<Message>, Vec<usize>) {
    let mut owners = Vec::new();
    for (index, message) in messages.iter_mut().enumerate() {
        let mut next = || {
            owners.push(index);
            format!("{MARK}{:0DIGITS$}", owners.len() - 1)
        };
        // Blanks are not worth a rewrite, but even an empty result says that its call has ended.
        if !message.text().trim().is_empty() || message.role() == "tool" {
            message.set("content", next());
        }
        for function in message.calls_mut().filter_map(|call| call.get_mut("function")) {
            function["name"] = next().into();
        }
    }
    (messages, owners)
}
