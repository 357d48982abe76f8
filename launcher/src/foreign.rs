//! Flags of LoRAX and vLLM that lorabay lacks. One that changes no answer is accepted with a
//! warning, and a request for a missing feature is refused.

use anyhow::{Result, bail, ensure};
use clap::{Arg, ArgAction, ArgMatches};
use std::ffi::OsString;

/// Flags that change no answer here, and why.
struct Harmless {
    reason: &'static str,
    lorax: &'static [&'static str],
    vllm: &'static [&'static str],
}

const HARMLESS: [Harmless; 9] = [
    Harmless {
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
    Harmless {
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
    Harmless {
        reason: "the KV cache takes the memory that is left, or --max-batch-total-tokens",
        lorax: &["memory-wiggle-room"],
        vllm: &["block-size", "swap-space"],
    },
    Harmless {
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
    Harmless {
        reason: "the launcher runs its own processes and threads, on this machine",
        lorax: &["master-addr", "master-port", "shard-uds-path", "validation-workers"],
        vllm: &["distributed-executor-backend"],
    },
    Harmless {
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
    Harmless {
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
    Harmless {
        reason: "a request for a watermark is refused",
        lorax: &["watermark-delta", "watermark-gamma"],
        vllm: &[],
    },
    Harmless {
        reason: "lorabay never runs code from a repository",
        lorax: &["trust-remote-code"],
        vllm: &[],
    },
];

/// vLLM's flags with the values that ask for what lorabay does anyway.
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

/// vLLM's short flags of several letters, which clap cannot have.
const VLLM_SHORT: [(&str, &str); 3] = [
    ("-tp", "--tensor-parallel-size"),
    ("-pp", "--pipeline-parallel-size"),
    ("-dp", "--data-parallel-size"),
];

const NO_TUNNEL: &str = "run the tunnel beside the server";
/// LoRAX's.
const MISSING: [(&str, &str); 9] = [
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

pub fn arguments() -> impl Iterator<Item = Arg> {
    let missing = MISSING.map(|(name, _)| name);
    let harmless = HARMLESS.iter().flat_map(|group| group.lorax);
    let lorax = harmless.chain(&missing).map(|name| match *name {
        "env" => argument(name).short('e'),
        _ => argument(name).env(name.to_uppercase().replace('-', "_")),
    });
    let defaults = VLLM_DEFAULTS.map(|(name, _)| name);
    let harmless = HARMLESS.iter().flat_map(|group| group.vllm);
    let vllm = harmless.chain(&defaults).map(|name| argument(name));
    lorax.chain(vllm).collect::<Vec<_>>().into_iter()
}

/// vLLM takes `--max_model_len` for `--max-model-len`.
pub fn with_underscores(flag: Arg) -> Arg {
    let names = flag.get_long().into_iter().chain(flag.get_all_aliases().unwrap_or_default());
    let others = names.filter(|name| name.contains('-')).map(|name| name.replace('-', "_"));
    let others: Vec<_> = others.collect();
    flag.aliases(others)
}

pub fn spell_out(argument: OsString) -> OsString {
    let long = VLLM_SHORT.iter().find_map(|(short, long)| {
        let rest = argument.to_str()?.strip_prefix(short)?;
        (rest.is_empty() || rest.starts_with('=')).then(|| format!("{long}{rest}"))
    });
    long.map_or(argument, Into::into)
}

/// A switch and a flag with a value alike.
fn argument(name: &'static str) -> Arg {
    Arg::new(name)
        .long(name)
        .num_args(0..=1)
        // What follows one of vLLM's switches may be the model.
        .require_equals(
            ["disable-", "enable-", "enforce-", "fully-", "no-", "return-", "trust-"]
                .iter()
                .any(|verb| name.starts_with(verb)),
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
    for (name, values) in VLLM_DEFAULTS {
        let mut given = matches.get_many::<String>(name).into_iter().flatten();
        ensure!(
            given.all(|value| values.contains(&&**value)),
            "--{name} is not supported, unless it is {}",
            values.join(" or ")
        );
    }
    for Harmless { reason, lorax, vllm } in &HARMLESS {
        lorax.iter().chain(*vllm).for_each(|name| warn_if_given(matches, name, reason));
    }
    for (name, _) in VLLM_DEFAULTS {
        warn_if_given(matches, name, "that is what lorabay does anyway");
    }
    Ok(())
}

fn warn_if_given(matches: &ArgMatches, name: &str, reason: &str) {
    if matches.contains_id(name) {
        tracing::warn!("--{name} is not needed, and has no effect: {reason}");
    }
}
