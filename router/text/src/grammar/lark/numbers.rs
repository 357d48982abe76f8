//! Writes the Lark terminal for a set of numbers, in plain and in scientific notation.

use crate::grammar::schema::{Bound, Decimal, Numbers};
use serde_json::{Value, json};

const ANY_NUMBER: &str = r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/";
/// This regex and the next two have no sign. A regex can compare a number that has an exponent with
/// a bound only if a single digit precedes the point.
const NUMBER: &str =
    r"/(0|[1-9][0-9]*)(\.[0-9]+)?|[1-9](\.[0-9]{1,17})?[eE][+-]?([0-2]?[0-9])?[0-9]/";
const DIGITS: &str = "/0|[1-9][0-9]*/";
/// An integer's fraction is only zeros, or a model that wanted `2.5` would be led on to `2.5e1`.
const INTEGER: &str = r"/(0|[1-9][0-9]*)(\.0+)?|[1-9](\.0+)?[eE]\+?[0-9]{1,2}/";
/// Matches a number in scientific notation up to its exponent.
const MANTISSA: &str = r"/[1-9](\.[0-9]+)?[eE]/";
/// llguidance reads bounds as doubles, which round integers beyond this.
const LARGEST_EXACT: f64 = ((1_u64 << 53) - 1) as f64;

