//! Handles the flags of LoRAX and vLLM that lorabay lacks. A flag that changes no response is
//! accepted with a warning, and a request for a missing feature is refused.

use anyhow::{Result, ensure};
use clap::{Arg, ArgAction, ArgMatches};
use std::ffi::OsString;

/// Lists flags that are ignored for the same reason.
struct IgnoredFlags {
    reason: &'static str,
    lorax: &'static [&'static str],
    vllm: &'static [&'static str],
}

const IGNORED: [IgnoredFlags; 9] = [
    IgnoredFlags {
        reason: "lorabay chooses its own kernels and graphs",
        lorax: &[
            "backend",
            "compile",
            "compile-batch-size",
            "compile-max-batch-size",
            "compile-max-rank",
            "disable-custom-kernels",
            "disable-sgmv",
            "eager",
        ],
        vllm: &["disable-custom-all-reduce", "enforce-eager", "guided-decoding-backend"],
    },
    IgnoredFlags {
        reason: "prompts are always chunked and cached, in steps of --max-batch-prefill-tokens",
        lorax: &[
            "chunked-prefill",
            "eager-prefill",
            "max-waiting-tokens",
            "prefix-caching",
            "speculation-max-batch-size",
            "waiting-served-ratio",
        ],
        vllm: &[
            "enable-chunked-prefill",
            "enable-prefix-caching",
            "max-num-batched-tokens",
            "max-num-seqs",
            "no-enable-chunked-prefill",
        ],
    },
    IgnoredFlags {
        reason: "the KV cache takes the memory that is left, or --max-batch-total-tokens",
        lorax: &["memory-wiggle-room"],
        vllm: &["block-size", "swap-space"],
    },
    IgnoredFlags {
        reason: "adapters of any rank are served, in the model's dtype, as long as the pool has room",
        lorax: &[],
        vllm: &[
            "enable-lora",
            "fully-sharded-loras",
            "lora-dtype",
            "max-cpu-loras",
            "max-lora-rank",
            "max-loras",
        ],
    },
    IgnoredFlags {
        reason: "the launcher runs its own processes and threads, on this machine",
        lorax: &["master-addr", "master-port", "shard-uds-path", "validation-workers"],
        vllm: &["distributed-executor-backend"],
    },
    IgnoredFlags {
        reason: "LOG_LEVEL decides what is logged, which is never a prompt or an output",
        lorax: &["env"],
        vllm: &[
            "disable-log-requests",
            "disable-log-stats",
            "disable-uvicorn-access-log",
            "enable-log-requests",
            "no-enable-log-requests",
            "uvicorn-log-level",
        ],
    },
    IgnoredFlags {
        reason: "that feature is always on",
        lorax: &[],
        vllm: &[
            "enable-auto-tool-choice",
            "enable-prompt-tokens-details",
            "enable-scale-out",
            "return-sampling-mask",
            "tool-call-parser",
        ],
    },
    IgnoredFlags {
        reason: "a request for a watermark is refused",
        lorax: &["watermark-delta", "watermark-gamma"],
        vllm: &[],
    },
    IgnoredFlags {
        reason: "lorabay never runs code from a repository",
        lorax: &["trust-remote-code"],
        vllm: &[],
    },
];

/// These flags of vLLM are accepted only with the values that ask for what lorabay does anyway.
const VLLM_DEFAULTS: [(&str, &[&str]); 8] = [
    ("convert", &["auto", "none", "embed"]),
    ("data-parallel-size", &["1"]),
    ("kv-cache-dtype", &["auto"]),
    ("load-format", &["auto", "safetensors"]),
    ("pipeline-parallel-size", &["1"]),
    ("runner", &["auto", "generate", "pooling"]),
    ("task", &["auto", "generate", "embed", "classify", "score"]),
    ("tokenizer-mode", &["auto", "hf"]),
];

/// These short flags of vLLM have several letters, which clap does not support.
const VLLM_SHORT: [(&str, &str); 3] = [
    ("-tp", "--tensor-parallel-size"),
    ("-pp", "--pipeline-parallel-size"),
    ("-dp", "--data-parallel-size"),
];

