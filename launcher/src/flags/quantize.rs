//! `--quantize`, under the names that lorabay, LoRAX and vLLM have for it and its values.

use clap::{Args, ValueEnum};
use serde::Serialize;

#[derive(Args)]
pub struct QuantizeFlags {
    /// Quantises a floating-point model as it loads. A quantised checkpoint needs no flag
    #[arg(long, env, value_enum, value_name = "TYPE", ignore_case = true)]
    quantize: Option<Quantize>,
    /// vLLM's.
    #[arg(long, short, value_enum, ignore_case = true, hide = true)]
    quantization: Option<Quantize>,
}

/// The hidden ones name the format of a checkpoint.
#[derive(Clone, Copy, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Quantize {
    #[value(aliases = ["eetq", "int8_per_channel_weight_only"])]
    Int8,
    #[value(aliases = ["hqq-4bit", "rtn"])]
    Int4,
    #[value(alias = "bitsandbytes-nf4")]
    Nf4,
    Nf4Unsloth,
    #[value(aliases = ["fp8_per_tensor", "fp8_per_block", "fp8_per_channel"])]
    Fp8,
    #[value(hide = true, aliases = ["", "0", "false"])]
    None,
    #[value(hide = true)]
    Bitsandbytes,
    #[value(hide = true)]
    BitsandbytesFp4,
    #[value(hide = true, aliases = ["gptq_marlin", "auto_gptq"])]
    Gptq,
    #[value(hide = true, aliases = ["awq_marlin", "auto_awq"])]
    Awq,
    #[value(hide = true, aliases = ["auto_round", "inc"])]
    AutoRound,
    #[value(hide = true, alias = "compressed_tensors")]
    CompressedTensors,
    #[value(hide = true, alias = "gpt_oss_mxfp4")]
    Mxfp4,
}

impl QuantizeFlags {
    pub fn chosen(&self) -> Option<Quantize> {
        // Plain `bitsandbytes` has 8 bits in LoRAX, and 4 in vLLM.
        let vllm = self.quantization.map(|name| match name {
            Quantize::Bitsandbytes => Quantize::Nf4,
            other => other,
        });
        [vllm, self.quantize].into_iter().flatten().find(|name| *name != Quantize::None)
    }
}
