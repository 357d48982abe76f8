"""Models that transformers runs, against PEFT. `make sweep` tries every type that it has."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from harness.adapters import edit_tensors, make_adapter, rename_tensors
from harness.architectures import differences, reference, shrunk_model
from harness.driver import Request
from harness.forms import LLAMA, TRAINED_TOKENS
from harness.models import edit_json, tiny_model
from harness.reference import TOLERANCE, driven_difference, load_peft
from lorabay.adapters.sources import operator_source
from lorabay.layers.kv_cache import block_bytes, block_size
from lorabay.models.loader import load_model, open_checkpoint
from lorabay.models.transformers import probe
from lorabay.ops.matrix import WeightFormat
from lorabay.ops.reference import ReferenceBackend
from lorabay.proto.shard_pb2 import LogprobsParams
from lorabay.utils.errors import AdapterError, StartupError

SCORED = LogprobsParams(mode=LogprobsParams.RAW, prompt_logprobs=True)
BATCHED, ALONE = "in batches", "one request at a time, in chunks"
# How each is run.
TYPES = {
    "gpt_neox": BATCHED,
    "phi": BATCHED,
    "falcon": BATCHED,
    "olmo2": BATCHED,
    "deepseek_v3": BATCHED,  # experts, and values that are narrower than keys
    "cohere2": BATCHED,  # windows, and scaled logits
    "bloom": ALONE,
    "gpt_oss": ALONE,  # sinks
    "qwen3_5_text": ALONE,
    "nemotron_h": ALONE,
    "mamba": "token by token",
    "roberta": "from the start",
}


def scored(handle=None, length=30, new_tokens=3):
    prompt = TRAINED_TOKENS + torch.randint(5, 256, (length,)).tolist()
    return Request(prompt, new_tokens, handle, scoring=SCORED)


@pytest.fixture(params=["batched", "alone"])
def through_transformers(request, drive, monkeypatch):
    """As `drive`, in each way of running a model that could be batched."""
    if request.param == "alone":
        monkeypatch.setattr(probe, "_UNPROBED_KEYS", ["vocab_size"])

    def through_transformers(model, kernels="rust", **settings):
        driver = drive(model, kernels, model_impl="transformers", **settings)
        assert driver.info.model_impl == "transformers"
        assert driver.info.has_per_request_caches == (request.param == "alone")
        return driver

    return through_transformers


@pytest.mark.parametrize("model_type", TYPES)
def test_a_type_matches_peft(tmp_path, logged, model_type):
    pytest.importorskip("lorabay._native", reason="the extension module is not built")
    _, errors = differences(shrunk_model(tmp_path / "model", model_type), tmp_path)
    assert all(error < TOLERANCE for error in errors)
    assert any(TYPES[model_type] in message for message in logged)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), mlp_bias=True)


@pytest.fixture(scope="module")
def forms(model, tmp_path_factory):
    """Each form's directory, and PEFT's model with it."""
    root = tmp_path_factory.mktemp("forms")
    folders = {name: make_adapter(model, root / name, **form) for name, form in LLAMA.items()}
    return {n: (f, load_peft(model, f, LLAMA[n].get("vocabulary"))) for n, f in folders.items()}


def assert_forms_match(driver, forms, names, **sizes):
    requests = driver.run([scored(driver.download(forms[name][0]), **sizes) for name in names])
    for name, request in zip(names, requests, strict=True):
        assert driven_difference(request, forms[name][1]) < TOLERANCE, name


def test_every_form_matches_peft_in_one_batch_and_leaves_the_base_alone(
    through_transformers, model, forms
):
    assert_forms_match(driver := through_transformers(model), forms, list(forms), length=4)
    [request] = driver.run([scored(length=300)])
    assert driven_difference(request, load_peft(model)) < TOLERANCE


def test_the_layout_and_the_ops_of_a_gpu_serve_it_too(through_transformers, model, forms):
    driver = through_transformers(model, "triton", steps_in_flight=2)
    assert_forms_match(driver, forms, ["larger-tokens"], length=0, new_tokens=1)


def test_an_adapter_takes_the_bytes_that_it_takes_natively(
    through_transformers, drive, model, forms
):
    ours, native = through_transformers(model), drive(model, "rust")
    for folder, _ in (forms["patterns"], forms["embedding"]):
        assert ours.size(ours.download(folder)) == native.size(native.download(folder))


def test_bfloat16_is_about_as_accurate_as_pefts(through_transformers, model, forms):
    driver, (folder, exact) = through_transformers(model, dtype="bfloat16"), forms["plain"]
    [request] = driver.run([scored(driver.download(folder))])
    ids = torch.tensor([request.prompt + [token.id for token in request.output]])
    narrow = load_peft(model, folder, dtype=torch.bfloat16)
    with torch.no_grad():
        exact_all, narrow_all = (m(ids).logits.float().log_softmax(-1) for m in (exact, narrow))
    assert driven_difference(request, exact) < (exact_all - narrow_all).abs().max()


def test_a_request_that_the_module_fails_on_fails_alone(through_transformers, model, monkeypatch):
    from transformers.models.llama.modeling_llama import LlamaModel

    def forward(self, input_ids, forward=LlamaModel.forward, **options):
        if 300 in input_ids:
            raise IndexError("no such token")
        return forward(self, input_ids, **options)

    driver, bad, good = through_transformers(model), Request([7, 300], 2), scored()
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
def test_a_module_that_no_patch_describes_is_refused_by_name(
    drive, tmp_path, model_type, target, cause
):
    model = shrunk_model(tmp_path / "model", model_type)
    adapter = make_adapter(model, tmp_path / "adapter", target_modules=[target])
    with pytest.raises(AdapterError, match=f"{target} cannot be adapted, since the model {cause}"):
        drive(model, "rust").shard.loader.load(operator_source(str(adapter)))


def test_an_adapter_keeps_its_norms_when_it_is_read_while_its_twin_runs(drive, tmp_path):
    model = shrunk_model(tmp_path / "model", "olmo2")
    adapter = make_adapter(
        model, tmp_path / "a", target_modules=["q_proj"], modules_to_save=["norm"]
    )
    driver, sizes = drive(model, "rust"), []
    first, loader = driver.download(adapter), driver.shard.loader

    def read_again(layer, *_):
        if type(layer).__name__ == "Olmo2RMSNorm":
            sizes.append(loader.load(operator_source(str(adapter))).adapter.layout.size)

    with torch.nn.modules.module.register_module_forward_hook(read_again):
        driver.run([Request([5], 1, first)])
    assert set(sizes) == {driver.size(first)}


def test_the_ids_that_a_model_embeds_in_place_of_an_images_are_used(drive, tmp_path):
    exact, request = reference(model := shrunk_model(tmp_path / "model", "gemma4")), scored()
    request.prompt[5] = exact.config.image_token_id
    (driver := drive(model, "rust")).run([request])
    assert not driver.info.has_per_request_caches and driven_difference(request, exact) < TOLERANCE


def test_roberta_reaches_its_stated_context_after_its_file_is_written_over(drive, tmp_path):
    model = shrunk_model(tmp_path / "model", "roberta")
    driver = drive(copy := shutil.copytree(model, tmp_path / "copy"), "rust")
    with (copy / "model.safetensors").open("r+b") as file:
        file.write(bytes((copy / "model.safetensors").stat().st_size))
    prompt = torch.randint(5, 256, (driver.info.max_total_tokens,)).tolist()
    [request] = driver.run([Request(prompt[1:], 1, scoring=SCORED)])
    assert len(prompt) == 510 and driven_difference(request, reference(model)) < TOLERANCE


def test_rwkv_rescales_its_weights_in_bfloat16_too(drive, tmp_path):
    edit_json((model := shrunk_model(tmp_path / "model", "rwkv")) / "config.json", rescale_every=1)
    [request] = drive(model, "rust", dtype="bfloat16").run([scored(new_tokens=1)])
    narrow = load_peft(model, dtype=torch.bfloat16)
    ids, exact = torch.tensor([request.prompt]), reference(model)
    with torch.no_grad():
        exact_all, narrow_all = (m(ids).logits.float().log_softmax(-1) for m in (exact, narrow))
    assert driven_difference(request, exact) < (exact_all - narrow_all).abs().max()


def test_an_adapter_may_have_the_names_of_an_older_transformers(drive, tmp_path):
    model = shrunk_model(tmp_path / "model", "gpt_neox")
    new = make_adapter(model, tmp_path / "new", target_modules=["lm_head"])
    old = shutil.copytree(new, tmp_path / "old")
    rename_tensors(old, lambda key: key.replace("lm_head", "embed_out"))
    driver = drive(model, "rust")
    [request] = driver.run([scored(driver.download(old))])
    assert driven_difference(request, reference(model, new)) < TOLERANCE


def test_longrope_takes_the_factors_of_each_requests_length(through_transformers, tmp_path):
    """The long prompt's first chunks end within the trained length, beside short requests."""
    rope = {"rope_type": "longrope", "short_factor": [1, 1.5, 2] * 2, "long_factor": [9] * 6}
    fields = {"rope_parameters": rope, "original_max_position_embeddings": 100, "pad_token_id": 0}
    driver = through_transformers(model := tiny_model(tmp_path, "phi3", **fields))
    assert (driver.info.longrope_threshold, driver.info.max_total_tokens) == (100, 8192)
    for request in driver.run([scored(length=length, new_tokens=6) for length in (20, 130, 60)]):
        assert driven_difference(request, load_peft(model)) < TOLERANCE


