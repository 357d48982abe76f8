"""Tests that an adapter's ordinary files load, and that errors name what is wrong in others."""

import codecs
import dataclasses
import json
import pickle
import shutil
import subprocess
import sys
import zipfile

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file

from harness.adapters import edit_config, edit_tensors, make_adapter
from harness.marks import slow
from lorabay.adapters.formats import config
from lorabay.adapters.formats.registry import read_config
from lorabay.adapters.formats.weights import read_weights
from lorabay.utils.errors import AdapterError, AdapterTooLarge

Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def original(llama, tmp_path_factory):
    return make_adapter(llama, tmp_path_factory.mktemp("original"), lora_alpha=32)


@pytest.fixture
def directory(original, tmp_path):
    return shutil.copytree(original, tmp_path / "adapter")


@pytest.mark.parametrize(
    "fields",
    [
        {"enable_lora": None, "merge_weights": False, "unsloth_training_method": "lora"},
        {"auto_mapping": {"unsloth_fixed": True}, "megatron_core": "megatron.core"},
        {"qalora_group_size": 16, "loftq_config": {}, "modules_to_save": []},
        {"fan_in_fan_out": None, "lora_alpha": 32.0, "revision": "unsloth"},
        {"inference_mode": False, "task_type": None},
        {"task_type": "SEQ_2_SEQ_LM", "base_model_name_or_path": "unsloth/other-bnb-4bit"},
        {"use_qlora": True, "use_relora": True, "use_mora": False, "invocation_string": ""},
        {"target_modules": "^(?!.*vision).*_proj$", "init_lora_weights": "gaussian"},
        {"rank_pattern": None, "alpha_pattern": None, "use_dora": None},
        {"a_key_that_peft_never_had": "on"},
    ],
    ids=str,
)
def test_harmless_fields_change_nothing(load, original, directory, fields):
    assert load(edit_config(directory, **fields)).digest == load(original).digest


def test_a_configs_encoding_and_line_endings_change_nothing(load, original, directory):
    torchtune = {"peft_type": "LORA", "target_modules": ["q_proj"], "lora_alpha": 32, "r": 8}
    text = "\r\n" + json.dumps(torchtune, indent=2).replace("\n", "\r\n\r\n") + "\r\n"
    largest = text.encode().ljust(4 << 20)
    for content in (codecs.BOM_UTF8 + text.encode(), text.encode("utf-16"), largest):
        (directory / "adapter_config.json").write_bytes(content)
        assert load(directory).digest == load(original).digest


def test_neighbouring_files_and_training_state_are_ignored(load, original, directory):
    (directory / "config.json").write_text('{"learning_rate": 1e-4}')
    (directory / "checkpoint-10").mkdir()
    with edit_tensors(directory) as tensors:
        tensors[f"{Q_PROJ}.lora_velora_embed"] = torch.ones(3)
        tensors[f"{Q_PROJ}.lora_monteclora_sampler.std"] = torch.ones(3)
    assert load(directory).digest == load(original).digest
    (directory / "config.json").write_text("not even JSON")
    assert load(directory).task.info.generates


def test_the_digest_depends_on_lora_alpha(load, original, directory):
    assert load(edit_config(directory, lora_alpha=16)).digest != load(original).digest


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("peft_type", "ADALORA"),
        ("peft_type", None),
        *(("init_lora_weights", value) for value in ("pissa_niter_4", "corda")),
        *(("init_lora_weights", value) for value in ("astra", "loftq", "lora_ga")),
        ("alora_invocation_tokens", [1, "2"]),
        ("target_parameters", ["mlp.experts"]),
        ("layer_replication", [[0, 2], [1, 2]]),
        ("kasa_config", {}),
        ("use_bdlora", {"nblocks": 2}),
        ("use_qalora", True),
        ("arrow_config", {"top_k": 3}),
        ("enable_lora", [True, False, True]),
        *(("task_type", value) for value in ("SEQ_CLS", "QUESTION_ANS")),
        ("lora_parameters", {"rank": 8}),
        ("lora_alpha", 0),
        ("lora_alpha", float("nan")),
        ("lora_alpha", "16"),
        ("rank_pattern", {"(": 4}),
        ("use_rslora", "yes"),
        pytest.param("modules_to_save", ["a"] * 4097, id="many-modules"),
    ],
    ids=str,
)
def test_an_unsupported_config_field_is_refused_by_name(load, directory, field, value):
    with pytest.raises(AdapterError, match=field):
        load(edit_config(directory, **{field: value}))


