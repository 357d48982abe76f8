//! Flags of LoRAX and vLLM that lorabay lacks. Tuning is accepted with a warning, and a request
//! for a missing feature is refused.

use anyhow::{Result, bail};
use clap::{Arg, ArgAction, ArgMatches};

const LORAX_TUNING: [&str; 24] = [
    "backend",
    "chunked-prefill",
    "compile",
    "compile-batch-size",
    "compile-max-batch-size",
    "compile-max-rank",
    "cuda-memory-fraction",
    "disable-custom-kernels",
    "disable-sgmv",
    "eager",
    "eager-prefill",
    "env",
    "master-addr",
    "master-port",
    "max-waiting-tokens",
    "memory-wiggle-room",
    "prefix-caching",
    "shard-uds-path",
    "speculation-max-batch-size",
    "trust-remote-code",
    "validation-workers",
    "waiting-served-ratio",
    "watermark-delta",
    "watermark-gamma",
];

const VLLM_TUNING: [&str; 16] = [
    "block-size",
    "disable-log-requests",
    "disable-log-stats",
    "enable-auto-tool-choice",
    "enable-chunked-prefill",
    "enable-lora",
    "enable-prefix-caching",
    "enforce-eager",
    "gpu-memory-utilization",
    "lora-dtype",
    "max-cpu-loras",
    "max-lora-rank",
    "max-loras",
    "max-num-batched-tokens",
    "max-num-seqs",
    "tool-call-parser",
];

const NO_QUANTISATION: &str = "weights are served unquantised, in float32, bfloat16 or float16";
const NO_TUNNEL: &str = "run the tunnel beside the server";
/// All but the last are LoRAX's.
const MISSING: [(&str, &str); 13] = [
    ("embedding-dim", "lorabay only generates text"),
    (
        "merge-adapter-weights",
        "base weights are never modified; --adapter-id alone gives the same answers",
    ),
    ("ngrok", NO_TUNNEL),
    ("ngrok-authtoken", NO_TUNNEL),
    ("ngrok-edge", NO_TUNNEL),
    ("predibase-api-token", "adapters come from folders, the Hub and S3"),
    ("quantize", NO_QUANTISATION),
    ("request-logger-url", "use --json-output or --otlp-endpoint"),
    ("sharded", "give the number of devices as --num-shard"),
    ("speculative-tokens", "there is no speculative decoding"),
    ("tokenizer-config-path", "give the template as --chat-template"),
    ("weights-cache-override", "give that folder as --model-id"),
    ("quantization", NO_QUANTISATION),
];

pub fn arguments() -> impl Iterator<Item = Arg> {
    let missing = MISSING.map(|(name, _)| name);
    let (lorax_missing, vllm_missing) = missing.split_at(MISSING.len() - 1);
    let lorax = LORAX_TUNING.iter().chain(lorax_missing).map(|name| match *name {
        "env" => argument(name).short('e'),
        _ => argument(name).env(name.to_uppercase().replace('-', "_")),
    });
    let vllm = VLLM_TUNING.iter().chain(vllm_missing).map(|name| argument(name));
    lorax.chain(vllm).collect::<Vec<_>>().into_iter()
}

/// A switch and a flag with a value alike.
fn argument(name: &'static str) -> Arg {
    Arg::new(name)
        .long(name)
        .num_args(0..=1)
        // What follows one of vLLM's switches may be the model.
        .require_equals(
            ["disable-", "enable-", "enforce-", "trust-"].iter().any(|verb| name.starts_with(verb)),
        )
        .default_missing_value("true")
        .action(ArgAction::Append)
        .hide(true)
}

pub fn check(matches: &ArgMatches) -> Result<()> {
    // LoRAX's `--sharded` alone takes every GPU. Beside a count it says nothing new.
    let has_shards = matches.get_one::<usize>("num_shard").is_some_and(|count| *count > 1);
    for (name, reason) in MISSING.iter().filter(|(name, _)| !(*name == "sharded" && has_shards)) {
        let mut values = matches.get_many::<String>(name).into_iter().flatten();
        if values.any(|value| !["", "0", "false"].contains(&&*value.to_lowercase())) {
            bail!("--{name} is not supported: {reason}");
        }
    }
    for name in LORAX_TUNING.iter().chain(&VLLM_TUNING).filter(|name| matches.contains_id(name)) {
        tracing::warn!("--{name} is not needed, and has no effect");
    }
    Ok(())
}
