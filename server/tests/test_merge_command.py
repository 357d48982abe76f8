"""Tests that `lorabay merge` treats tokenizer, generation and pooling files as a server does."""

import json
import shutil

import pytest
from typer.testing import CliRunner

from harness.adapters import edit_config, make_adapter
from harness.models import tiny_tokenizer
from lorabay.cli import app

POOLING_MODULES = [
    {"type": "sentence_transformers.models.Transformer", "path": ""},
    {"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"},
]


@pytest.fixture(scope="module")
def original(llama, tmp_path_factory):
    return make_adapter(llama, tmp_path_factory.mktemp("original"), target_modules=["q_proj"])


@pytest.fixture
def members(original, tmp_path):
    return [shutil.copytree(original, tmp_path / name) for name in ("first", "second")]


def run(*arguments):
    """Returns the command's error, or None."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return result.output if result.exit_code else None


def merge(members, *flags):
    out = members[0].parent / "out"
    shutil.rmtree(out, ignore_errors=True)
    error = run("merge", *members, "-o", out, *flags)
    assert out.exists() == (error is None)
    return error


def write(directory, name, content):
    (directory / name).parent.mkdir(exist_ok=True)
    (directory / name).write_text(json.dumps(content))


def save_tokenizer(directory, *added, **special):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(list(added))
    tokenizer.add_special_tokens(special)
    tokenizer.save_pretrained(directory)
    return tokenizer


def test_members_with_different_vocabularies_are_refused(members, llama):
    first, second = members
    save_tokenizer(second, "<b>")
    assert "different vocabularies" in merge(members)
    save_tokenizer(first, "<a>")
    assert "different vocabularies" in merge(members)
    save_tokenizer(first, "<b>")
    assert merge(members) is None


def test_a_copy_of_the_base_tokenizer_counts_as_the_same_vocabulary(members, llama):
    save_tokenizer(members[1])
    assert merge(members) is None
    for member in members:
        edit_config(member, base_model_name_or_path="/no/such/model")
    assert "--model-id" in merge(members)
    assert merge(members, "--model-id", llama) is None


def test_a_merge_has_the_first_members_files_and_every_eos_token(members, tmp_path):
    first, second = members
    save_tokenizer(first, "<end>")
    (first / "chat_template.jinja").unlink()
    eos_token_id = save_tokenizer(second, eos_token="<end>").eos_token_id
    write(first, "generation_config.json", {"eos_token_id": 5, "temperature": 0.5})
    write(second, "generation_config.json", {"eos_token_id": [7]})
    assert merge(members) is None
    assert not (tmp_path / "out/chat_template.jinja").exists()
    settings = json.loads((tmp_path / "out/generation_config.json").read_text())
    assert settings == {"eos_token_id": [0, 5, 7, eos_token_id], "temperature": 0.5}


def test_members_with_different_pooling_are_refused(members, load, tmp_path):
    def write_pooling(directory, mode):
        write(directory, "modules.json", POOLING_MODULES)
        write(directory, "1_Pooling/config.json", {"pooling_mode": mode})

    first, second = members
    write_pooling(second, "max")
    assert "1_Pooling/config.json" in merge(members)
    write_pooling(first, "mean")
    assert "1_Pooling/config.json" in merge(members)
    write_pooling(first, "max")
    assert merge(members) is None
    assert load(tmp_path / "out").task.modes == ("max",)

    edit_config(second, auto_mapping={"base_model_class": "Bi", "parent_library": "custom.code"})
    assert merge(members) is None
    assert "custom.code.Bi" in load(tmp_path / "out").task.info.pooling_refusal


def test_merge_and_adapters_check_apply_the_servers_checks_unless_skipped(members, llama, tmp_path):
    first, second = members
    model = tmp_path / "Tiny-1M"
    model.symlink_to(llama)
    edit_config(first, base_model_name_or_path="acme/Tiny-1M")
    edit_config(second, base_model_name_or_path="acme/Other-1M")
    (second / "vit.safetensors").touch()
    flags = []
    for check in ("unused-weights", "base-model"):
        assert check in merge(members, *flags)
        assert check in run("adapters", "check", second, "--model-id", model, *flags)
        flags += ["--skip-check", check]
    assert merge(members, *flags) is None
    assert run("adapters", "check", second, "--model-id", model, *flags) is None


def test_a_merge_suppresses_the_tokens_that_any_member_does(members, tmp_path):
    write(members[0], "generation_config.json", {"suppress_tokens": [7]})
    write(
        members[1], "generation_config.json", {"suppress_tokens": [5], "begin_suppress_tokens": [9]}
    )
    assert merge(members) is None
    settings = tmp_path / "out/generation_config.json"
    assert json.loads(settings.read_text()) == {
        "suppress_tokens": [5, 7],
        "begin_suppress_tokens": [9],
    }
