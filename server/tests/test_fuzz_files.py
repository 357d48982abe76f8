"""Fuzzes files and adapter ids: each is read or refused, and no other exception escapes."""

import io
import json
import os
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save
from tokenizers import Tokenizer

from harness.fuzzing import altered, cases, damaged, json_values
from harness.models import VOCABULARY_SIZE, tiny_tokenizer
from lorabay import _native
from lorabay.adapters.formats import config, registry
from lorabay.adapters.sources import hub, local
from lorabay.client.batch import Job
from lorabay.proto.shard_pb2 import TokenizerFiles
from lorabay.utils.errors import AdapterError, UserError
from lorabay.utils.files import ADAPTER_CONFIG

SAFETENSORS_FILE = registry.SAFETENSORS.marker
PICKLE_FILE = registry.PICKLE.marker
Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"
CONFIG = {"peft_type": "LORA", "r": 2, "trainable_token_indices": [1, 2]}
TENSORS = {
    f"{Q_PROJ}.lora_A.weight": torch.ones(2, 72),
    f"{Q_PROJ}.lora_B.weight": torch.ones(72, 2),
}
TOKENS = {"base_model.model.lm_head.token_adapter.trainable_tokens_delta": torch.ones(2, 72)}


@pytest.fixture
def read(load, tmp_path):
    def read(fields=CONFIG, tensors=TENSORS | TOKENS, file=None):
        (tmp_path / ADAPTER_CONFIG).write_text(json.dumps(fields))
        name, content = file or (SAFETENSORS_FILE, save(tensors))
        (tmp_path / name).write_bytes(content)
        return load(tmp_path)

    return read


def test_the_unmodified_adapter_loads(read):
    from_pickle = read(file=(PICKLE_FILE, pickled())).digest
    assert from_pickle == read(tensors=TENSORS).digest != read().digest


@pytest.mark.slow
@cases(300)
@given(
    st.dictionaries(
        st.sampled_from(sorted(config._IMPLEMENTED)) | st.sampled_from(sorted(config._KNOWN)),
        json_values("q_proj", "lm_head", ".*", "LORA"),
        max_size=2,
    )
)
def test_fuzzed_adapter_configs(read, fields):
    with suppress(AdapterError):
        assert read(CONFIG | fields).rank == 2


MODULES = [
    Q_PROJ,
    *(f"base_model.model.{n}" for n in ("lm_head", "model.embed_tokens", "model.norm")),
]
WRAPPERS = ["", "", ".base_layer", ".token_adapter", ".modules_to_save", ".original_module", "."]
ROLES = """weight bias lora_A.weight lora_B.weight lora_B.bias lora_embedding_A lora_embedding_B
    lora_magnitude_vector trainable_tokens_delta""".split()  # noqa: SIM905
keys = st.builds("{}{}.{}".format, *map(st.sampled_from, (MODULES, WRAPPERS, ROLES)))
tensors = st.builds(
    lambda shape, value, dtype: torch.full(shape, value, dtype=torch.float64).to(dtype),
    st.lists(st.sampled_from([72, 2, VOCABULARY_SIZE, 0, 1, 302]), max_size=2),
    st.sampled_from([1, 0, 1e38, 1e300]),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float64]),
)


@pytest.mark.slow
@cases(400)
@given(
    st.dictionaries(keys | st.text(max_size=4), tensors, min_size=1, max_size=3),
    st.sampled_from([{}, {"use_dora": True}, {"lora_bias": True}, {"modules_to_save": ["head"]}]),
    st.sampled_from([{}, TENSORS]),
)
def test_fuzzed_adapter_tensors(read, tensors, fields, others):
    with suppress(AdapterError):
        assert read(CONFIG | fields, others | tensors).vocab_size > 0


@pytest.mark.slow
@cases(200)
@given(damaged(save(TENSORS), within=300))
def test_damaged_safetensors(read, content):
    with suppress(AdapterError):
        assert read(file=(SAFETENSORS_FILE, content)).rank == 2


def pickled():
    file = io.BytesIO()
    torch.save(TENSORS, file)
    return file.getvalue()


