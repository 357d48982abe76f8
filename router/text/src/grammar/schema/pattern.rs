//! Represents sets of strings, and the regexes that describe them.

use super::Count;
use crate::grammar::escapes::{Quoting, regex};
use llguidance::derivre::{Regex, RegexAst, RegexBuilder};
use regex_syntax::hir::{Dot, Hir, HirKind, Look, Repetition};
use std::sync::{Arc, Mutex, PoisonError};

/// Bounds the work of deciding whether a set of strings is empty. A set that takes more counts as
/// not empty.
const EMPTINESS_FUEL: u64 = 10_000;

/// A regex without assertions, which must match a whole string.
#[derive(Clone)]
pub struct Pattern {
    hir: Arc<Hir>,
    /// The regex is compiled once, at the first match, since a response may have thousands of
    /// strings.
    compiled: Arc<Mutex<Option<Regex>>>,
}

impl Pattern {
    fn new(hir: Hir) -> Self {
        Self { hir: hir.into(), compiled: Arc::default() }
    }

    /// Parses a regex. As in JSON Schema, it may match anywhere unless it has anchors.
    pub fn parse(regex: &str) -> Result<Self, String> {
        // In ECMAScript, `\d` and `\w` match only ASCII.
        let parsed = regex_syntax::parse(&llguidance::regex_to_lark(regex, "dw"));
        let parsed = parsed.map_err(|error| error.to_string())?;
        let whole = extend_to(Look::End, &extend_to(Look::Start, &parsed));
        if !whole.properties().look_set().is_empty() {
            return Err(format!("the regex {regex:?} has a word boundary or an anchor within it"));
        }
        Ok(Self::new(whole))
    }

    pub fn any() -> Self {
        Self::new(any_text())
    }

    pub fn one_of<'a>(texts: impl IntoIterator<Item = &'a str>) -> Self {
        let literals = texts.into_iter().map(|text| Hir::literal(text.as_bytes()));
        Self::new(Hir::alternation(literals.collect()))
    }

    /// Returns a regex for the text between the quotes of a matching string.
    pub fn regex(&self, quoting: Quoting) -> String {
        regex(&self.hir, quoting)
    }

    pub fn matches(&self, text: &str) -> bool {
        let mut compiled = self.compiled.lock().unwrap_or_else(PoisonError::into_inner);
        if compiled.is_none() {
            *compiled = Regex::new(&self.regex(Quoting::Raw)).ok();
        }
        compiled.as_mut().is_some_and(|regex| regex.is_match(text))
    }
}

fn any_text() -> Hir {
    let sub = Box::new(Hir::dot(Dot::AnyChar));
    Hir::repetition(Repetition { min: 0, max: None, greedy: true, sub })
}

/// Makes a regex reach one end of the string. An anchor there is dropped, and where there is none,
/// any text may stand.
fn extend_to(end: Look, regex: &Hir) -> Hir {
    let is_anchored = regex.properties().look_set().contains(end);
    match regex.kind() {
        HirKind::Look(_) if is_anchored => Hir::empty(),
        HirKind::Capture(group) if is_anchored => extend_to(end, &group.sub),
        HirKind::Alternation(branches) if is_anchored => {
            Hir::alternation(branches.iter().map(|branch| extend_to(end, branch)).collect())
        }
        HirKind::Concat(parts) if is_anchored => {
            let mut parts = parts.clone();
            let outermost = if end == Look::Start { 0 } else { parts.len() - 1 };
            parts[outermost] = extend_to(end, &parts[outermost]);
            Hir::concat(parts)
        }
        _ if end == Look::Start => Hir::concat(vec![any_text(), regex.clone()]),
        _ => Hir::concat(vec![regex.clone(), any_text()]),
    }
}

#[derive(Clone, Default)]
pub struct Strings {
    /// The bounds on the length in characters.
    pub length: Count,
    /// A string matches all of these, and none of `excluded`.
    pub patterns: Vec<Pattern>,
    pub excluded: Vec<Pattern>,
}

impl Strings {
    pub fn intersect(&mut self, other: &Self) {
        self.length = self.length.and(other.length);
        self.patterns.extend_from_slice(&other.patterns);
        self.excluded.extend_from_slice(&other.excluded);
    }

    pub fn is_any(&self) -> bool {
        self.length == Count::default() && self.patterns.is_empty() && self.excluded.is_empty()
    }

    pub fn contains(&self, text: &str) -> bool {
        self.length.contains(text.chars().count())
            && self.patterns.iter().all(|pattern| pattern.matches(text))
            && !self.excluded.iter().any(|pattern| pattern.matches(text))
    }

    pub fn is_empty(&self) -> bool {
        if self.length.is_empty() || self.is_any() {
            return self.length.is_empty();
        }
        let ast = |pattern: &Pattern| RegexAst::Regex(pattern.regex(Quoting::Raw));
        let [min, max] = [self.length.min, self.length.max.unwrap_or(usize::MAX)]
            .map(|bound| u32::try_from(bound).unwrap_or(u32::MAX));
        let mut parts =
            vec![RegexAst::Repeat(Box::new(RegexAst::Regex("(?s:.)".into())), min, max)];
        parts.extend(self.patterns.iter().map(ast));
        parts.extend(self.excluded.iter().map(|pattern| RegexAst::Not(Box::new(ast(pattern)))));
        let mut builder = RegexBuilder::new();
        let all = builder.mk(&RegexAst::And(parts));
        let regex = all.and_then(|all| builder.into_regex_limited(all, EMPTINESS_FUEL));
        regex.is_ok_and(|mut regex| regex.always_empty())
    }
}
