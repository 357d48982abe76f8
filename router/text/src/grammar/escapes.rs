//! Converts a regex over characters into one over their spellings in a quoted string, escapes
//! included.

use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, Hir, HirKind};

#[derive(Clone, Copy, PartialEq)]
pub enum Quoting {
    /// Text without escapes.
    Raw,
    Json,
    /// A Python string in single quotes.
    Python,
}

type Range = (u32, u32);

/// No encoder escapes these characters. Their single spelling lets a grammar force a key or a
/// constant.
const PLAIN: [(char, char); 6] =
    [(' ', ' '), (',', '.'), ('0', ':'), ('A', 'Z'), ('_', '_'), ('a', 'z')];
/// Each character, and what stands for it after a backslash.
const SHORT_ESCAPES: [(char, char); 9] = [
    ('"', '"'),
    ('\\', '\\'),
    ('/', '/'),
    ('\x08', 'b'),
    ('\x0c', 'f'),
    ('\n', 'n'),
    ('\r', 'r'),
    ('\t', 't'),
    ('\'', '\''),
];
const ANY: (char, char) = ('\0', char::MAX);

/// Matches the spellings of the strings that `hir` matches. `hir` must have no assertions.
pub fn regex(hir: &Hir, quoting: Quoting) -> String {
    let parts = |parts: &[Hir]| Vec::from_iter(parts.iter().map(|part| regex(part, quoting)));
    match hir.kind() {
        HirKind::Empty | HirKind::Look(_) => "(?:)".into(),
        HirKind::Literal(bytes) => text(&String::from_utf8_lossy(&bytes.0), quoting),
        HirKind::Class(Class::Unicode(characters)) => one_of(characters, &PLAIN, quoting),
        HirKind::Class(Class::Bytes(bytes)) => {
            one_of(&bytes.to_unicode_class().unwrap_or_else(ClassUnicode::empty), &PLAIN, quoting)
        }
        HirKind::Repetition(repeated) => {
            let max = repeated.max.map(|max| max.to_string()).unwrap_or_default();
            format!("(?:{}){{{},{max}}}", regex(&repeated.sub, quoting), repeated.min)
        }
        HirKind::Capture(group) => regex(&group.sub, quoting),
        HirKind::Concat(hirs) => parts(hirs).concat(),
        HirKind::Alternation(hirs) => either(parts(hirs)),
    }
}

/// Matches the spellings of one text.
pub fn text(text: &str, quoting: Quoting) -> String {
    let spell = |character: char| match character.is_ascii_alphanumeric() {
        true => character.to_string(),
        false => one_of(&class(&[(character, character)]), &PLAIN, quoting),
    };
    if text.is_empty() { "(?:)".into() } else { text.chars().map(spell).collect() }
}

/// Matches every spelling of any character, even the escape of a letter.
pub fn any_character(quoting: Quoting) -> String {
    one_of(&class(&[ANY]), &[], quoting)
}

/// Matches the spellings of these characters, without escapes for those in `plain`.
fn one_of(characters: &ClassUnicode, plain: &[(char, char)], quoting: Quoting) -> String {
    let quote = match quoting {
        Quoting::Raw => return raw(characters),
        Quoting::Json => '"',
        Quoting::Python => '\'',
    };
    let mut unescaped = characters.clone();
    unescaped.difference(&class(&[('\0', '\x1f'), ('\\', '\\'), (quote, quote)]));
    let mut escaped = characters.clone();
    escaped.difference(&class(plain));

    let mut options = Vec::from_iter((!unescaped.ranges().is_empty()).then(|| raw(&unescaped)));
    let escapes = escapes(&escaped, quoting);
    if !escapes.is_empty() {
        options.push(format!(r"\\{}", either(escapes)));
    }
    if options.is_empty() { raw(characters) } else { either(options) }
}

/// Returns the regexes for what may follow a backslash to spell one of these characters.
fn escapes(characters: &ClassUnicode, quoting: Quoting) -> Vec<String> {
    let within = |(low, high): Range| {
        let ranges = characters
            .iter()
            .map(move |range| (low.max(range.start().into()), high.min(range.end().into())));
        ranges.filter(|(low, high)| low <= high)
    };
    let mut options = Vec::new();
    for (character, letter) in SHORT_ESCAPES {
        let is_known = character != '\'' || quoting == Quoting::Python;
        if is_known && within((character.into(), character.into())).next().is_some() {
            options.push(raw(&class(&[(letter, letter)])));
        }
    }
    if quoting == Quoting::Python {
        options.extend(within((0, 0xff)).map(|range| format!("x{}", hex(range, 2))));
    }
    let mut units: Vec<_> =
        within((0, 0xd7ff)).chain(within((0xe000, 0xffff))).map(|range| hex(range, 4)).collect();
    for (low, high) in within((0x1_0000, char::MAX.into())) {
        for (first, second) in split((low - 0x1_0000, high - 0x1_0000), 0x400) {
            let surrogate = |base: u32, (low, high): Range| hex((base + low, base + high), 4);
            units.push(format!(r"{}\\u{}", surrogate(0xd800, first), surrogate(0xdc00, second)));
        }
    }
    if !units.is_empty() {
        options.push(format!("u{}", either(units)));
    }
    options
}

/// Matches the numbers of a range in `length` hexadecimal digits of either case.
fn hex(range: Range, length: u32) -> String {
    let Some(rest_length) = length.checked_sub(1) else { return String::new() };
    let options = split(range, 16_u32.pow(rest_length)).into_iter().map(|((low, high), rest)| {
        let digits = (low..=high).map(|digit| {
            if digit < 10 { digit.to_string() } else { format!("{digit:x}{digit:X}") }
        });
        format!("[{}]{}", String::from_iter(digits), hex(rest, rest_length))
    });
    either(options.collect())
}

/// Covers a range with pairs of ranges: of the quotient by `unit`, and of the remainder.
fn split((low, high): Range, unit: u32) -> Vec<(Range, Range)> {
    let first = low / unit;
    let last = high / unit;
    if first == last {
        return vec![((first, first), (low % unit, high % unit))];
    }
    let whole = low.div_ceil(unit)..(high + 1) / unit;
    let parts = [
        (first < whole.start).then_some(((first, first), (low % unit, unit - 1))),
        (!whole.is_empty()).then_some(((whole.start, whole.end - 1), (0, unit - 1))),
        (last >= whole.end).then_some(((last, last), (0, high % unit))),
    ];
    parts.into_iter().flatten().collect()
}

fn class(ranges: &[(char, char)]) -> ClassUnicode {
    ClassUnicode::new(ranges.iter().map(|(start, end)| ClassUnicodeRange::new(*start, *end)))
}

/// Matches these characters without any escapes.
fn raw(characters: &ClassUnicode) -> String {
    if characters.ranges().is_empty() {
        return r"[^\s\S]".into();
    }
    let range = |range: &ClassUnicodeRange| match [range.start(), range.end()].map(u32::from) {
        [start, end] if start == end => format!(r"\x{{{start:x}}}"),
        [start, end] => format!(r"\x{{{start:x}}}-\x{{{end:x}}}"),
    };
    format!("[{}]", String::from_iter(characters.iter().map(range)))
}

fn either(options: Vec<String>) -> String {
    if options.len() == 1 { options.concat() } else { format!("(?:{})", options.join("|")) }
}
