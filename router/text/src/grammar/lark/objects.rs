//! Writes the Lark rules for an object whose keys may come in any order.
//!
//! llguidance's rules can carry a 64-bit parameter. Each listed key gets one bit of it, which is
//! set once the key has been written, so the grammar grows only linearly with the keys. Optional
//! keys that get no bit may repeat, as unlisted ones may. If even the required keys outnumber the
//! bits, they keep the schema's order among themselves.
//!
//! Structured output differs in two ways. An object without optional properties keeps the schema's
//! order, as OpenAI's strict schemas do. And unlisted keys come only after the required ones, or a
//! model that has not seen the schema would invent keys without end.

use super::notation::Notation;
use super::xml::XML_END;
use super::{Purpose, Writer};
use crate::grammar::schema::{Count, Object, Property, ValueId};
use crate::grammar::unenforceable;
use lorabay_types::Result;
use std::collections::BTreeMap;

const BITS: usize = 64;
/// Under `minProperties` or `maxProperties`, the bits from here on count the optional members.
const COUNTER_START: usize = 48;
const COUNTER_LIMIT: usize = (1 << (BITS - COUNTER_START)) - 1;
/// Each repeatable member is an item in a row of llguidance's parser, which allows 2,000.
const MAX_REPEATABLE_MEMBERS: usize = 512;

/// The rule fragments around and between an object's members. Each may be empty.
struct Punctuation {
    open: String,
    colon: String,
    comma: String,
    close: String,
}

/// The rule fragments for an object's members, each of which is a key and its value.
struct Members {
    required: Vec<String>,
    /// The optional members that have a bit.
    optional: Vec<String>,
    /// One rule for all other members.
    repeatable: Option<String>,
    /// The bounds on the number of members besides the required ones.
    count: Count,
}

