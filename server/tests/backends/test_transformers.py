"""Tests the transformers backend against PEFT. `make sweep` tries every model type."""

import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file

from harness.adapters import edit_tensors, make_adapter, rename_tensors
from harness.architectures import compare_with_peft, reference, shrunk_model
from harness.driver import Request
from harness.families import RAW_LOGPROBS
from harness.forms import LLAMA, TRAINED_TOKENS
from harness.marks import slow, slow_except
from harness.models import edit_json, tiny_model
from harness.reference import TOLERANCE, driven_difference, load_peft
from lorabay.adapters.sources import operator_source
from lorabay.layers.kv_cache import block_bytes, block_size
from lorabay.models.loader import load_model, open_checkpoint
from lorabay.models.transformers import batching_probe
from lorabay.ops.matrix import WeightFormat
from lorabay.ops.reference import ReferenceBackend
from lorabay.utils.errors import AdapterError, StartupError

BATCHED = "in batches"
PER_REQUEST = "in lockstep, in chunks"
# What the log says about how each model type is run.
TYPES = {
    "gpt_neox": BATCHED,
    "phi": BATCHED,
    "falcon": BATCHED,
    "olmo2": BATCHED,
    "deepseek_v3": BATCHED,  # experts, and values that are narrower than keys
    "cohere2": BATCHED,  # windows, and scaled logits
    "bloom": BATCHED,  # ALiBi
    "mpt": BATCHED,
    "gpt_oss": BATCHED,  # sinks, and interleaved experts with biases
    "qwen3_next": BATCHED,  # the gated delta rule
    "gpt_neo": PER_REQUEST,
    "lfm2": BATCHED,  # convolutions
    "nemotron_h": BATCHED,  # Mamba-2, and experts without a gate
    "mamba": BATCHED,  # no attention at all
    "roberta": "from the start",
}


def make_request(handle=None, length=30, new_tokens=3):
    prompt = TRAINED_TOKENS + torch.randint(5, 256, (length,)).tolist()
    return Request(prompt, new_tokens, handle, scoring=RAW_LOGPROBS)


@torch.no_grad()
def max_logprob_difference(model, other, ids):
    logprobs = model(ids).logits.float().log_softmax(-1)
    other_logprobs = other(ids).logits.float().log_softmax(-1)
    return (logprobs - other_logprobs).abs().max()


def saved_in(dtype, model, directory):
    with edit_tensors(shutil.copytree(model, directory), "model.safetensors") as tensors:
        tensors |= {name: tensor.to(getattr(torch, dtype)) for name, tensor in tensors.items()}
    return directory


@pytest.fixture(params=["batched", "per-request"])
def make_transformers_driver(request, make_driver, monkeypatch):
    """Returns a function like `make_driver`, once for each mode of the transformers backend."""
    if request.param == "per-request":
        monkeypatch.setattr(batching_probe, "_UNPROBED_KEYS", ["vocab_size"])

    def make_transformers_driver(model, kernels="rust", **settings):
        driver = make_driver(model, kernels, model_impl="transformers", **settings)
        assert driver.info.model_impl == "transformers"
        assert driver.info.has_per_request_caches == (request.param == "per-request")
        return driver

    return make_transformers_driver


@pytest.mark.parametrize(
    "model_type",
    slow_except(TYPES, "deepseek_v3", "bloom", "lfm2", "nemotron_h", "mamba", "gpt_neo"),
)
def test_a_type_matches_peft(tmp_path, logged, model_type):
    pytest.importorskip("lorabay._native", reason="the extension module is not built")
    _, errors = compare_with_peft(shrunk_model(tmp_path / "model", model_type), tmp_path)
    assert all(error < TOLERANCE for error in errors)
    assert any(TYPES[model_type] in message for message in logged)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), mlp_bias=True)


class Form(NamedTuple):
    directory: Path
    reference: torch.nn.Module


@pytest.fixture(scope="module")
def forms(model, tmp_path_factory):
    """Maps each adapter form to its directory, and to PEFT's model with it."""
    root = tmp_path_factory.mktemp("forms")
    forms = {}
    for name, config in LLAMA.items():
        directory = make_adapter(model, root / name, **config)
        forms[name] = Form(directory, load_peft(model, directory, config.get("vocabulary")))
    return forms


