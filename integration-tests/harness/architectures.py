"""Shrinks any model type of transformers to a tiny model, and compares lorabay with PEFT on it.

python -m harness.architectures [MODEL_TYPE...]

A type that is both a causal language model and an encoder, as BERT is, is tried as each.
"""

import json
import sys
import tempfile
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

import torch
import transformers
from loguru import logger
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.models.auto import modeling_auto

from harness.adapters import make_adapter
from harness.driver import Driver, Request
from harness.models import VOCABULARY_SIZE, tiny_tokenizer
from harness.reference import TOLERANCE, driven_difference, load_peft
from harness.shrunk_pooling import pooling_errors
from lorabay.models.loader import open_checkpoint
from lorabay.models.transformers.batched import _BoundBatchedModel
from lorabay.models.transformers.experts import is_router
from lorabay.proto.shard_pb2 import LogprobsParams
from lorabay.utils.errors import StartupError

# Longer than the prompts of the startup probe, and shorter than the prompts here.
WINDOW = 20
_LAYERS = 4
_CAUSAL_FLAGS = ("is_decoder", "causal")
_T5_ENCODERS = ("t5", "mt5", "umt5")
_MAX_PARAMETERS = 30_000_000
_SIZES = {
    VOCABULARY_SIZE: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    64: "hidden_size d_model n_embd n_embed emb_dim embedding_size word_embed_proj_dim lru_width "
    "embedding_dim input_embedding_size output_embedding_size attention_hidden_size dim "
    "pooler_hidden_size",
    48: "intermediate_size ffn_dim n_inner decoder_ffn_dim encoder_ffn_dim d_inner dff d_ff "
    "ffn_hidden_size intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size "
    "hidden_dim",
    WINDOW: "sliding_window sliding_window_size window_size attention_chunk_size index_topk "
    "attention_window attention_window_size local_attention floor_scale",
    # With few, many keys would tie at a score of 0.
    32: "index_n_heads",
    16: "head_dim v_head_dim d_head kv_channels global_head_dim swa_head_dim attention_head_dim "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size qk_head_dim "
    "moe_shared_expert_intermediate_size expert_ffn_hidden_size kv_lora_rank q_lora_rank "
    "o_lora_rank linear_key_head_dim linear_value_head_dim linear_head_dim index_head_dim "
    "hidden_size_per_layer_input mamba_head_dim chunk_size mamba_chunk_size",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim state_size ssm_state_size mamba_d_state "
    "mamba_num_heads mamba_n_heads",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads "
    "encoder_attention_heads swa_num_attention_heads linear_num_value_heads linear_num_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts "
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers",
    2: "num_key_value_heads num_kv_heads swa_num_key_value_heads linear_num_key_heads moe_k "
    "num_experts_per_tok num_experts_per_token top_k_experts moe_topk zero_expert_num o_groups",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
}
_SIZE_OF_FIELD = {name: size for size, names in _SIZES.items() for name in names.split()}
_MLA = {"num_key_value_heads": 4, "head_dim": 8}
_MAMBA = {"mamba_d_head": 16, "mamba_d_ssm": 128}
_ZAMBA = {"attention_hidden_size": 128, "attention_head_dim": 32}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
# Overrides for sizes that `_SIZES` gets wrong, and for features that are off by default.
_OVERRIDES = {
    "bamba": _MAMBA | {"attn_layer_indices": [1, 3]},
    "falcon_h1": _MAMBA,
    "granitemoehybrid": _MAMBA | _HYBRID,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "gemma3n_text": {
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
    "bailing_hybrid": {"num_experts": 16},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 48},
    },
    "dots1": {"n_shared_experts": 1},
    "nemotron": {"num_key_value_heads": 2},
    "xmod": {"default_language": "en_XX"},
    "xlm": {"causal": True},
    "esm": {"vocab_size": VOCABULARY_SIZE, "pad_token_id": 1, "mask_token_id": 2},
    "esmc": {"num_key_value_heads": 4},
    "layoutlmv3": {"coordinate_size": 8, "shape_size": 16},
    "lilt": {"hidden_size": 96},
    "luke": {"entity_vocab_size": 10},
    "zamba": _ZAMBA | {"attn_layer_period": 2, "attn_layer_offset": 0},
    "zamba2": _ZAMBA,
    "zaya": {"num_experts_per_tok": 1},
}


def shrunk_config(model_type, is_encoder=False, **fields):
    default = AutoConfig.for_model(model_type)
    arguments = _shrink(default)
    if is_encoder:
        arguments = {name: value for name, value in arguments.items() if name not in _CAUSAL_FLAGS}
    return type(default)(**arguments | fields)