@pytest.mark.parametrize("model_type", ["lfm2", "mamba"])
def test_the_blocks_of_a_request_pay_for_its_cache_and_state(tmp_path, model_type):
    format = WeightFormat(torch.float32)
    model = load_model(open_checkpoint(str(shrunk_model(tmp_path, model_type))), format)
    tokens = block_size(
        model.cache_specs, backend := ReferenceBackend(format), model.context_length
    )
    size = sum(block_bytes(spec, backend, tokens) for spec in model.cache_specs)
    for length in (1, tokens if tokens < 500 else 9, 200):
        cache = reference(tmp_path)(torch.ones(1, length, dtype=torch.int64), use_cache=True).cache
        parts = [part for layer in cache.layers for part in vars(layer).values()]
        parts += [each for part in parts if isinstance(part, dict) for each in part.values()]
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
def test_of_a_models_files_only_the_config_and_weights_count(drive, tmp_path, change):
    """A native family leaves to transformers what it does not implement."""
    model = tiny_model(tmp_path / "model", hidden_act="relu", file_size="100kB")
    plain = load_peft(model)
    shutil.copytree(make_adapter(model, tmp_path / "adapter"), model, dirs_exist_ok=True)
    (model / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    code = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_json(model / "config.json", auto_map=code, attn_implementation="acme/kernel")
    change(model)
    [request] = (driver := drive(model, "rust")).run([scored()])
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
def test_what_would_not_be_exact_is_refused(tmp_path, model_type, fields, cause):
    edit_json(shrunk_model(tmp_path, model_type) / "config.json", **fields)
    with pytest.raises(StartupError, match=cause):
        load_model(open_checkpoint(str(tmp_path)), WeightFormat(torch.float32))


def test_quantised_weights_are_refused_though_transformers_would_cast_them(tmp_path):
    with edit_tensors(shrunk_model(tmp_path, "phi"), "model.safetensors") as tensors:
        tensors["lm_head.weight"] = tensors["lm_head.weight"].to(torch.int8)
    with pytest.raises(StartupError, match="quantised"):
        load_model(open_checkpoint(str(tmp_path)), WeightFormat(torch.float32))