def assert_forms_match(driver, forms, names, **sizes):
    handles = driver.download_all([forms[name].directory for name in names])
    requests = driver.run([make_request(handle, **sizes) for handle in handles])
    for name, request in zip(names, requests, strict=True):
        assert driven_difference(request, forms[name].reference) < TOLERANCE, name


def test_every_form_matches_peft_and_leaves_the_base_model_unchanged(
    make_transformers_driver, model, forms
):
    driver = make_transformers_driver(model)
    assert_forms_match(driver, forms, list(forms), length=4)
    [request] = driver.run([make_request(length=300)])
    assert driven_difference(request, load_peft(model)) < TOLERANCE


@pytest.mark.slow
@pytest.mark.gpu
def test_the_gpu_backend_matches_peft(make_transformers_driver, model, forms):
    driver = make_transformers_driver(model, "triton", steps_in_flight=2)
    assert_forms_match(driver, forms, ["larger-tokens"], length=0, new_tokens=1)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["bloom", "lfm2_moe", "nemotron_h"])
@pytest.mark.gpu
def test_states_and_experts_match_peft_on_the_gpu_backend(make_driver, tmp_path, model_type):
    model = shrunk_model(tmp_path / "model", model_type)
    adapter = make_adapter(model, tmp_path / "adapter", r=2, target_modules=["dense", "in_proj"])
    driver = make_driver(model, "triton")
    [request] = driver.run([Request([5, 6, 7], 2, driver.download(adapter), scoring=RAW_LOGPROBS)])
    assert driven_difference(request, reference(model, adapter)) < TOLERANCE


def test_all_requests_share_each_matmul(make_transformers_driver, model, forms, monkeypatch):
    pytest.importorskip("lorabay._native", reason="the extension module is not built")
    from lorabay.ops.cpu.eager import EagerOps

    def linear(ops, x, *others, real=EagerOps.linear):
        rows_per_call.append(len(x))
        return real(ops, x, *others)

    driver = make_transformers_driver(model)
    handles = driver.download_all([None, forms["plain"].directory, forms["patterns"].directory])
    driver.preload(handles)
    rows_per_call = []
    monkeypatch.setattr(EagerOps, "linear", linear)
    driver.run([Request([5] * length, 2, handle) for length, handle in enumerate(handles, 2)])
    num_layers = sum(target.kind == "linear" for target in driver.shard.target_modules)
    prefill = [2 + 3 + 4] * (num_layers - 1) + [3]  # the LM head gets each prompt's last token
    assert rows_per_call == prefill + [3] * num_layers


def test_a_module_that_keeps_state_within_a_pass_runs_one_request_at_a_time(
    make_driver, model, monkeypatch, logged
):
    from transformers.models.llama.modeling_llama import LlamaMLP

    def forward(self, x):
        self.gate = self.act_fn(self.gate_proj(x))
        up = self.up_proj(x)
        return self.down_proj(self.gate * up)

    monkeypatch.setattr(batching_probe, "_UNPROBED_KEYS", ["vocab_size"])
    monkeypatch.setattr(LlamaMLP, "forward", forward)
    driver = make_driver(model, "rust", model_impl="transformers")
    assert any("one at a time, in chunks" in message for message in logged)
    for request in driver.run([make_request(length=4), make_request(length=4)]):
        assert driven_difference(request, load_peft(model)) < TOLERANCE


def test_an_adapter_has_the_same_size_as_on_the_native_model(
    make_transformers_driver, make_driver, model, forms
):
    driver = make_transformers_driver(model)
    native = make_driver(model, "rust")
    for directory, _ in (forms["patterns"], forms["embedding"]):
        assert driver.size(driver.download(directory)) == native.size(native.download(directory))


@pytest.mark.parametrize("dtype", ["bfloat16", slow("float16")])
def test_16_bits_are_about_as_accurate_as_pefts(
    make_transformers_driver, model, forms, tmp_path, dtype
):
    driver = make_transformers_driver(saved_in(dtype, model, tmp_path / "model"), dtype=dtype)
    directory, in_float32 = forms["plain"]
    [request] = driver.run([make_request(driver.download(directory))])
    ids = torch.tensor([request.prompt + [token.id for token in request.output]])
    in_16_bits = load_peft(model, directory, dtype=getattr(torch, dtype))
    assert driven_difference(request, in_float32) < max_logprob_difference(
        in_float32, in_16_bits, ids
    )


