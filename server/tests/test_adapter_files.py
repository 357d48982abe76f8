"""Ordinary files load, and everything else is refused by name."""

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
from lorabay.adapters.formats import config
from lorabay.adapters.formats.registry import read_config
from lorabay.adapters.formats.weights import read_weights
from lorabay.utils.errors import AdapterError, AdapterTooLarge

Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def clean(llama, tmp_path_factory):
    return make_adapter(llama, tmp_path_factory.mktemp("clean"), lora_alpha=32)


@pytest.fixture
def folder(clean, tmp_path):
    return shutil.copytree(clean, tmp_path / "adapter")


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
def test_harmless_fields_change_nothing(load, clean, folder, fields):
    assert load(edit_config(folder, **fields)).digest == load(clean).digest


def test_a_config_as_people_save_it_changes_nothing(load, clean, folder):
    torchtune = {"peft_type": "LORA", "target_modules": ["q_proj"], "lora_alpha": 32, "r": 8}
    text = "\r\n" + json.dumps(torchtune, indent=2).replace("\n", "\r\n\r\n") + "\r\n"
    largest = text.encode().ljust(4 << 20)
    for content in (codecs.BOM_UTF8 + text.encode(), text.encode("utf-16"), largest):
        (folder / "adapter_config.json").write_bytes(content)
        assert load(folder).digest == load(clean).digest


def test_neighbouring_files_and_training_state_are_ignored(load, clean, folder):
    (folder / "config.json").write_text('{"learning_rate": 1e-4}')
    (folder / "checkpoint-10").mkdir()
    with edit_tensors(folder) as tensors:
        tensors[f"{Q}.lora_velora_embed"] = torch.ones(3)
        tensors[f"{Q}.lora_monteclora_sampler.std"] = torch.ones(3)
    assert load(folder).digest == load(clean).digest
    (folder / "config.json").write_text("not even JSON")
    assert load(folder).task.info.generates


def test_the_digest_follows_alpha(load, clean, folder):
    assert load(edit_config(folder, lora_alpha=16)).digest != load(clean).digest


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("peft_type", "ADALORA"),
        ("peft_type", None),
        *(("init_lora_weights", v) for v in ("pissa_niter_4", "corda")),
        *(("init_lora_weights", v) for v in ("astra", "loftq", "lora_ga")),
        ("alora_invocation_tokens", [1, "2"]),
        ("target_parameters", ["mlp.experts"]),
        ("layer_replication", [[0, 2], [1, 2]]),
        ("kasa_config", {}),
        ("use_bdlora", {"nblocks": 2}),
        ("use_qalora", True),
        ("arrow_config", {"top_k": 3}),
        ("enable_lora", [True, False, True]),
        *(("task_type", v) for v in ("SEQ_CLS", "QUESTION_ANS")),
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
def test_other_forms_are_refused_by_name(load, folder, field, value):
    with pytest.raises(AdapterError, match=field):
        load(edit_config(folder, **{field: value}))


def test_every_field_of_peft_is_accounted_for():
    assert {field.name for field in dataclasses.fields(LoraConfig)} <= config._KNOWN


def test_constructing_the_loader_reads_pefts_defaults(loader):
    config.peft_defaults.cache_clear()
    dataclasses.replace(loader)
    assert config.peft_defaults.cache_info().currsize == 1
    fields = {field.name: field.default for field in dataclasses.fields(LoraConfig)}
    assert config.peft_defaults() == {
        name: None if default is dataclasses.MISSING else default
        for name, default in fields.items()
    }