/// Returns a terminal for numbers without divisors. With `has_plain_integers`, an integer is only
/// digits.
pub fn terminal(numbers: &Numbers, has_plain_integers: bool) -> String {
    let Numbers { is_integer, lower, upper, .. } = numbers;
    let magnitude = match (is_integer, has_plain_integers) {
        (false, _) if lower.is_none() && upper.is_none() => return ANY_NUMBER.into(),
        (false, _) => NUMBER,
        (true, true) => DIGITS,
        (true, false) => INTEGER,
    };
    if let Some(constant) = numbers.constant() {
        let sign = if constant.is_zero() {
            r#""-"?"#
        } else if constant.is_negative {
            r#""-""#
        } else {
            ""
        };
        return format!("{sign} ({magnitude} & {})", equal_to(constant));
    }
    let [mirrored_lower, mirrored_upper] =
        [upper, lower].map(|bound| bound.as_ref().map(Bound::negated));
    let positive = within(magnitude, lower, upper);
    let negative =
        within(magnitude, &mirrored_lower, &mirrored_upper).map(|range| format!(r#""-" {range}"#));
    Vec::from_iter(positive.into_iter().chain(negative)).join(" | ")
}

/// Returns a rule fragment for numbers with divisors, which only llguidance's own schema compiler
/// can enforce.
pub fn multiples(numbers: &Numbers) -> String {
    let divisors = numbers.divisors.iter().map(|divisor| json!({"multipleOf": divisor.to_f64()}));
    let mut schema = json!({
        "type": if numbers.is_integer { "integer" } else { "number" },
        "allOf": Value::from_iter(divisors),
        "x-guidance": {"whitespace_flexible": false},
    });
    if let Some(Bound { value, is_exclusive }) = &numbers.lower {
        let keyword = if *is_exclusive { "exclusiveMinimum" } else { "minimum" };
        schema[keyword] = value.to_f64().max(-LARGEST_EXACT).into();
    }
    if let Some(Bound { value, is_exclusive }) = &numbers.upper {
        let keyword = if *is_exclusive { "exclusiveMaximum" } else { "maximum" };
        schema[keyword] = value.to_f64().min(LARGEST_EXACT).into();
    }
    format!("%json {schema}")
}

/// Matches the unsigned numbers between two bounds. Returns `None` if the upper bound excludes them
/// all.
fn within(magnitude: &str, lower: &Option<Bound>, upper: &Option<Bound>) -> Option<String> {
    let mut conditions = vec![magnitude.to_owned()];
    if let Some(Bound { value, is_exclusive }) =
        lower.as_ref().filter(|bound| !bound.value.is_negative)
    {
        conditions.extend((!value.is_zero()).then(|| at_least(value)));
        conditions.extend(is_exclusive.then(|| format!("~{}", equal_to(value))));
    }
    match upper {
        None => {}
        Some(Bound { value, .. }) if value.is_negative => return None,
        Some(Bound { value, is_exclusive: true }) if value.is_zero() => return None,
        Some(Bound { value, .. }) if value.is_zero() => conditions.push(equal_to(value)),
        Some(Bound { value, is_exclusive: true }) => {
            conditions.push(format!("~{}", at_least(value)))
        }
        Some(Bound { value, .. }) => {
            conditions.push(format!("(~{} | {})", at_least(value), equal_to(value)));
        }
    }
    Some(format!("({})", conditions.join(" & ")))
}

/// Matches the unsigned numbers that equal the magnitude of `value`.
fn equal_to(value: &Decimal) -> String {
    if value.is_zero() {
        return r"/0(\.0+)?/".into();
    }
    let digits = with_any_point(&value.digits);
    format!("({} & /[0.]*{digits}[0.]*([eE].*)?/)", with_exponent(value.exponent))
}

/// Matches the unsigned numbers from a positive `value` on: those with a greater power of ten, and
/// those with the same power whose digits are lexicographically no smaller.
fn at_least(value: &Decimal) -> String {
    let Decimal { digits, exponent, .. } = value;
    let mut starts = vec![with_any_point(digits)];
    for (index, digit) in digits.bytes().enumerate().filter(|(_, digit)| *digit < b'9') {
        starts.push(format!("{}[{}-9]", with_any_point(&digits[..index]), char::from(digit + 1)));
    }
    let same_power = format!("{} & /[0.]*({}).*/", with_exponent(*exponent), starts.join("|"));
    format!("({} | {same_power})", with_exponent_above(*exponent))
}

fn with_any_point(digits: &str) -> String {
    digits.chars().map(|digit| format!(r"{digit}\.?")).collect()
}

/// Matches the unsigned numbers whose first significant digit has this power of ten.
fn with_exponent(exponent: i32) -> String {
    match exponent {
        0 => format!(r"(/[1-9](\.[0-9]+)?/ | {MANTISSA} /[+-]?0+/)"),
        1.. => format!(r"(/[1-9][0-9]{{{exponent}}}(\.[0-9]+)?/ | {MANTISSA} /\+?0*{exponent}/)"),
        _ => format!(r"(/0\.0{{{}}}[1-9][0-9]*/ | {MANTISSA} /-0*{}/)", -exponent - 1, -exponent),
    }
}

/// Matches the unsigned numbers whose first significant digit has a greater power of ten.
fn with_exponent_above(exponent: i32) -> String {
    if exponent >= 0 {
        let exponents = format!(r"/\+?0*/ /{}/", naturals_from(exponent + 1));
        return format!(r"/[1-9][0-9]{{{},}}(\.[0-9]+)?/ | {MANTISSA} {exponents}", exponent + 1);
    }
    let small = format!(r"/0\.0{{{},}}[0-9]*/", -exponent - 1);
    let plain = format!(r"(/[0-9.]*[1-9][0-9.]*/ & ~{small})");
    format!("{plain} | {MANTISSA} (/[+-]?[0-9]+/ & ~/-0*({})/)", naturals_from(-exponent))
}

/// Returns a regex for the integers from a positive `least` on.
fn naturals_from(least: i32) -> String {
    let digits = least.to_string();
    let mut options = vec![format!("[1-9][0-9]{{{},}}", digits.len()), digits.clone()];
    for (index, digit) in digits.bytes().enumerate().filter(|(_, digit)| *digit < b'9') {
        let rest = digits.len() - index - 1;
        options.push(format!("{}[{}-9][0-9]{{{rest}}}", &digits[..index], char::from(digit + 1)));
    }
    options.join("|")
}
