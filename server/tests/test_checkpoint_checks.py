"""Tests that each tensor and config key of a base model is applied, harmless or refused."""

import dataclasses
import inspect
import shutil

import pytest
import torch
import transformers
from typer.testing import CliRunner

from harness.adapters import edit_tensors, make_adapter
from harness.families import MODELS
from harness.models import edit_json, tiny_config
from lorabay.adapters.loader import AdapterLoader
from lorabay.adapters.sources import AdapterSources, operator_source
from lorabay.cli import app
from lorabay.model_loader.hf_config import HFConfig
from lorabay.model_loader.quantization import read_quantization, verdicts
from lorabay.models.loader import load_model, open_checkpoint, read_model_config
from lorabay.models.memory_estimate import estimate_memory
from lorabay.ops.matrix import WeightFormat
from lorabay.utils.checks import Check, skipping
from lorabay.utils.errors import AdapterError, StartupError

FLOAT32 = WeightFormat(torch.float32)
ENCODER = {"architectures": ["BertModel"], "max_position_embeddings": 64}


def edited_copy(source, directory, tensors=None, **fields):
    model = shutil.copytree(source, directory / "model")
    edit_json(model / "config.json", **fields)
    with edit_tensors(model, "model.safetensors") as stored:
        stored |= tensors or {}
    return model


def load(model, model_impl="auto"):
    return load_model(open_checkpoint(str(model), model_impl=model_impl), FLOAT32)


def models_check(model, *flags):
    result = CliRunner().invoke(app, ["models", "check", str(model), *flags])
    return result.exit_code, " ".join(result.output.split())


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    config = tiny_config("bert", **ENCODER)
    directory = tmp_path_factory.mktemp("bert")
    transformers.BertModel(config).save_pretrained(directory)
    return directory


@pytest.mark.parametrize("model_impl", ["native", "transformers"])
@pytest.mark.parametrize(
    "name",
    [
        "linear.weight",
        "lm_head.bias",
        "model.layers.0.self_attn.v_proj.bias",
        "model.layers.0.self_attn.q_norm.weight",
        "model.layers.2.input_layernorm.weight",
        "model.layers.1.mlp.up_proj.weight_scale",
    ],
)
def test_an_unused_tensor_fails_startup(llama, tmp_path, model_impl, name):
    model = edited_copy(llama, tmp_path, {name: torch.ones(24)})
    with pytest.raises(StartupError, match=f"{name}.*--skip-check unused-weights"):
        load(model, model_impl)
    status, output = models_check(model, "--model-impl", model_impl)
    assert status == 1 and name in output and "unused-weights" in output
    assert models_check(model, "--model-impl", model_impl, "--skip-check", "unused-weights")[0] == 0


def test_the_unused_weights_check_can_be_skipped(llama, tmp_path, logged):
    with skipping(Check.UNUSED_WEIGHTS):
        load(edited_copy(llama, tmp_path, {"linear.weight": torch.ones(2, 72)}))
    assert any("linear.weight" in message for message in logged)


@pytest.mark.parametrize("model_impl", ["native", "transformers"])
def test_known_unused_tensors_are_accepted(llama, tmp_path, logged, model_impl):
    leftovers = [
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        "model.layers.0.self_attn.k_scale",
        "model.layers.2.eh_proj.weight",
        "mtp.fc.weight",
        "v_head.summary.weight",
        "score.weight",
        "model.vision_tower.patch_embedding.weight",
        "model.mm_projector.0.weight",
    ]
    tensors = {name: torch.ones(2) for name in leftovers}
    tensors["model.layers.0.self_attn.v_proj.bias"] = torch.zeros(24)
    model = edited_copy(llama, tmp_path, tensors, num_nextn_predict_layers=1)
    assert load(model, model_impl).target_modules.task.info.generates
    assert models_check(model, "--model-impl", model_impl)[0] == 0
    assert not any("no place" in message for message in logged)


@pytest.mark.parametrize("model_impl", ["native", "transformers"])
def test_models_check_finds_a_missing_tensor(llama, tmp_path, model_impl):
    model = edited_copy(llama, tmp_path, attention_bias=True)
    status, output = models_check(model, "--model-impl", model_impl)
    assert status == 1 and "no tensor model.layers.0.self_attn." in output