def test_an_exception_in_forward_fails_only_its_request(
    make_transformers_driver, model, monkeypatch
):
    from transformers.models.llama.modeling_llama import LlamaModel

    def forward(self, input_ids, forward=LlamaModel.forward, **options):
        if 300 in input_ids:
            raise IndexError("no such token")
        return forward(self, input_ids, **options)

    driver = make_transformers_driver(model)
    bad = Request([7, 300], 2)
    good = make_request()
    monkeypatch.setattr(LlamaModel, "forward", forward)
    driver.run([bad, good], may_fail=True)
    assert "IndexError: no such token" in bad.error and not good.error
    monkeypatch.undo()
    assert driven_difference(good, load_peft(model)) < TOLERANCE


@pytest.mark.parametrize(
    ("model_type", "target", "cause"),
    [
        ("mamba", "dt_proj", "uses its weights without calling it"),
        ("opt", "embed_positions", "makes more of it than a plain embedding"),
    ],
)
def test_a_module_that_cannot_be_adapted_is_refused_by_name(
    make_driver, tmp_path, model_type, target, cause
):
    model = shrunk_model(tmp_path / "model", model_type)
    adapter = make_adapter(model, tmp_path / "adapter", target_modules=[target])
    with pytest.raises(AdapterError, match=f"{target} cannot be adapted, since the model {cause}"):
        make_driver(model, "rust").shard.loader.load(operator_source(str(adapter)))


def test_an_adapter_loaded_during_a_step_of_its_copy_keeps_its_norms(make_driver, tmp_path):
    model = shrunk_model(tmp_path / "model", "olmo2")
    adapter = make_adapter(
        model, tmp_path / "a", target_modules=["q_proj"], modules_to_save=["norm"]
    )
    driver = make_driver(model, "rust")
    first = driver.download(adapter)
    loader = driver.shard.loader
    sizes = []

    def read_again(layer, *_):
        if type(layer).__name__ == "Olmo2RMSNorm":
            sizes.append(loader.load(operator_source(str(adapter))).adapter.layout.size)

    with torch.nn.modules.module.register_module_forward_hook(read_again):
        driver.run([Request([5], 1, first)])
    assert set(sizes) == {driver.size(first)}


def test_image_placeholder_ids_are_embedded_as_in_transformers(make_driver, tmp_path):
    model = shrunk_model(tmp_path / "model", "gemma4")
    in_float32 = reference(model)
    request = make_request()
    request.prompt[5] = in_float32.config.image_token_id
    driver = make_driver(model, "rust")
    driver.run([request])
    assert (
        not driver.info.has_per_request_caches
        and driven_difference(request, in_float32) < TOLERANCE
    )


def test_roberta_serves_its_full_context_after_its_checkpoint_is_overwritten(make_driver, tmp_path):
    model = shrunk_model(tmp_path / "model", "roberta")
    copy = shutil.copytree(model, tmp_path / "copy")
    driver = make_driver(copy, "rust")
    with (copy / "model.safetensors").open("r+b") as file:
        file.write(bytes((copy / "model.safetensors").stat().st_size))
    prompt = torch.randint(5, 256, (driver.info.max_total_tokens,)).tolist()
    [request] = driver.run([Request(prompt[1:], 1, scoring=RAW_LOGPROBS)])
    assert len(prompt) == 510 and driven_difference(request, reference(model)) < TOLERANCE


@pytest.mark.slow
def test_rwkv_rescales_its_weights_in_bfloat16_too(make_driver, tmp_path):
    model = shrunk_model(tmp_path / "model", "rwkv")
    edit_json(model / "config.json", rescale_every=1)
    narrow = saved_in("bfloat16", model, tmp_path / "narrow")
    [request] = make_driver(narrow, "rust", dtype="bfloat16").run([make_request(new_tokens=1)])
    in_bfloat16 = load_peft(model, dtype=torch.bfloat16)
    ids = torch.tensor([request.prompt])
    in_float32 = reference(model)
    assert driven_difference(request, in_float32) < max_logprob_difference(
        in_float32, in_bfloat16, ids
    )


def test_an_adapter_may_have_the_names_of_an_older_transformers(make_driver, tmp_path):
    model = shrunk_model(tmp_path / "model", "gpt_neox")
    new = make_adapter(model, tmp_path / "new", target_modules=["lm_head"])
    old = shutil.copytree(new, tmp_path / "old")
    rename_tensors(old, lambda key: key.replace("lm_head", "embed_out"))
    driver = make_driver(model, "rust")
    [request] = driver.run([make_request(driver.download(old))])
    assert driven_difference(request, reference(model, new)) < TOLERANCE


