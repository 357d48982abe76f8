"""`lorabay merge` gives a server's verdicts on the files beside the weights."""

import json
import shutil

import pytest
from typer.testing import CliRunner

from harness.adapters import edit_config, make_adapter
from harness.models import tiny_tokenizer
from lorabay.cli import app

CHAIN = [
    {"type": "sentence_transformers.models.Transformer", "path": ""},
    {"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"},
]


@pytest.fixture(scope="module")
def clean(llama, tmp_path_factory):
    return make_adapter(llama, tmp_path_factory.mktemp("clean"), target_modules=["q_proj"])


@pytest.fixture
def members(clean, tmp_path):
    return [shutil.copytree(clean, tmp_path / name) for name in ("first", "second")]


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


def write(folder, name, content):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(json.dumps(content))


def save_tokenizer(folder, *added, **special):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(list(added))
    tokenizer.add_special_tokens(special)
    tokenizer.save_pretrained(folder)
    return tokenizer


def test_members_with_other_tokens_are_refused(members, llama):
    first, second = members
    save_tokenizer(second, "<b>")
    assert "different vocabularies" in merge(members)
    save_tokenizer(first, "<a>")
    assert "different vocabularies" in merge(members)
    save_tokenizer(first, "<b>")
    assert merge(members) is None


def test_a_saved_copy_of_the_base_models_tokenizer_is_no_difference(members, llama):
    save_tokenizer(members[1])
    assert merge(members) is None
    for member in members:
        edit_config(member, base_model_name_or_path="/no/such/model")
    assert "--model-id" in merge(members)
    assert merge(members, "--model-id", llama) is None


def test_a_merge_has_the_first_members_files_and_every_end_token(members, tmp_path):
    first, second = members
    save_tokenizer(first, "<end>")
    (first / "chat_template.jinja").unlink()
    end = save_tokenizer(second, eos_token="<end>").eos_token_id
    write(first, "generation_config.json", {"eos_token_id": 5, "temperature": 0.5})
    write(second, "generation_config.json", {"eos_token_id": [7]})
    assert merge(members) is None
    assert not (tmp_path / "out/chat_template.jinja").exists()
    settings = json.loads((tmp_path / "out/generation_config.json").read_text())
    assert settings == {"eos_token_id": [0, 5, 7, end], "temperature": 0.5}


def test_members_with_other_pooling_are_refused(members, load, tmp_path):
    def pool(folder, mode):
        write(folder, "modules.json", CHAIN)
        write(folder, "1_Pooling/config.json", {"pooling_mode": mode})

    first, second = members
    pool(second, "max")
    assert "1_Pooling/config.json" in merge(members)
    pool(first, "mean")
    assert "1_Pooling/config.json" in merge(members)
    pool(first, "max")
    assert merge(members) is None
    assert load(tmp_path / "out").task.modes == ("max",)

    edit_config(second, auto_mapping={"base_model_class": "Bi", "parent_library": "own.code"})
    assert merge(members) is None
    assert "own.code.Bi" in load(tmp_path / "out").task.info.pooling_refusal


def test_both_commands_refuse_what_a_server_does_until_the_check_is_skipped(
    members, llama, tmp_path
):
    first, second = members
    (model := tmp_path / "Tiny-1M").symlink_to(llama)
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
