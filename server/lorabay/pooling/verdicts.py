"""Says whether lorabay applies, ignores or refuses each key in sentence-transformers' files."""

from lorabay.utils.checks import Verdicts

# Older files have a flag for each mode of pooling, in the order of `PoolingMode`.
POOLING_FLAGS = (
    "pooling_mode_cls_token",
    "pooling_mode_max_tokens",
    "pooling_mode_mean_tokens",
    "pooling_mode_mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens",
    "pooling_mode_lasttoken",
)
# sentence-transformers replaces these with its caller's own.
_HUB_ARGUMENTS = (
    "cache_dir",
    "local_files_only",
    "revision",
    "subfolder",
    "token",
    "trust_remote_code",
)
_ONLY_THE_EMBEDDING = {
    "module_input_name": ["sentence_embedding"],
    "module_output_name": ["sentence_embedding"],
}

# An entry of modules.json. `kwargs` names arguments that a caller of `encode` may pass.
MODULE = Verdicts(applied=("type", "path"), harmless=("idx", "name", "kwargs"))

# config_sentence_transformers.json
MODEL = Verdicts(
    applied=(
        "activation_fn",
        "default_prompt_name",
        "model_type",
        "prompts",
        "similarity_fn_name",
        "truncate_dim",
    ),
    harmless=("__version__", "keep_in_fp32_modules", "requirements"),
)

# sentence_bert_config.json. Each `_args` is an older name of a `_kwargs`.
TRANSFORMER = Verdicts(
    applied=(
        "config_args",
        "config_kwargs",
        "do_lower_case",
        "max_seq_length",
        "modality_config",
        "model_args",
        "model_kwargs",
        "module_output_name",
        "processing_kwargs",
        "processor_kwargs",
        "tokenizer_args",
        "transformer_task",
    ),
    harmless=("backend", "cache_dir", "unpad_inputs"),
    unsupported={
        "document_length": [],
        "query_expansion": [],
        "query_length": [],
        "tokenizer_name_or_path": [],
    },
)
MODALITY = Verdicts(applied=("format", "method", "method_output_name"))
# The server's flags decide the precision, the kernels and the device.
MODEL_KWARGS = Verdicts(
    harmless=(
        *_HUB_ARGUMENTS,
        "add_pooling_layer",
        "attn_implementation",
        "device_map",
        "dtype",
        "low_cpu_mem_usage",
        "torch_dtype",
        "use_cache",
        "use_safetensors",
    )
)
CONFIG_KWARGS = Verdicts(harmless=(*_HUB_ARGUMENTS, "use_cache"))
PROCESSOR_KWARGS = Verdicts(
    applied=("model_max_length", "truncation_side"),
    harmless=(*_HUB_ARGUMENTS, "padding_side", "use_fast"),
)
# No request has audio or video.
PROCESSING_KWARGS = Verdicts(
    applied=("chat_template",),
    harmless=("audio", "video"),
    unsupported={"common": [{}], "image": [{}], "text": [{}]},
)
# `restore_suffix` matters only if a text is truncated after templating, which lorabay never does.
CHAT_TEMPLATE_KWARGS = Verdicts(applied=("add_generation_prompt",), harmless=("restore_suffix",))

# The configs of the modules that follow the transformer. Sizes are taken from the tensors.
POOLING = Verdicts(
    applied=("include_prompt", "pooling_mode", *POOLING_FLAGS),
    harmless=("embedding_dimension", "word_embedding_dimension"),
)
DENSE = Verdicts(
    applied=("activation_function", "bias"),
    harmless=("in_features", "init_bias", "init_weight", "out_features"),
    unsupported={"use_residual": [False], **_ONLY_THE_EMBEDDING},
)
NORMALIZE = Verdicts(unsupported=_ONLY_THE_EMBEDDING)
LOGIT_SCORE = Verdicts(
    applied=("false_token_id", "true_token_id"),
    unsupported={"module_input_name": ["causal_logits"]},
)