def test_longrope_chooses_its_factors_for_each_request(make_transformers_driver, tmp_path):
    """The long prompt's first chunks end within the trained length, beside short requests."""
    rope = {"rope_type": "longrope", "short_factor": [1, 1.5, 2] * 2, "long_factor": [9] * 6}
    fields = {"rope_parameters": rope, "original_max_position_embeddings": 100, "pad_token_id": 0}
    model = tiny_model(tmp_path, "phi3", **fields)
    driver = make_transformers_driver(model)
    assert (driver.info.longrope_threshold, driver.info.max_total_tokens) == (100, 8192)
    for request in driver.run(
        [make_request(length=length, new_tokens=6) for length in (20, 130, 60)]
    ):
        assert driven_difference(request, load_peft(model)) < TOLERANCE


@pytest.mark.parametrize("model_type", ["lfm2", "mamba"])
def test_a_requests_blocks_account_for_its_cache_and_state(tmp_path, monkeypatch, model_type):
    monkeypatch.setattr(batching_probe, "_UNPROBED_KEYS", ["vocab_size"])
    format = WeightFormat(torch.float32)
    model = load_model(open_checkpoint(str(shrunk_model(tmp_path, model_type))), format)
    backend = ReferenceBackend(format)
    tokens = block_size(model.cache_specs, backend, model.context_length)
    size = sum(block_bytes(spec, backend, tokens) for spec in model.cache_specs)
    for length in (1, tokens if tokens < 500 else 9, 200):
        cache = reference(tmp_path)(torch.ones(1, length, dtype=torch.int64), use_cache=True).cache
        parts = [part for layer in cache.layers for part in vars(layer).values()]
        parts += [tensor for part in parts if isinstance(part, dict) for tensor in part.values()]
        held = sum(part.nbytes for part in parts if isinstance(part, torch.Tensor))
        assert 0 < held <= -(-length // tokens) * size <= 2 * held + size


def pickled(model):
    for path in model.glob("*.safetensors"):
        torch.save(load_file(path), path.with_suffix(".bin"))
        path.unlink()
    index = model / "model.safetensors.index.json"
    (model / "pytorch_model.bin.index.json").write_text(
        index.read_text().replace(".safetensors", ".bin")
    )
    index.unlink()


@pytest.mark.parametrize("change", [lambda model: None, pickled], ids=["safetensors", "pickles"])
def test_custom_code_and_adapters_in_a_checkpoint_are_ignored(make_driver, tmp_path, change):
    """Llama with ReLU is not native, so it falls back to the transformers backend."""
    model = tiny_model(tmp_path / "model", hidden_act="relu", file_size="100kB")
    plain = load_peft(model)
    shutil.copytree(make_adapter(model, tmp_path / "adapter"), model, dirs_exist_ok=True)
    (model / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    code = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    edit_json(model / "config.json", auto_map=code, attn_implementation="acme/kernel")
    change(model)
    driver = make_driver(model, "rust")
    [request] = driver.run([make_request()])
    assert driver.info.model_impl == "transformers" and not (tmp_path / "ran").exists()
    assert driven_difference(request, plain) < TOLERANCE


@pytest.mark.parametrize(
    ("model_type", "fields", "cause"),
    [
        ("electra", {"is_decoder": False}, "not causal"),
        ("bart", {"is_encoder_decoder": True}, "an encoder and a decoder"),
        ("phi", {"model_type": "acme"}, "'acme' is not a causal language model"),
        ("phi", {"num_hidden_layers": 5}, "no tensor model.layers.4"),
        ("phi", {"intermediate_size": 50}, "cannot load"),
    ],
    ids=str,
)
def test_an_unsupported_model_is_refused(tmp_path, model_type, fields, cause):
    edit_json(shrunk_model(tmp_path, model_type) / "config.json", **fields)
    with pytest.raises(StartupError, match=cause):
        load_model(open_checkpoint(str(tmp_path)), WeightFormat(torch.float32))


def test_quantised_weights_are_refused_though_transformers_would_cast_them(tmp_path):
    with edit_tensors(shrunk_model(tmp_path, "phi"), "model.safetensors") as tensors:
        tensors["lm_head.weight"] = tensors["lm_head.weight"].to(torch.int8)
    with pytest.raises(StartupError, match="quantised"):
        load_model(open_checkpoint(str(tmp_path)), WeightFormat(torch.float32))