def _shrink(default):
    """Returns the arguments of a tiny config of the same kind. The rest follow from these."""
    fields = default.to_dict()
    arguments = {}
    layers = getattr(default, "num_hidden_layers", None)
    for name, value in fields.items():
        if isinstance(part := vars(default).get(name), transformers.PreTrainedConfig):
            arguments[name] = _shrink(part) | {"model_type": part.model_type}
        elif name in _SIZE_OF_FIELD and (
            type(value) is int or (value is None and _is_needed(name))
        ):
            arguments[name] = _SIZE_OF_FIELD[name]
        elif name.endswith(("token_id", "token_index")) and type(value) is int and value > 255:
            arguments[name] = 0 if name.startswith(("bos", "eos", "pad")) else VOCABULARY_SIZE - 1
        elif isinstance(value, list) and len(value) == layers:
            # Each kind of layer, if there is room.
            kinds = list({json.dumps(kind): kind for kind in value}.values())
            arguments[name] = (kinds * _LAYERS)[:_LAYERS]
    if fields.get("kv_lora_rank"):
        arguments |= {name: size for name, size in _MLA.items() if name in fields}
    if "is_decoder" in fields:
        arguments["is_decoder"] = True
    derived = {
        name for name in arguments if isinstance(getattr(type(default), name, None), property)
    }
    arguments = {name: value for name, value in arguments.items() if name not in derived}
    return arguments | _OVERRIDES.get(default.model_type, {})


def _is_needed(name):
    return name in ("head_dim", "num_experts_per_tok", "n_routed_experts", "n_group", "topk_group")


def shrunk_model(directory, model_type, is_encoder=False, **fields):
    """Saves a causal language model, or an encoder with the head that it is pretrained with."""
    config = partial(shrunk_config, model_type, is_encoder, **fields)
    model_class = _encoder_class(model_type) if is_encoder else AutoModelForCausalLM
    with torch.device("meta"):
        size = model_class.from_config(config()).num_parameters()
    if size > _MAX_PARAMETERS:
        raise ValueError(f"it still has {size} parameters")
    torch.manual_seed(0)
    model = model_class.from_config(config())
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.add_(torch.randn_like(parameter) * 0.08)
    model.save_pretrained(directory)
    if not is_encoder:  # BART's default forces tokens, which would be refused
        Path(directory, "generation_config.json").write_text("{}")
    tiny_tokenizer().save_pretrained(directory)
    return Path(directory)


def _encoder_class(model_type):
    if model_type in _T5_ENCODERS:
        return transformers.AutoModelForTextEncoding
    if model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return transformers.AutoModelForMaskedLM
    return AutoModel


def encoder_types():
    """Lists the types that fill in masks or label text, without those that have a decoder."""
    labelling = (
        modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
        | modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES
        | modeling_auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES
        | modeling_auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES
    )
    generating = (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    )
    types = labelling.keys() - generating.keys()
    types |= modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES.keys()
    types -= modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES.keys()
    return sorted(types | {*_T5_ENCODERS})


def start_driver(model, scratch, cached_tokens=1 << 15):
    checkpoint = open_checkpoint(str(model), model_impl="transformers")
    sizes = {"max_batch_prefill_tokens": 24, "max_batch_total_tokens": cached_tokens, "threads": 1}
    return Driver(checkpoint, scratch, model_id=str(model), device_memory=4 << 30, **sizes)


def reference(model, adapter=None, vocabulary=None):
    """Loads the model with PEFT and eager attention, the only kind that every model has in full."""
    return load_peft(model, adapter, vocabulary, attn_implementation="eager")


def compare_with_peft(model, scratch):
    """Returns a driver, and its largest logprob errors without an adapter and with one.

    The adapter is on all linear layers and experts that take one.
    The requests run together, in chunks, and go past the window."""
    driver = start_driver(model, scratch)
    target_modules = driver.shard.loader.target_modules
    base = reference(model)
    adaptable = [t for t in target_modules if not t.refusal and t is not target_modules.lm_head]
    linears = [target.name for target in adaptable if target.kind == "linear"]
    routers = [name for name in linears if is_router(base.get_submodule(name))]
    targets = _accepted_by_peft(base.config.model_type, sorted({*linears} - {*routers}))
    parameters = [f"{name}.weight" for name in routers]
    experts = {target.name for target in adaptable if target.num_experts}
    parameters += experts & base.state_dict().keys()
    adapter = make_adapter(
        model,
        scratch / "adapter",
        r=3,
        target_modules=targets or [target_modules.lm_head.name],
        target_parameters=parameters or None,
    )
    scoring = LogprobsParams(mode=LogprobsParams.RAW, prompt_logprobs=True)
    requests = [
        Request(torch.randint(5, 256, (length,)).tolist(), 4, handle, scoring=scoring)
        for length, handle in ((45, None), (70, driver.download(adapter)))
    ]
    plain, adapted = driver.run(requests)
    assert driven_difference(adapted, base) > 10 * TOLERANCE, "the adapter has no effect"
    errors = driven_difference(plain, base), driven_difference(adapted, reference(model, adapter))
    return driver, errors