def test_an_encoders_projection_is_refused_and_its_other_heads_are_not(bert, tmp_path):
    heads = {"cls.predictions.bias": torch.ones(3), "qa_outputs.weight": torch.ones(2, 72)}
    model = load(edited_copy(bert, tmp_path / "heads", heads))
    assert model.target_modules.task.info.HasField("embedder")
    with pytest.raises(StartupError, match=r"linear\.weight"):
        load(edited_copy(bert, tmp_path / "colbert", {"linear.weight": torch.ones(8, 72)}))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"auto_map": {"AutoModel": "modeling.LlamaModel"}}, "auto_map"),
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention"),
    ],
)
def test_a_model_that_embeds_with_custom_code_refuses_pooling(llama, tmp_path, fields, cause):
    model = edited_copy(llama, tmp_path, **fields)
    target_modules = load(model).target_modules
    info = target_modules.task.info
    assert info.generates
    assert cause in info.pooling_refusal and "custom-code" in info.pooling_refusal
    status, output = models_check(model)
    assert status == 0 and cause in output

    classifier = make_adapter(llama, tmp_path / "adapter")
    edit_json(classifier / "adapter_config.json", task_type="SEQ_CLS")
    loader = AdapterLoader(str(model), target_modules, FLOAT32, AdapterSources([]), 1 << 30)
    with pytest.raises(AdapterError, match="custom-code"):
        loader.load(operator_source(str(classifier)))
    with skipping(Check.CUSTOM_CODE):
        assert load(model).target_modules.task.info.HasField("embedder")


def test_an_encoder_with_custom_code_fails_startup(bert, tmp_path):
    model = edited_copy(bert, tmp_path, auto_map={"AutoModel": "acme/code--modeling.BertModel"})
    with pytest.raises(StartupError, match=r"auto_map.*--skip-check custom-code"):
        load(model)
    assert (
        models_check(model)[0] == 1 and models_check(model, "--skip-check", "custom-code")[0] == 0
    )


@pytest.mark.parametrize("model_impl", ["native", "transformers"])
def test_auto_map_is_refused_only_for_a_class_that_transformers_lacks(llama, tmp_path, model_impl):
    def saved_by(name):
        auto_map = {
            "AutoModelForCausalLM": f"modeling.{name}",
            "AutoTokenizer": ["custom.Tokenizer", None],
        }
        model = edited_copy(llama, tmp_path / name, architectures=[name], auto_map=auto_map)
        return read_model_config(str(model), model_impl=model_impl)

    assert saved_by("LLaMAForCausalLM").generates
    with pytest.raises(StartupError, match=r"AcmeForCausalLM.*--skip-check custom-code"):
        saved_by("AcmeForCausalLM")


# Fields of transformers' configs that no native family reads when it builds a model.
UNREAD_FIELDS = {
    "only for training": [
        "attention_dropout", "attention_probs_dropout_prob", "attn_pdrop", "classifier_dropout",
        "embd_pdrop", "hidden_dropout_prob", "initializer_range", "output_router_logits",
        "resid_pdrop", "router_aux_loss_coef", "router_jitter_noise", "embedding_dropout",
        "initializer_cutoff_factor", "mlp_dropout",
    ],
    "with no effect on the output": ["pretraining_tp", "reorder_and_upcast_attn", "use_cache"],
    "for other heads": [
        "summary_activation", "summary_first_dropout", "summary_proj_to_labels", "summary_type",
        "summary_use_proj",
    ],
    "for the vocabulary and for pooling": ["bos_token_id", "eos_token_id", "pad_token_id"],
    "from which transformers derives others": [
        "max_window_layers", "no_rope_layer_interval", "original_max_position_embeddings",
        "use_sliding_window",
    ],
}  # fmt: skip
UNREAD_BY_FAMILY = {
    "bert": {"tie_word_embeddings"},  # its head is not served
    "gemma4_unified_text": {"use_double_wide_mlp"},  # read only with layers that share keys
    "granitemoehybrid": {"mamba_chunk_size"},  # only how transformers orders its arithmetic
    "gpt_oss": {"hidden_act"},  # transformers ignores it too
    # For masked language modelling, for the tokenizer, and for a kernel that is not used.
    "modernbert": {"decoder_bias", "sparse_prediction", "sparse_pred_ignore_index"}
    | {"cls_token_id", "sep_token_id", "deterministic_flash_attn"},
    "qwen3": {"sliding_window"},  # read only with sliding layers
    "qwen3_moe": {"num_experts"},  # another name for `num_local_experts`
}


