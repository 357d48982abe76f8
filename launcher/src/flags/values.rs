//! How the values of flags are written.

use anyhow::{Result, bail, ensure};
use clap::builder::RangedU64ValueParser;
use lorabay_engine::LogprobsMode;
use std::path::Path;
use std::time::Duration;

pub fn count(max: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=max)
}

pub fn fraction(text: &str) -> Result<f64> {
    let value = text.parse()?;
    ensure!((0.0..1.0).contains(&value), "it must be at least 0 and below 1");
    Ok(value)
}

pub fn seconds(text: &str) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}

pub fn speculative_tokens(text: &str) -> Result<usize> {
    let count = match &*text.to_lowercase() {
        "auto" => 16,
        "" | "false" => 0,
        number => number.parse()?,
    };
    ensure!(count <= 256, "it must be auto, or from 0 to 256");
    Ok(count)
}

pub fn logprobs_mode(text: &str) -> Result<LogprobsMode> {
    Ok(match text {
        "auto" => LogprobsMode::Auto,
        "raw_logprobs" => LogprobsMode::Raw,
        "processed_logprobs" => LogprobsMode::Processed,
        _ => bail!("it must be auto, raw_logprobs or processed_logprobs"),
    })
}

/// As in vLLM: `8k` is 8,000 and `8K` is 8,192, and `auto` or -1 leaves the default.
#[derive(Clone, Copy)]
pub struct Tokens(pub Option<usize>);

pub fn tokens(text: &str) -> Result<Tokens> {
    if ["auto", "-1"].contains(&text) {
        return Ok(Tokens(None));
    }
    let units = [('k', 1e3), ('K', 1024.0), ('m', 1e6), ('M', 1024.0 * 1024.0)];
    let scaled = units.iter().find_map(|(unit, size)| Some((text.strip_suffix(*unit)?, size)));
    let count = match scaled {
        Some((number, size)) => (number.parse::<f64>()? * size).round() as usize,
        None => text.parse()?,
    };
    ensure!((1..=1 << 30).contains(&count), "it must be from 1 to {}", 1 << 30);
    Ok(Tokens(Some(count)))
}

/// The shard reads a directory's file, with the checks that it has for a model's.
pub fn generation_config(text: &str) -> Result<String> {
    let has_file = Path::new(text).join("generation_config.json").is_file();
    ensure!(
        ["auto", "vllm"].contains(&text) || has_file,
        "it is not auto, vllm or a directory with a generation_config.json"
    );
    Ok(text.into())
}

/// A share of something, which may be all of it.
pub fn share(text: &str) -> Result<f64> {
    let value = text.parse()?;
    ensure!(value > 0.0 && value <= 1.0, "it must be above 0 and at most 1");
    Ok(value)
}

#[test]
fn lengths_are_read_as_vllm_reads_them() {
    let read = |text| tokens(text).ok().map(|tokens| tokens.0.unwrap_or(0));
    let texts = ["8k", "8K", "25.6k", "1M", "100", "auto", "-1"];
    assert_eq!(texts.map(read), [8000, 8192, 25_600, 1 << 20, 100, 0, 0].map(Some));
    assert_eq!(["0", "-2k", "1.5", "k", "nank"].map(read), [None; 5]);
}
