//! Represents sets of numbers. Bounds are decimals, so that 64-bit integers stay exact.

use serde_json::Number;
use std::cmp::Ordering;

/// `d.ddd` times a power of ten.
#[derive(Clone, Default, Eq, PartialEq)]
pub struct Decimal {
    pub is_negative: bool,
    /// The digits have no zero at either end, so the number zero has none.
    pub digits: String,
    pub exponent: i32,
}

impl Decimal {
    pub fn of(number: &Number) -> Self {
        let text = match number.as_i128() {
            Some(integer) => format!("{integer:e}"),
            None => format!("{:e}", number.as_f64().unwrap_or_default()),
        };
        let (mantissa, exponent) = text.split_once('e').unwrap_or_default();
        let digits = mantissa.replace(['-', '.'], "").trim_end_matches('0').to_owned();
        let is_negative = mantissa.starts_with('-') && !digits.is_empty();
        Self { is_negative, digits, exponent: exponent.parse().unwrap_or_default() }
    }

    pub fn is_zero(&self) -> bool {
        self.digits.is_empty()
    }

    pub fn negated(&self) -> Self {
        Self { is_negative: !self.is_negative && !self.is_zero(), ..self.clone() }
    }

    pub fn to_f64(&self) -> f64 {
        let sign = if self.is_negative { "-" } else { "" };
        format!("{sign}0.{}0e{}", self.digits, self.exponent + 1).parse().unwrap_or_default()
    }

    /// Returns the power of ten of the last digit.
    fn scale(&self) -> i32 {
        self.exponent + 1 - self.digits.len() as i32
    }

    fn is_integer(&self) -> bool {
        self.scale() >= 0
    }

    /// Rounds down, and saturates at the limits of `i128`.
    fn floor(&self) -> i128 {
        let length = usize::try_from(self.exponent + 1).unwrap_or(0);
        let whole = format!("0{:0<length$.length$}", self.digits).parse().unwrap_or(i128::MAX);
        if self.is_negative { -whole - i128::from(!self.is_integer()) } else { whole }
    }

    fn is_multiple_of(&self, divisor: &Self) -> bool {
        let significand = |number: &Self| number.digits.parse::<u128>().unwrap_or(0);
        let dividend = significand(self);
        if dividend == 0 {
            return true;
        }
        let shift = self.scale() - divisor.scale();
        if shift < 0 {
            return false;
        }
        let modulus = significand(divisor);
        let mut remainder = dividend % modulus;
        for _ in 0..shift {
            remainder = remainder * 10 % modulus;
        }
        remainder == 0
    }
}

impl Ord for Decimal {
    fn cmp(&self, other: &Self) -> Ordering {
        let [magnitude, other_magnitude] =
            [self, other].map(|number| (!number.is_zero(), number.exponent, &number.digits));
        match (self.is_negative, other.is_negative) {
            (false, false) => magnitude.cmp(&other_magnitude),
            (true, true) => other_magnitude.cmp(&magnitude),
            (true, false) => Ordering::Less,
            (false, true) => Ordering::Greater,
        }
    }
}

impl PartialOrd for Decimal {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

#[derive(Clone, PartialEq)]
pub struct Bound {
    pub value: Decimal,
    pub is_exclusive: bool,
}

impl Bound {
    pub fn negated(&self) -> Self {
        Self { value: self.value.negated(), is_exclusive: self.is_exclusive }
    }

    /// Returns the greatest integer that this allows as an upper bound.
    fn greatest_integer(&self) -> i128 {
        self.value.floor() - i128::from(self.is_exclusive && self.value.is_integer())
    }
}

#[derive(Clone, Default, PartialEq)]
pub struct Numbers {
    pub is_integer: bool,
    pub lower: Option<Bound>,
    pub upper: Option<Bound>,
    /// The values of `multipleOf`, which are all positive.
    pub divisors: Vec<Decimal>,
}

impl Numbers {
    pub fn exactly(value: Decimal) -> Self {
        let bound = Some(Bound { value, is_exclusive: false });
        Self { lower: bound.clone(), upper: bound, ..Self::default() }
    }

    pub fn intersect(&mut self, other: &Self) {
        self.is_integer |= other.is_integer;
        let lower = self.lower.take().into_iter().chain(other.lower.clone());
        self.lower = lower.max_by_key(|bound| (bound.value.clone(), bound.is_exclusive));
        let upper = self.upper.take().into_iter().chain(other.upper.clone());
        self.upper = upper.min_by_key(|bound| (bound.value.clone(), !bound.is_exclusive));
        self.divisors.extend_from_slice(&other.divisors);
    }

    /// Returns the value of both bounds, if they are equal.
    pub fn constant(&self) -> Option<&Decimal> {
        let [lower, upper] = [self.lower.as_ref()?, self.upper.as_ref()?].map(|bound| &bound.value);
        (lower == upper).then_some(lower)
    }

    pub fn contains(&self, number: &Decimal) -> bool {
        let allows = |bound: &Option<Bound>, side: Ordering| {
            bound.as_ref().is_none_or(|bound| {
                number.cmp(&bound.value) == side || (*number == bound.value && !bound.is_exclusive)
            })
        };
        (number.is_integer() || !self.is_integer)
            && allows(&self.lower, Ordering::Greater)
            && allows(&self.upper, Ordering::Less)
            && self.divisors.iter().all(|divisor| number.is_multiple_of(divisor))
    }

    /// Returns whether the bounds exclude every number. llguidance decides whether a range contains
    /// a multiple of the divisors.
    pub fn is_empty(&self) -> bool {
        match (self.constant(), &self.lower, &self.upper) {
            (Some(constant), ..) => !self.contains(constant),
            (_, Some(lower), Some(upper)) => {
                let least_integer = lower.negated().greatest_integer().saturating_neg();
                lower.value > upper.value
                    || (self.is_integer && least_integer > upper.greatest_integer())
            }
            _ => false,
        }
    }
}