def test_every_field_of_peft_is_accounted_for():
    assert {field.name for field in dataclasses.fields(LoraConfig)} <= config._KNOWN


@pytest.fixture
def newer_peft(monkeypatch):
    """Makes `qalora_group_size` a field that came with a later release of PEFT."""
    monkeypatch.setattr(config, "_KNOWN", config._KNOWN - {"qalora_group_size"})
    monkeypatch.setattr(config, "_COVERED_PEFT_VERSION", "0")
    config.peft_defaults.cache_clear()
    yield
    config.peft_defaults.cache_clear()


def test_constructing_the_loader_reads_pefts_defaults(loader, newer_peft):
    dataclasses.replace(loader)
    assert config.peft_defaults.cache_info().currsize == 1
    assert config.peft_defaults() == {"qalora_group_size": LoraConfig.qalora_group_size}


def test_the_covered_release_of_peft_is_not_imported(monkeypatch):
    monkeypatch.setattr(config, "_COVERED_PEFT_VERSION", config.metadata.version("peft"))
    monkeypatch.setitem(sys.modules, "peft", None)
    assert config.peft_defaults.__wrapped__() == {}


def test_listing_an_adapter_for_an_upload_imports_no_torch(directory):
    script = f"""
import sys
from pathlib import Path
from lorabay.adapters.formats import contents, export, other_files
with export.as_uploadable(Path({str(directory)!r})) as directory:
    assert "adapter_model.safetensors" in contents.present(directory)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_an_unknown_field_starts_no_process(load, directory, monkeypatch, logged):
    config.peft_defaults.cache_clear()
    monkeypatch.delattr("subprocess.Popen._execute_child")
    load(edit_config(directory, a_trainers_setting="on"))
    assert any("a_trainers_setting" in message for message in logged)


def test_a_misspelt_task_type_logs_a_warning(load, original, directory, logged):
    assert load(edit_config(directory, task_type="CASUAL_LM")).digest == load(original).digest
    assert any("CASUAL_LM" in message for message in logged)


def test_a_new_peft_field_is_refused_unless_it_has_its_default(
    load, original, directory, newer_peft
):
    assert load(edit_config(directory, qalora_group_size=16)).digest == load(original).digest
    with pytest.raises(AdapterError, match="qalora_group_size"):
        load(edit_config(directory, qalora_group_size=32))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"r": 4}, "r = 4"), ({"use_dora": True}, "magnitude"), ({"lora_bias": True}, "lora_B.bias")],
)
def test_a_config_that_contradicts_its_tensors_is_refused(load, directory, fields, cause):
    with pytest.raises(AdapterError, match=cause):
        load(edit_config(directory, **fields))


def rename(tensors, where):
    for key in [key for key in tensors if where in key]:
        tensors[key.replace("model.layers", "model.decoder.layers")] = tensors.pop(key)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda t: rename(t, ""), "decoder.*more"),
        (lambda t: rename(t, Q_PROJ), "decoder"),
        (lambda t: t.pop(f"{Q_PROJ}.lora_B.weight"), "q_proj lacks its lora_B"),
        (lambda t: t.update({f"{Q_PROJ}.lora_E": torch.ones(8, 1)}), "lora_E"),
        (lambda t: t.update({f"{Q_PROJ}.lora_A.default.weight": torch.ones(1)}), "contradicts"),
        (
            lambda t: t.update({f"{Q_PROJ}.lora_A.{n}.weight": torch.ones(1) for n in "ab"}),
            "several.*a, b",
        ),
        (lambda t: t.update({key: torch.empty(0) for key in t}), "empty.*ZeRO-3"),
        (lambda t: t.update({f"{Q_PROJ}.lora_magnitude_vector": torch.ones(72)}), "magnitude"),
        (lambda t: t.update({f"{Q_PROJ}.base_layer.bias": torch.ones(72)}), "bias for .*q_proj"),
        (lambda t: t.update({"base_model.model.score.weight": torch.ones(2, 72)}), "score"),
        (lambda t: t.update({f"{Q_PROJ}.lora_A.weight": torch.ones(8, 64)}), r"q_proj.*\[8, 72\]"),
        (lambda t: t.update({f"{Q_PROJ}.lora_A.weight": torch.ones(8, 72, 1)}), "shape"),
        (lambda t: t.update({f"{Q_PROJ}.lora_A.weight": torch.ones(8, 72).char()}), "int8"),
        (
            lambda t: t[f"{Q_PROJ}.lora_A.weight"][3, 5].fill_(torch.nan),
            "lora_A.weight has non-finite",
        ),
        (lambda t: t[f"{Q_PROJ}.lora_B.weight"][3, 5].fill_(-torch.inf), "non-finite"),
        (lambda t: t.clear(), "no tensors.*ZeRO-3"),
    ],
)
def test_no_tensor_is_silently_dropped_or_misread(load, directory, damage, cause):
    with edit_tensors(directory) as tensors:
        damage(tensors)
    with pytest.raises(AdapterError, match=cause):
        load(directory)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("adapter_model.safetensors", lambda data: data[:-100], "cannot read adapter_model"),
        ("adapter_model.safetensors", lambda _: b"version https://git-lfs.github.com/", "Git LFS"),
        ("adapter_config.json", lambda data: data[:-9], "not valid JSON"),
        ("adapter_config.json", lambda _: b"[" * 100_000, "not valid JSON"),
        ("adapter_config.json", lambda _: b"[]", "JSON object"),
        ("adapter_config.json", lambda data: data.ljust((4 << 20) + 1), "limit is 4194304"),
    ],
)
def test_a_damaged_file_is_named(load, directory, name, change, cause):
    (directory / name).write_bytes(change((directory / name).read_bytes()))
    with pytest.raises(AdapterError, match=cause):
        load(directory)


def test_a_pickle_loads_without_running_code(load, original, directory):
    class RunsCode:
        def __reduce__(self):
            return open, (str(directory / "executed"), "w")

    (directory / "adapter_model.safetensors").unlink()
    with pytest.raises(AdapterError, match="neither"):
        load(directory)
    torch.save(load_file(original / "adapter_model.safetensors"), directory / "adapter_model.bin")
    assert load(directory).digest == load(original).digest
    torch.save({"weight": RunsCode()}, directory / "adapter_model.bin")
    with pytest.raises(AdapterError, match="more than tensors"):
        load(directory)
    assert not (directory / "executed").exists()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_a_pickle_is_read_as_torch_reads_it(tmp_path, dtype):
    whole = torch.randn(6, 8).to(dtype)
    tensors = torch.nn.Linear(2, 3).state_dict()
    tensors |= {"whole": whole, "tied": whole, "view": whole.T[1::2, 2:], "scalar": whole[1, 1]}
    tensors |= {"empty": torch.empty(0, 3), "parameter": torch.nn.Parameter(whole + 1)}
    torch.save(tensors, tmp_path / "adapter_model.bin")
    torch.testing.assert_close(read_weights(tmp_path), dict(tensors), rtol=0, atol=0)


def repack(path, code=None, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in entries.items():
            archive.writestr(name, code if code and name.endswith("data.pkl") else content)


def as_a_key(tuples):
    """Returns a pickle with nested tuples as a dict key. Hashing them exhausts time or stack."""
    code = pickle.EMPTY_DICT + pickle.EMPTY_TUPLE + tuples + pickle.NONE + pickle.SETITEM
    return code + pickle.STOP


DOUBLED = pickle.BINPUT + b"\0" + pickle.BINGET + b"\0" + pickle.TUPLE2


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        slow(lambda path: repack(path, as_a_key(DOUBLED * 60)), "2 seconds"),
        (lambda path: repack(path, as_a_key(pickle.TUPLE1 * 1_000_000)), "cannot read"),
        (lambda path: repack(path, compression=zipfile.ZIP_DEFLATED), "compressed"),
        (lambda path: torch.save({"a": torch.ones(1).expand(10**6, 10**6)}, path), "far larger"),
        (lambda path: torch.save({"a": torch.ones(1).char()}, path), "CharStorage"),
        (lambda path: torch.save([torch.ones(1)], path), "dictionary"),
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "not a zip file"),
    ],
)
def test_a_malformed_or_expensive_pickle_is_refused(tmp_path, change, cause):
    path = tmp_path / "adapter_model.bin"
    torch.save({"a": torch.zeros(1000)}, path)
    change(path)
    with pytest.raises(AdapterError, match=cause):
        read_weights(tmp_path)


def test_a_pattern_for_each_module_of_a_70b_model_is_within_the_limits(directory):
    names = [f"self_attn.{kind}_proj" for kind in "qkvo"] + ["mlp.up", "mlp.gate", "mlp.down"]
    modules = [f"model.layers.{layer}.{name}" for layer in range(80) for name in names]
    ranks = {module: rank for rank, module in enumerate(modules, 1)}
    saved = read_config(edit_config(directory, rank_pattern=ranks))
    sizes = saved.ranks_and_scales({module: [module] for module in modules})
    assert sizes == {module: (rank, 32 / rank) for module, rank in ranks.items()}


def test_the_pool_size_does_not_depend_on_the_saved_dtype(load, original, directory):
    with edit_tensors(directory) as tensors:
        elements = sum(tensor.numel() for tensor in tensors.values())
        tensors.update({key: tensor.bfloat16() for key, tensor in tensors.items()})
    size = load(original).size
    assert load(directory).size == size == pytest.approx(4 * elements, rel=0.1)
    assert load(directory, pool_bytes=size).size == size
    with pytest.raises(AdapterTooLarge):
        load(directory, pool_bytes=size - 1)


POOLING_MODULES = [
    {"type": "sentence_transformers.models.Transformer", "path": ""},
    {"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"},
]


def with_pooling_files(directory, files, prefix=""):
    for name, content in (
        {"modules.json": POOLING_MODULES, "1_Pooling/config.json": {}} | files
    ).items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(prefix + json.dumps(content, indent=1), newline="\r\n")
    return directory


def test_pooling_files_with_a_bom_and_crlf_load(load, original, directory):
    flags = {"pooling_mode_max_tokens": True, "pooling_mode_cls_token": True}
    layout = load(with_pooling_files(directory, {"1_Pooling/config.json": flags}, "\ufeff"))
    assert layout.task.modes == ("cls", "max") and layout.digest != load(original).digest


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"modules.json": {}}, "list of objects"),
        ({"modules.json": [*POOLING_MODULES, {"type": "my.Router\ud800"}]}, "my.Router"),
        ({"modules.json": [POOLING_MODULES[0], POOLING_MODULES[1] | {"path": "../other"}]}, "path"),
        ({"1_Pooling/config.json": {"pooling_mode": [{}]}}, "pooling_mode"),
        ({"sentence_bert_config.json": {"max_seq_length": 2**40}}, "max_seq_length"),
        ({"config_sentence_transformers.json": {"prompts": {"query": "\ud800"}}}, "query"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_adapter_whose_pooling_is_unusable_still_generates(load, directory, files, cause):
    info = load(with_pooling_files(directory, files)).task.info
    assert info.generates and cause in info.pooling_refusal