@pytest.mark.parametrize(
    "family", sorted({"bert", "modernbert", *(family for family, _ in MODELS.values())})
)
def test_a_family_reads_each_field_that_transformers_defines(tmp_path, monkeypatch, family):
    read = set()

    def record(config, name):
        read.add(name)
        return object.__getattribute__(config, name)

    monkeypatch.setattr(HFConfig, "__getattribute__", record)
    variants = [changes for kind, changes in MODELS.values() if kind == family] or [ENCODER]
    for changes in variants:
        config = tiny_config(family, **changes)
        config.save_pretrained(tmp_path)
        estimate_memory(read_model_config(str(tmp_path), model_impl="native"), torch.float32)
    defined = {field.name for field in dataclasses.fields(config)}
    defined -= {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    assert defined & read
    unread = defined - read - {name for names in UNREAD_FIELDS.values() for name in names}
    assert unread == UNREAD_BY_FAMILY.get(family, set())


def transformers_fields(name, **required):
    """Returns the arguments of a transformers config class, and the keys that it saves."""
    kind = getattr(transformers, name)
    return {*inspect.signature(kind).parameters, *kind(**required).to_dict()} - {"kwargs"}


def test_each_field_of_a_quantisation_library_has_a_verdict():
    from auto_round.compressors.base import SerializedCompressorConfig
    from auto_round.schemes import QuantizationScheme
    from compressed_tensors import quantization as compressed

    auto_round = [
        field.name
        for kind in (SerializedCompressorConfig, QuantizationScheme)
        for field in dataclasses.fields(kind)
    ]
    libraries = [
        (verdicts.BITSANDBYTES, transformers_fields("BitsAndBytesConfig")),
        (verdicts.PACKED_INTEGERS, transformers_fields("GPTQConfig", bits=4)),
        (verdicts.PACKED_INTEGERS, transformers_fields("AwqConfig")),
        (verdicts.PACKED_INTEGERS, transformers_fields("AutoRoundConfig")),
        (verdicts.PACKED_INTEGERS, auto_round),
        (verdicts.FP8, transformers_fields("FineGrainedFP8Config")),
        (verdicts.MXFP4, transformers_fields("Mxfp4Config")),
        (verdicts.COMPRESSED_TENSORS, transformers_fields("CompressedTensorsConfig")),
        (verdicts.COMPRESSED_TENSORS, compressed.QuantizationConfig.model_fields),
        (verdicts.COMPRESSED_TENSORS_GROUP, compressed.QuantizationScheme.model_fields),
        (verdicts.COMPRESSED_TENSORS_WEIGHTS, compressed.QuantizationArgs.model_fields),
    ]
    assert all(fields for _, fields in libraries)
    assert not [field for known, fields in libraries for field in fields if field not in known]


def compressed_tensors(config=(), group=(), weights=()):
    group = {"weights": {"num_bits": 4, **dict(weights)}, **dict(group)}
    defaults = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    return defaults | {"config_groups": {"group_0": group}, **dict(config)}


@pytest.mark.parametrize(
    "make",
    [
        lambda new: {"quant_method": "bitsandbytes", "load_in_4bit": True, **new},
        lambda new: {"quant_method": "gptq", "bits": 4, **new},
        lambda new: {"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*mlp.*": new}},
        lambda new: {"quant_method": "awq", **new},
        lambda new: {"quant_method": "auto-round", "bits": 4, "extra_config": {"lm_head": new}},
        lambda new: {"quant_method": "fp8", **new},
        lambda new: {"quant_method": "mxfp4", **new},
        lambda new: compressed_tensors(config=new),
        lambda new: compressed_tensors(group=new),
        lambda new: compressed_tensors(weights=new),
    ],
)
def test_an_unknown_quantisation_setting_is_refused_if_it_is_switched_on(make):
    assert read_quantization({"quantization_config": make({"shuffle": False})}).name
    fields = {"quantization_config": make({"shuffle": True})}
    with pytest.raises(StartupError, match=r"sets shuffle.*--skip-check unknown-settings"):
        read_quantization(fields)
    with skipping(Check.UNKNOWN_SETTINGS):
        assert read_quantization(fields).name


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "gptq", "bits": 4, "rotation": "hadamard"}, "rotation"),
        ({"quant_method": "gptq", "bits": 4, "pack_dtype": "int16"}, "pack_dtype"),
        ({"quant_method": "fp8", "format": "float8_e5m2"}, "format"),
        ({"quant_method": "fp8", "weight_scale_semantics": "log"}, "weight_scale_semantics log"),
        ({"quant_method": "auto-round", "bits": 4, "data_type": "mx_fp"}, "mx_fp"),
        ({"quant_method": "auto-round", "bits": 4, "packing_format": "mlx"}, "mlx"),
        ({"quant_method": "auto-round", "bits": 4, "extra_config": {"a": {"bits": 2}}}, "2-bit"),
    ],
    ids=str,
)
def test_models_check_names_a_quantisation_setting_that_is_not_applied(
    llama, tmp_path, config, cause
):
    status, output = models_check(edited_copy(llama, tmp_path, quantization_config=config))
    assert status == 1 and cause in output