const NO_TUNNEL: &str = "run the tunnel beside the server";
/// These flags of LoRAX are refused, each with its advice.
const UNSUPPORTED: [(&str, &str); 9] = [
    (
        "merge-adapter-weights",
        "base weights are never modified; --adapter-id alone gives the same answers",
    ),
    ("ngrok", NO_TUNNEL),
    ("ngrok-authtoken", NO_TUNNEL),
    ("ngrok-edge", NO_TUNNEL),
    ("predibase-api-token", "adapters come from directories, the Hub and S3"),
    ("request-logger-url", "use --json-output or --otlp-endpoint"),
    ("sharded", "give the number of devices as --num-shard"),
    ("tokenizer-config-path", "give the template as --chat-template"),
    ("weights-cache-override", "give that directory as --model-id"),
];

/// Returns a hidden argument for each of the flags above.
pub fn arguments() -> Vec<Arg> {
    let mut arguments = Vec::new();
    for group in &IGNORED {
        arguments.extend(group.lorax.iter().copied().map(lorax_argument));
        arguments.extend(group.vllm.iter().copied().map(hidden_argument));
    }
    arguments.extend(UNSUPPORTED.map(|(name, _)| lorax_argument(name)));
    arguments.extend(VLLM_DEFAULTS.map(|(name, _)| hidden_argument(name)));
    arguments
}

/// Accepts `--max_model_len` for `--max-model-len`, as vLLM does.
pub fn add_underscore_aliases(flag: Arg) -> Arg {
    let mut names = flag.get_all_aliases().unwrap_or_default();
    names.extend(flag.get_long());
    names.retain(|name| name.contains('-'));
    let aliases: Vec<_> = names.iter().map(|name| name.replace('-', "_")).collect();
    flag.aliases(aliases)
}

/// Rewrites a short flag of vLLM, such as `-tp`, as its long form.
pub fn expand_short_flag(argument: OsString) -> OsString {
    for (short, long) in VLLM_SHORT {
        if let Some(rest) = argument.to_str().and_then(|text| text.strip_prefix(short))
            && (rest.is_empty() || rest.starts_with('='))
        {
            return format!("{long}{rest}").into();
        }
    }
    argument
}

/// LoRAX also reads each flag but `--env` from an environment variable.
fn lorax_argument(name: &'static str) -> Arg {
    match name {
        "env" => hidden_argument(name).short('e'),
        _ => hidden_argument(name).env(name.to_uppercase().replace('-', "_")),
    }
}

/// Defines a flag that may be given with or without a value.
fn hidden_argument(name: &'static str) -> Arg {
    let switch_prefixes = ["disable-", "enable-", "enforce-", "fully-", "no-", "return-", "trust-"];
    let is_switch = switch_prefixes.iter().any(|prefix| name.starts_with(prefix));
    Arg::new(name)
        .long(name)
        .num_args(0..=1)
        // What follows one of vLLM's switches may be the model, so it is not taken as a value.
        .require_equals(is_switch)
        .default_missing_value("true")
        .action(ArgAction::Append)
        .hide(true)
}

/// Refuses the flags that ask for a missing feature, and warns of those that are ignored.
pub fn check(matches: &ArgMatches) -> Result<()> {
    let has_shard_count = matches.get_one::<usize>("num_shard").is_some_and(|count| *count > 1);
    for (name, advice) in UNSUPPORTED {
        // LoRAX's `--sharded` alone takes every GPU. With `--num-shard` it is redundant.
        if name == "sharded" && has_shard_count {
            continue;
        }
        for value in values_of(matches, name) {
            let is_off = ["", "0", "false"].contains(&value.to_lowercase().as_str());
            ensure!(is_off, "--{name} is not supported: {advice}");
        }
    }
    for (name, accepted) in VLLM_DEFAULTS {
        ensure!(
            values_of(matches, name).all(|value| accepted.contains(&value)),
            "--{name} is not supported, unless it is {}",
            accepted.join(" or ")
        );
    }
    for IgnoredFlags { reason, lorax, vllm } in IGNORED {
        for name in lorax.iter().chain(vllm) {
            warn_if_given(matches, name, reason);
        }
    }
    for (name, _) in VLLM_DEFAULTS {
        warn_if_given(matches, name, "that is what lorabay does anyway");
    }
    Ok(())
}

fn values_of<'a>(matches: &'a ArgMatches, name: &str) -> impl Iterator<Item = &'a str> {
    matches.get_many::<String>(name).into_iter().flatten().map(String::as_str)
}

fn warn_if_given(matches: &ArgMatches, name: &str, reason: &str) {
    if matches.contains_id(name) {
        tracing::warn!("--{name} is not needed, and has no effect: {reason}");
    }
}
