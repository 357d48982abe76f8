//! Defines `--quantize`, under the names that lorabay, LoRAX and vLLM have for it and its values.

use clap::{Args, ValueEnum};

#[derive(Args)]
pub struct QuantizeFlags {
    /// Quantises a floating-point model as it loads. A quantised checkpoint needs no flag
    #[arg(long, env, value_enum, value_name = "TYPE", ignore_case = true)]
    quantize: Option<Quantize>,
    /// vLLM's name for --quantize
    #[arg(long, short, value_enum, ignore_case = true, hide = true)]
    quantization: Option<Quantize>,
}

/// Names a quantisation method. The hidden values name a checkpoint's format, or are other names.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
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
    /// Returns the method that either flag asks for.
    pub fn method(&self) -> Option<Quantize> {
        // Plain `bitsandbytes` has 8 bits in LoRAX, and 4 in vLLM.
        let vllm_method = self.quantization.map(|method| match method {
            Quantize::Bitsandbytes => Quantize::Nf4,
            _ => method,
        });
        [vllm_method, self.quantize].into_iter().flatten().find(|method| *method != Quantize::None)
    }
}