@pytest.mark.slow
@cases(30)
@given(damaged(pickled()))
def test_damaged_pickles(read, content):
    with suppress(AdapterError):
        assert read(file=(PICKLE_FILE, content)).rank == 2


TOKENIZER = tiny_tokenizer().backend_tokenizer.to_str()
TOKENIZER_WORDS = (
    "type Sequence Replace Split Regex String pattern content normalizers decoders ByteLevel"
)


@cases(200)
@given(altered(json.loads(TOKENIZER), json_values(*TOKENIZER_WORDS.split())))
def test_fuzzed_tokenizers(tokenizer):
    base, adapter = (
        TokenizerFiles(vocab_size=VOCABULARY_SIZE, tokenizer=text.encode()).SerializeToString()
        for text in (TOKENIZER, json.dumps(tokenizer))
    )
    if problem := _native.check_vocabulary(base, adapter):
        assert "tokenizer.json" in problem
        return
    accepted = Tokenizer.from_str(json.dumps(tokenizer))
    for text in ("", "Hello, world", " é\n漢 " * 50):
        with suppress(Exception):  # which the router reports to the caller, unlike a panic
            ids = accepted.encode(text).ids
            accepted.decode(ids)
            if len(ids) > 16 * len(text.encode()) + 64:
                pytest.fail(f"{len(ids)} tokens for {text!r}")


@pytest.fixture
def tree(tmp_path):
    """A directory with symlinks of every kind, in which only the adapter `root/in` may be read."""
    for name in ("root/in", "out", "root/half", "root-other"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / ADAPTER_CONFIG).touch()
    links = {"up": "..", "away": "../out", "near": "in", "loop": "loop", "trick": "loop/../away"}
    links[f"half/{SAFETENSORS_FILE}"] = f"../../out/{ADAPTER_CONFIG}"
    for name, target in links.items():
        (tmp_path / "root" / name).symlink_to(target)
    return tmp_path


PARTS = "in out root root-other half up away near loop trick .. .. . ~ %2e%2e a@b".split()  # noqa: SIM905
paths = st.lists(st.sampled_from([*PARTS, "", "x" * 300]), min_size=1, max_size=5).map("/".join)


@cases(1000)
@given(paths, st.booleans())
def test_no_id_escapes_the_adapter_dir(tree, id, is_absolute):
    id = f"{tree}/{id}" if is_absolute else f"./{id}"
    with suppress(AdapterError):
        directory = local.find(id, local.SearchScope([tree / "root", Path()], [tree / "root"]))
        assert directory is None or os.path.samefile(directory, tree / "root/in")


@pytest.mark.slow
@cases(300)
@given(st.from_regex(hub.ID, fullmatch=True) | paths)
def test_no_hub_id_escapes_the_cache_directory(id):
    if hub.ID.fullmatch(id):
        assert not {"", ".", ".."} & set(id.replace("@", "/").split("/"))


LINE = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"prompt": "x"}}
lines = (
    altered(LINE, json_values("body", "stream", "lora_adapters")).map(json.dumps).map(str.encode)
)


@cases(200)
@given(st.lists(lines | damaged(json.dumps(LINE).encode()), max_size=3), st.data())
def test_batch_files_and_their_results(tmp_path, lines, data):
    requests = tmp_path / "in.jsonl"
    output = tmp_path / "out.jsonl"
    requests.write_bytes(b"\n".join([json.dumps(LINE).encode(), *lines]))
    output.write_bytes(b"")
    with Job.open(requests, output, ["a", "b"]) as job:
        records = [line.record(None, "invalid_line", line.problem) for line in job._lines()]
    results = b"".join(json.dumps(record, allow_nan=False).encode() + b"\n" for record in records)
    output.write_bytes(results)
    with Job.open(requests, output, ["a", "b"]) as job:
        assert job.done == job.total == len(records)
    output.write_bytes(data.draw(damaged(results)))
    with suppress(UserError), Job.open(requests, output, ["a", "b"]) as job:
        assert job.done <= job.total