def _accepted_by_peft(model_type, names):
    """Drops what PEFT cannot adapt: parts of Mamba, and MLPs that it mistakes for experts."""
    refused = ("sconv.weight_proj",)  # which it saves, and then does not find
    if any(word in model_type for word in ("mamba", "falcon_h1", "nemotron_h")):
        refused += ("out_proj",)
    if get_checkpoint_conversion_mapping(model_type):
        refused += ("gate_proj", "up_proj", "down_proj", "gate", "w1", "w2", "w3")
    return [name for name in names if not name.endswith(refused)]


def check_decoder(model_type, scratch):
    """Returns the outcome for one model type, and its errors or the cause of its failure."""
    try:
        model = shrunk_model(scratch / "model", model_type)
        reference(model)(input_ids=torch.tensor([[5, 6, 7]]), use_cache=False)
    except Exception as error:
        return "not shrunk", repr(error)
    driver, errors = compare_with_peft(model, scratch)
    is_batched = isinstance(driver.shard.model_runner.model, _BoundBatchedModel)
    by_task = {"base logprobs": errors[0], "CAUSAL_LM": errors[1]}
    if _loads_as_base_model(model, model_type) and not driver.info.tasks.pooling_refusal:
        by_task |= pooling_errors(driver, model, scratch, partial(_accepted_by_peft, model_type))
    return _outcome(driver, by_task, "exact, batched" if is_batched else "exact, per request")


def _loads_as_base_model(model, model_type):
    """Returns whether `AutoModel` is a reference for the hidden states of a causal model.

    For BART it is an encoder with a decoder, and for DeepSeek-V4 it loses the last norm."""
    body = type(reference(model).base_model).__name__
    if modeling_auto.MODEL_MAPPING_NAMES.get(model_type) != body:
        return False
    _, report = AutoModel.from_pretrained(model, output_loading_info=True)
    return all(name.startswith("pooler") for name in report["missing_keys"])


def check_encoder(model_type, scratch):
    """Works like `check_decoder`."""
    try:
        model = shrunk_model(scratch / "model", model_type, is_encoder=True)
    except Exception as error:
        return "not shrunk", repr(error)
    driver = start_driver(model, scratch, cached_tokens=1024)
    return _outcome(driver, pooling_errors(driver, model, scratch), "exact")


def _outcome(driver, errors, exact):
    detail = [f"{error:.0e}" for error in errors.values()]
    detail += [f"no {task}" for task in driver.shard.target_modules.classifier_refusals]
    is_exact = all(error < TOLERANCE for error in errors.values())
    return exact if is_exact else "wrong", " ".join(detail)


def _sweep(kind, check, model_types):
    """Prints each type's outcome, and returns whether any is wrong or failed."""
    counts = Counter()
    for model_type in model_types:
        with tempfile.TemporaryDirectory() as scratch:
            try:
                outcome, detail = check(model_type, Path(scratch))
            except StartupError as error:
                outcome, detail = "refused", str(error)
            except Exception as error:
                outcome, detail = "failed", repr(error)
        counts[outcome] += 1
        print(f"{model_type:28}{outcome:20}{' '.join(detail.split())[:200]}", flush=True)
    print(f"{kind} of transformers {transformers.__version__}:", dict(counts))
    return bool(counts["wrong"] + counts["failed"])


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    logger.remove()
    logger.add(sys.stdout, format="    {message}", filter="lorabay.models")
    has_faults = False
    for kind, check, model_types in (
        ("Encoders", check_encoder, encoder_types()),
        ("Decoders", check_decoder, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    ):
        chosen = [name for name in model_types if name in sys.argv[1:] or not sys.argv[1:]]
        has_faults |= _sweep(kind, check, chosen)
    sys.exit(has_faults)


if __name__ == "__main__":
    main()