def test_listing_an_adapter_for_an_upload_imports_no_torch(folder):
    script = f"""
import sys
from pathlib import Path
from lorabay.adapters.formats import contents, export, other_files
with export.as_uploadable(Path({str(folder)!r})) as directory:
    assert "adapter_model.safetensors" in contents.present(directory)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_an_unknown_field_starts_no_process(load, folder, monkeypatch, logged):
    config.peft_defaults.cache_clear()
    monkeypatch.delattr("subprocess.Popen._execute_child")
    load(edit_config(folder, a_trainers_own="on"))
    assert any("a_trainers_own" in message for message in logged)


def test_a_misspelt_task_earns_a_warning(load, clean, folder, logged):
    assert load(edit_config(folder, task_type="CASUAL_LM")).digest == load(clean).digest
    assert any("CASUAL_LM" in message for message in logged)


def test_a_newer_field_of_peft_is_refused_only_when_on(load, clean, folder, monkeypatch):
    monkeypatch.setattr(config, "_KNOWN", config._KNOWN - {"qalora_group_size"})
    assert load(edit_config(folder, qalora_group_size=16)).digest == load(clean).digest
    with pytest.raises(AdapterError, match="qalora_group_size"):
        load(edit_config(folder, qalora_group_size=32))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"r": 4}, "r = 4"), ({"use_dora": True}, "magnitude"), ({"lora_bias": True}, "lora_B.bias")],
)
def test_a_config_that_contradicts_its_tensors_is_refused(load, folder, fields, cause):
    with pytest.raises(AdapterError, match=cause):
        load(edit_config(folder, **fields))


def rename(tensors, where):
    for key in [key for key in tensors if where in key]:
        tensors[key.replace("model.layers", "model.decoder.layers")] = tensors.pop(key)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda t: rename(t, ""), "decoder.*more"),
        (lambda t: rename(t, Q), "decoder"),
        (lambda t: t.pop(f"{Q}.lora_B.weight"), "q_proj lacks its lora_B"),
        (lambda t: t.update({f"{Q}.lora_E": torch.ones(8, 1)}), "lora_E"),
        (lambda t: t.update({f"{Q}.lora_A.default.weight": torch.ones(1)}), "contradicts"),
        (
            lambda t: t.update({f"{Q}.lora_A.{n}.weight": torch.ones(1) for n in "ab"}),
            "several.*a, b",
        ),
        (lambda t: t.update({key: torch.empty(0) for key in t}), "empty.*ZeRO-3"),
        (lambda t: t.update({f"{Q}.lora_magnitude_vector": torch.ones(72)}), "magnitude"),
        (lambda t: t.update({f"{Q}.base_layer.bias": torch.ones(72)}), "bias for .*q_proj"),
        (lambda t: t.update({"base_model.model.score.weight": torch.ones(2, 72)}), "score"),
        (lambda t: t.update({f"{Q}.lora_A.weight": torch.ones(8, 64)}), r"q_proj.*\[8, 72\]"),
        (lambda t: t.update({f"{Q}.lora_A.weight": torch.ones(8, 72, 1)}), "shape"),
        (lambda t: t.update({f"{Q}.lora_A.weight": torch.ones(8, 72).char()}), "int8"),
        (lambda t: t[f"{Q}.lora_A.weight"][3, 5].fill_(torch.nan), "lora_A.weight has non-finite"),
        (lambda t: t[f"{Q}.lora_B.weight"][3, 5].fill_(-torch.inf), "non-finite"),
        (lambda t: t.clear(), "no tensors.*ZeRO-3"),
    ],
)
def test_no_tensor_is_silently_dropped_or_misread(load, folder, damage, cause):
    with edit_tensors(folder) as tensors:
        damage(tensors)
    with pytest.raises(AdapterError, match=cause):
        load(folder)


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
def test_a_damaged_file_is_named(load, folder, name, change, cause):
    (folder / name).write_bytes(change((folder / name).read_bytes()))
    with pytest.raises(AdapterError, match=cause):
        load(folder)


def test_a_pickle_gives_its_tensors_and_runs_no_code(load, clean, folder):
    class Trap:
        def __reduce__(self):
            return open, (str(folder / "sprung"), "w")

    (folder / "adapter_model.safetensors").unlink()
    with pytest.raises(AdapterError, match="neither"):
        load(folder)
    torch.save(load_file(clean / "adapter_model.safetensors"), folder / "adapter_model.bin")
    assert load(folder).digest == load(clean).digest
    torch.save({"weight": Trap()}, folder / "adapter_model.bin")
    with pytest.raises(AdapterError, match="more than tensors"):
        load(folder)
    assert not (folder / "sprung").exists()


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
    """Hashing them takes no end of time or stack. `torch.load` would try."""
    code = pickle.EMPTY_DICT + pickle.EMPTY_TUPLE + tuples + pickle.NONE + pickle.SETITEM
    return code + pickle.STOP


DOUBLED = pickle.BINPUT + b"\0" + pickle.BINGET + b"\0" + pickle.TUPLE2


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda path: repack(path, as_a_key(DOUBLED * 60)), "2 seconds"),
        (lambda path: repack(path, as_a_key(pickle.TUPLE1 * 1_000_000)), "cannot read"),
        (lambda path: repack(path, compression=zipfile.ZIP_DEFLATED), "compressed"),
        (lambda path: torch.save({"a": torch.ones(1).expand(10**6, 10**6)}, path), "far larger"),
        (lambda path: torch.save({"a": torch.ones(1).char()}, path), "CharStorage"),
        (lambda path: torch.save([torch.ones(1)], path), "dictionary"),
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "not a zip file"),
    ],
)
def test_a_pickle_cannot_cost_more_than_its_size(tmp_path, change, cause):
    torch.save({"a": torch.zeros(1000)}, path := tmp_path / "adapter_model.bin")
    change(path)
    with pytest.raises(AdapterError, match=cause):
        read_weights(tmp_path)


def test_a_pattern_for_each_module_of_a_70b_model_is_within_the_limits(folder):
    names = [f"self_attn.{kind}_proj" for kind in "qkvo"] + ["mlp.up", "mlp.gate", "mlp.down"]
    modules = [f"model.layers.{layer}.{name}" for layer in range(80) for name in names]
    ranks = {module: rank for rank, module in enumerate(modules, 1)}
    saved = read_config(edit_config(folder, rank_pattern=ranks))
    sizes = saved.ranks_and_scales({module: [module] for module in modules})
    assert sizes == {module: (rank, 32 / rank) for module, rank in ranks.items()}


def test_the_cost_is_what_becomes_resident_whatever_the_file_holds(load, clean, folder):
    with edit_tensors(folder) as tensors:
        elements = sum(tensor.numel() for tensor in tensors.values())
        tensors.update({key: tensor.bfloat16() for key, tensor in tensors.items()})
    size = load(clean).size
    assert load(folder).size == size == pytest.approx(4 * elements, rel=0.1)
    assert load(folder, pool=size).size == size
    with pytest.raises(AdapterTooLarge):
        load(folder, pool=size - 1)


CHAIN = [
    {"type": "sentence_transformers.models.Transformer", "path": ""},
    {"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"},
]


def with_task_files(folder, files, start=""):
    for name, content in ({"modules.json": CHAIN, "1_Pooling/config.json": {}} | files).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(start + json.dumps(content, indent=1), newline="\r\n")
    return folder


def test_files_of_sentence_transformers_as_windows_saves_them(load, clean, folder):
    flags = {"pooling_mode_max_tokens": True, "pooling_mode_cls_token": True}
    layout = load(with_task_files(folder, {"1_Pooling/config.json": flags}, "\ufeff"))
    assert layout.task.modes == ("cls", "max") and layout.digest != load(clean).digest


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"modules.json": {}}, "list of objects"),
        ({"modules.json": [*CHAIN, {"type": "my.Router\ud800"}]}, "my.Router"),
        ({"modules.json": [CHAIN[0], CHAIN[1] | {"path": "../other"}]}, "path"),
        ({"1_Pooling/config.json": {"pooling_mode": [{}]}}, "pooling_mode"),
        ({"sentence_bert_config.json": {"max_seq_length": 2**40}}, "max_seq_length"),
        ({"config_sentence_transformers.json": {"prompts": {"query": "\ud800"}}}, "query"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_adapter_whose_pooling_is_unusable_still_generates(load, folder, files, cause):
    info = load(with_task_files(folder, files)).task.info
    assert info.generates and cause in info.pooling_refusal
