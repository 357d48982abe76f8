//! The days by which usage is kept.

use jiff::ToSpan;
use jiff::civil::{Date, date};
use lorabay_types::unix_time;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use std::fmt;

const SECONDS_PER_DAY: u64 = 24 * 60 * 60;

/// A day in UTC, which is written as `2027-01-31`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Day(Date);

impl Day {
    pub fn today() -> Self {
        let days = (unix_time().as_secs() / SECONDS_PER_DAY).cast_signed();
        Self(date(1970, 1, 1).saturating_add(days.days()))
    }

    /// Accepts only a plain date. jiff would also take a timestamp, and drop its time.
    pub fn parse(text: &str) -> Option<Self> {
        let day = Self(text.parse().ok()?);
        (day.0.year() >= 0 && day.to_string() == text).then_some(day)
    }

    pub(super) fn next(self) -> Self {
        Self(self.0.saturating_add(1.day()))
    }

    /// Returns its month, as `2027-01`.
    pub(super) fn month(self) -> String {
        self.0.strftime("%Y-%m").to_string()
    }

    /// Returns the months from this day's to that of `last`.
    pub(super) fn months_until(self, last: Self) -> impl Iterator<Item = String> {
        let firsts = self.0.first_of_month().series(1.month());
        firsts.take_while(move |first| *first <= last.0).map(|first| Self(first).month())
    }
}

impl fmt::Display for Day {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

impl Serialize for Day {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Day {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::parse(&String::deserialize(deserializer)?)
            .ok_or_else(|| de::Error::custom("expected a day in the form 2027-01-31"))
    }
}

/// The days from `start` to `end`, both included. A missing bound leaves that side open.
#[derive(Clone, Copy, Default)]
pub struct DayRange {
    pub start: Option<Day>,
    pub end: Option<Day>,
}

impl DayRange {
    pub(super) fn contains(&self, day: Day) -> bool {
        self.start.is_none_or(|start| start <= day) && self.end.is_none_or(|end| day <= end)
    }
}