impl Writer<'_> {
    /// Returns the body of an object's rule. `is_call` is whether the object holds a tool call's
    /// arguments.
    pub(super) fn object(&mut self, object: &Object, is_call: bool) -> Result<String> {
        let punctuation = self.object_punctuation(is_call);
        let (required, optional): (Vec<_>, Vec<_>) =
            object.properties.iter().partition(|property| property.is_required);
        let mut count = object.count.after(required.len());
        count.max = count.max.filter(|max| *max < COUNTER_LIMIT);
        let bits = if count == Count::default() { BITS } else { COUNTER_START };
        let (tracked, untracked) =
            optional.split_at(bits.saturating_sub(required.len()).min(optional.len()));

        let mut members = Members {
            required: self.listed_members(&required, &punctuation, is_call)?,
            optional: self.listed_members(tracked, &punctuation, is_call)?,
            repeatable: self.repeatable_member(untracked, object, &punctuation, is_call)?,
            count,
        };
        if members.repeatable.is_some() && count.min > 1 {
            self.refuse_if_strict("`minProperties` could be met by repeating a key")?;
            members.count.min = 1;
        }
        let is_output = self.purpose == Purpose::Output;
        let has_one_order =
            required.is_empty() || (required.len() == 1 && object.unlisted.is_empty());
        let body = if optional.is_empty() && (is_output || has_one_order) {
            let count = Count { min: members.count.min + required.len(), max: object.count.max };
            self.sequence(members.required, members.repeatable, count, &punctuation.comma)
        } else if required.len() > bits {
            self.required_in_order(members, &punctuation.comma)?
        } else {
            let start = self.any_order(&members, &punctuation, is_output && untracked.is_empty());
            return Ok(format!("{} {start}", punctuation.open));
        };
        Ok(format!("{} {body} {}", punctuation.open, punctuation.close))
    }

    fn refuse_if_strict(&self, reason: &str) -> Result<()> {
        if self.is_strict { Err(unenforceable(reason)) } else { Ok(()) }
    }

    fn object_punctuation(&mut self, is_call: bool) -> Punctuation {
        let regexes = match self.notation {
            Notation::Pythonic if is_call => ["", " = ", " , ", r" (?:, )?\)"],
            Notation::Xml if is_call => ["", "", "", XML_END],
            // A bare key may end with a space.
            Notation::Gemma if is_call => ["", ": ", " , ", r" \}"],
            Notation::Gemma => [r"\{ ", ": ", " , ", r" \}"],
            _ => [r"\{ ", " : ", " , ", r" \}"],
        };
        let [open, colon, comma, close] = regexes
            .map(|regex| if regex.is_empty() { String::new() } else { self.punctuation(regex) });
        Punctuation { open, colon, comma, close }
    }

    fn member_value(&mut self, id: ValueId, is_call: bool) -> Result<String> {
        if is_call && self.notation == Notation::Xml {
            self.xml_value(id)
        } else {
            Ok(self.value(id))
        }
    }

    fn listed_members(
        &mut self,
        properties: &[&Property],
        punctuation: &Punctuation,
        is_call: bool,
    ) -> Result<Vec<String>> {
        let mut members = Vec::new();
        for property in properties {
            let key = self.listed_key(&property.key, is_call)?;
            let value = self.member_value(property.value, is_call)?;
            members.push(format!("{} {} {value}", self.rules.lexeme(&key), punctuation.colon));
        }
        Ok(members)
    }

    /// Returns a rule for any member that is in `untracked` or has an unlisted key.
    fn repeatable_member(
        &mut self,
        untracked: &[&Property],
        object: &Object,
        punctuation: &Punctuation,
        is_call: bool,
    ) -> Result<Option<String>> {
        // Keys with the same values share a terminal, which keeps the parser's rows short.
        let mut keys_by_value = BTreeMap::<String, Vec<String>>::new();
        for property in untracked {
            let key = self.listed_key(&property.key, is_call)?;
            keys_by_value.entry(self.member_value(property.value, is_call)?).or_default().push(key);
        }
        for (keys, value) in &object.unlisted {
            let key = self.unlisted_key(keys, is_call);
            keys_by_value.entry(self.member_value(*value, is_call)?).or_default().push(key);
        }
        if keys_by_value.len() > MAX_REPEATABLE_MEMBERS {
            return Err(unenforceable(format!(
                "an object has optional properties of over {MAX_REPEATABLE_MEMBERS} different schemas"
            )));
        }
        let mut options = Vec::new();
        for (value, keys) in keys_by_value {
            options.push(format!(
                "{} {} {value}",
                self.rules.lexeme(&keys.join(" | ")),
                punctuation.colon
            ));
        }
        Ok((!options.is_empty()).then(|| self.rules.rule(&options.join(" | "))))
    }

    /// Returns a rule body with the required members in the schema's order, and any others around
    /// them.
    fn required_in_order(&mut self, members: Members, comma: &str) -> Result<String> {
        let Some(repeatable_rule) = members.repeatable else {
            return Ok(members.required.join(&format!(" {comma} ")));
        };
        if members.count != Count::default() {
            self.refuse_if_strict(
                "an object has too many required properties to count the others",
            )?;
        }
        let others = self.rules.rule(&format!("({comma} {repeatable_rule})*"));
        let required = members.required.join(&format!(" {others} {comma} "));
        Ok(format!("({repeatable_rule} {comma})* {required} {others}"))
    }

    /// Defines the rules for the members in any order and the closing bracket, and returns their
    /// entry point. With `has_repeatable_last`, repeatable members come only after the required
    /// ones.
    ///
    /// The entry point must be used exactly once, so objects share rules only through their
    /// [`ValueId`]. When a rule is referenced while llguidance is still compiling it, llguidance
    /// inserts an alias, and its `expand_shortcuts` asserts that an alias gets no argument but `_`.
    /// A recursive schema would reach a shared `first::0` in just that way. For the same reason,
    /// `member` tries `listed` first, and the references back to either pass only `_`.
    fn any_order(
        &mut self,
        members: &Members,
        punctuation: &Punctuation,
        has_repeatable_last: bool,
    ) -> String {
        let Punctuation { comma, close, .. } = punctuation;
        let Members { required, optional, repeatable, count } = members;
        let [first, member, listed, next, next_listed] =
            ["first", "member", "listed", "next", "next_listed"]
                .map(|prefix| self.rules.new_name(prefix));

        let counter = format!("[{COUNTER_START}:{BITS}]");
        let has_required = all_set(0, required.len());
        let has_room = count.max.map_or("true".into(), |max| format!("lt({counter}, {max})"));
        let may_close = match count.min {
            0 => has_required.clone(),
            min => format!("and({has_required}, ge({counter}, {min}))"),
        };
        let has_optional = all_set(required.len(), required.len() + optional.len());
        let may_list = format!("or(not({has_required}), and(not({has_optional}), {has_room}))");
        let may_repeat = match has_repeatable_last {
            true => format!("and({has_required}, {has_room})"),
            false => has_room.clone(),
        };
        let may_continue = match repeatable {
            Some(_) => format!("or({may_list}, {may_repeat})"),
            None => may_list.clone(),
        };

        let mut counted = |rule: &str| {
            if *count == Count::default() {
                return rule.to_owned();
            }
            let name = self.rules.new_name("counted");
            // Without a condition, llguidance would make the rule an alias and lose the increment.
            self.rules.define(
                &format!("{name}::_ "),
                &format!("{rule}::incr({counter}) %if ge({counter}, 0)"),
            );
            name
        };
        let after_optional = counted(&next);
        let mut listed_options = Vec::new();
        for (bit, rule_body) in required.iter().chain(optional).enumerate() {
            listed_options.push(match bit < required.len() {
                true => format!("{rule_body} {next}::set_bit({bit}) %if bit_clear({bit})"),
                false => format!(
                    "{rule_body} {after_optional}::set_bit({bit}) %if and(bit_clear({bit}), {has_room})"
                ),
            });
        }
        let mut member_options = vec![format!("{listed}::_")];
        if let Some(repeatable_rule) = repeatable {
            // A run of members is one step where possible, since closing takes time for each
            // earlier step.
            member_options.push(match count.max {
                Some(_) => format!("{repeatable_rule} {after_optional}::_ %if {may_repeat}"),
                None => format!(
                    "{repeatable_rule} ({comma} {repeatable_rule})* {}::_ %if {may_repeat}",
                    counted(&next_listed)
                ),
            });
        }

        let or_close = format!("| {close} %if {may_close}");
        for (name, body) in [
            (&first, format!("{member}::_ {or_close}")),
            (&member, member_options.join(" | ")),
            (&listed, listed_options.join(" | ")),
            (&next, format!("{comma} {member}::_ %if {may_continue} {or_close}")),
            (&next_listed, format!("{comma} {listed}::_ %if {may_list} {or_close}")),
        ] {
            self.rules.define(&format!("{name}::_ "), &body);
        }
        format!("{first}::0")
    }
}

/// Returns the condition that the bits from `start` up to `end` are set.
fn all_set(start: usize, end: usize) -> String {
    if start == end { "true".into() } else { format!("is_ones([{start}:{end}])") }
}
