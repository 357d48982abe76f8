//! Parses the kinds of value that flags take.

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use clap::builder::RangedU64ValueParser;
use std::time::Duration;

/// Returns a parser for whole numbers from 1 to `max`.
pub fn count(max: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=max)
}

/// Parses a size such as `2MiB`.
pub fn byte_count(text: &str) -> Result<usize> {
    let size: ByteSize = text.parse().map_err(anyhow::Error::msg)?;
    Ok(size.as_u64().try_into()?)
}

pub fn fraction_below_one(text: &str) -> Result<f64> {
    let value = text.parse()?;
    ensure!((0.0..1.0).contains(&value), "it must be at least 0 and below 1");
    Ok(value)
}

pub fn positive_fraction(text: &str) -> Result<f64> {
    let value = text.parse()?;
    ensure!(value > 0.0 && value <= 1.0, "it must be above 0 and at most 1");
    Ok(value)
}

pub fn seconds(text: &str) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}

/// Parses a timeout of at least a second, since timeouts are checked only a few times a second.
pub fn timeout(text: &str) -> Result<Duration> {
    let timeout = seconds(text)?;
    ensure!(timeout.as_secs() >= 1, "it must be at least 1");
    Ok(timeout)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TokenCount {
    Auto,
    Fixed(usize),
}

/// Parses a length as vLLM does: `8k` is 8,000, `8K` is 8,192, and `auto` or -1 is the default.
pub fn token_count(text: &str) -> Result<TokenCount> {
    if ["auto", "-1"].contains(&text) {
        return Ok(TokenCount::Auto);
    }
    let unit = match text.chars().last() {
        Some('k') => Some(1e3),
        Some('K') => Some(1024.0),
        Some('m') => Some(1e6),
        Some('M') => Some(1024.0 * 1024.0),
        _ => None,
    };
    let count = match unit {
        Some(unit) => {
            let number: f64 = text[..text.len() - 1].parse()?;
            (number * unit).round() as usize
        }
        None => text.parse()?,
    };
    ensure!((1..=1 << 30).contains(&count), "it must be from 1 to {}", 1 << 30);
    Ok(TokenCount::Fixed(count))
}

#[test]
fn lengths_are_parsed_as_in_vllm() {
    let lengths = [("8k", 8000), ("8K", 8192), ("25.6k", 25_600), ("1M", 1 << 20), ("100", 100)];
    for (text, count) in lengths {
        assert_eq!(token_count(text).unwrap(), TokenCount::Fixed(count));
    }
    for text in ["auto", "-1"] {
        assert_eq!(token_count(text).unwrap(), TokenCount::Auto);
    }
    for text in ["0", "-2k", "1.5", "k", "nank"] {
        assert!(token_count(text).is_err(), "{text}");
    }
}
