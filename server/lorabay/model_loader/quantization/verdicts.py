"""Says whether lorabay applies, ignores or refuses each key of a `quantization_config`.

A format's tensors show most of what its config repeats, such as which modules are quantised. So a
key is harmless if it records how the weights were calibrated, chooses a library's kernels, or asks
for activations to be quantised too, which only saves time. Tests list the libraries' fields."""

from lorabay.model_loader.config_defaults import ConfigDict
from lorabay.utils.checks import Verdicts
from lorabay.utils.errors import StartupError

# Keys that name the modules which are quantised, or which are not.
_MODULE_LISTS = {
    "block_name_to_quantize", "ignored_layers", "lm_head", "modules_in_block_to_quantize",
    "modules_to_convert", "modules_to_not_convert", "quant_block_list", "regex_config",
    "supported_types", "to_quant_block_names",
}  # fmt: skip
_KERNELS = {
    "backend", "dequantize", "disable_exllama", "disable_exllamav2", "do_fuse", "exllama_config",
    "fuse_max_seq_len", "max_input_length", "modules_to_fuse", "pack_impl", "run_compressed",
    "use_cuda_fp16", "use_exllama", "use_optimized_inference",
}  # fmt: skip
# AutoGPTQ, GPTQModel and transformers write these. The keys on the last line take effect through
# the `g_idx` and `qzeros` tensors.
_GPTQ_CALIBRATION = {
    "batch_size", "cache_block_outputs", "damp_auto_increment", "damp_percent", "dataset", "meta",
    "model_file_base_name", "model_name_or_path", "model_seqlen", "mse", "pad_token_id",
    "module_name_preceding_first_block", "tokenizer", "true_sequential",
    "act_group_aware", "desc_act", "hyb_act", "static_groups", "sym", "zero_point",
}  # fmt: skip
# AutoRound writes these into every format that it exports.
_AUTO_ROUND_CALIBRATION = {
    "amp", "autoround_version", "enable_minmax_tuning", "enable_norm_bias_tuning",
    "enable_quanted_input", "gradient_accumulate_steps", "iters", "low_gpu_mem_usage", "lr",
    "minmax_lr", "model_free", "n_samples", "nsamples", "provider", "scale_dtype", "seqlen",
    "train_bs", "use_quant_input",
}  # fmt: skip
_ACTIVATIONS = {
    "act_bits", "act_data_type", "act_dynamic", "act_group_size", "act_per_tensor", "act_sym",
    "activation_scheme", "kv_cache_scheme", "static_attention_dtype",
    "static_attention_granularity", "static_kv_dtype", "static_kv_granularity",
}  # fmt: skip
# GPTQModel repeats `quant_method` as `method`.
_HARMLESS = {"method"} | _MODULE_LISTS | _KERNELS | _ACTIVATIONS
_HARMLESS |= _GPTQ_CALIBRATION | _AUTO_ROUND_CALIBRATION
_ROTATIONS: dict[str, tuple[object, ...]] = dict.fromkeys(
    ("rotation", "rotation_config", "rotation_configs"), (False, {}, [])
)

BITSANDBYTES = Verdicts(
    applied={"quant_method", "load_in_4bit", "_load_in_4bit"},
    harmless={
        # Each weight's `quant_state` repeats these.
        "bnb_4bit_quant_storage", "bnb_4bit_quant_type", "bnb_4bit_use_double_quant",
        "bnb_4bit_compute_dtype", "llm_int8_skip_modules",
        # These have no effect on 4-bit weights.
        "llm_int8_enable_fp32_cpu_offload", "llm_int8_has_fp16_weight", "llm_int8_threshold",
    },
    unsupported={"load_in_8bit": [False], "_load_in_8bit": [False]},
)  # fmt: skip

# These cover GPTQ, AWQ and AutoRound, for a whole model or for single modules.
PACKED_INTEGERS = Verdicts(
    applied={
        "quant_method", "bits", "group_size", "checkpoint_format", "format", "version",
        "packing_format", "dynamic", "extra_config", "data_type",
    },
    harmless=_HARMLESS,
    unsupported={
        "is_marlin_format": [False], "pack_dtype": ["int32"], "super_bits": [],
        "super_group_size": [], **_ROTATIONS,
    },
)  # fmt: skip

FP8 = Verdicts(
    applied={"quant_method", "weight_block_size", "weight_scale_semantics", "dynamic"},
    # The scales' shapes and dtypes show the last three.
    harmless={
        *_HARMLESS, "data_type", "group_size", "pack_dtype",
        "scale_fmt", "weight_per_tensor", "weight_scale_method",
    },
    unsupported={
        **dict.fromkeys(("checkpoint_format", "fmt", "format"), ("e4m3", "float8_e4m3fn", "fp8")),
        "bits": [8], "expert_dtype": ["fp8"], **_ROTATIONS,
    },
)  # fmt: skip

MXFP4 = Verdicts(applied={"quant_method"}, harmless={"dequantize", "modules_to_not_convert"})

COMPRESSED_TENSORS = Verdicts(
    applied={
        "quant_method", "config_groups", "format", "quantization_status", "sparsity_config",
        "transform_config",
    },
    harmless={
        "global_compression_ratio", "ignore", "kv_cache_scheme", "provider", "version", *_KERNELS,
        "attention_input_activations",
    },
    unsupported={"moe_sparsity_config": [{}]},
)  # fmt: skip
COMPRESSED_TENSORS_GROUP = Verdicts(
    applied={"weights", "format"}, harmless={"targets", "input_activations", "output_activations"}
)
COMPRESSED_TENSORS_WEIGHTS = Verdicts(
    applied={"num_bits", "type", "symmetric", "group_size", "strategy", "block_structure"},
    harmless={"actorder", "observer", "observer_kwargs", "scale_dtype", "zp_dtype"},
    unsupported={"dynamic": [False], "sub_block_structure": []},
)


def check_settings(verdicts: Verdicts, *configs: ConfigDict) -> None:
    """Refuses the keys that are switched on, and neither applied nor harmless."""
    for config in configs:
        verdicts.check(config, "the model's quantization_config", StartupError)
