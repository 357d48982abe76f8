"""A bad adapter fails with a 4xx that names the cause, and harms no other request."""

import json
import os
import shutil

import pytest
import torch

from harness.adapters import edit_config, edit_tensors, make_adapter
from harness.reference import assert_same_output
from harness.server import concurrently

PROMPT = "the quick brown fox"
WEIGHTS = "adapter_model.safetensors"
Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def good_adapter(llama, tmp_path_factory):
    return make_adapter(llama, tmp_path_factory.mktemp("good"))


@pytest.fixture
def adapter_dir(good_adapter, tmp_path):
    """A copy of the good adapter, for the test to corrupt."""
    return shutil.copytree(good_adapter, tmp_path / "bad")


def chat(server, adapter_dir, text=PROMPT):
    messages = [{"role": "user", "content": text}]
    return server.post(
        "/v1/chat/completions", model=str(adapter_dir), messages=messages, max_tokens=1
    )


def assert_fails_alone(server, good_adapter, adapter_dir, cause):
    """Asserts that the adapter is rejected, and that a concurrent request is not affected."""

    def good_request():
        return server.generate(PROMPT, good_adapter, max_new_tokens=50)

    def bad_request():
        return chat(server, adapter_dir)

    expected = good_request()
    shard = server.shard()
    good_response, bad_response = concurrently(lambda send: send(), [good_request, bad_request])
    assert bad_response.status_code == 400
    assert cause in bad_response.json()["error"]["message"]
    assert_same_output(good_response, expected)
    assert server.shard() == shard


def with_tensors(change):
    def corrupt(adapter_dir):
        with edit_tensors(adapter_dir) as tensors:
            change(tensors)

    return corrupt


def with_tokenizer(**stages):
    def corrupt(adapter_dir):
        path = adapter_dir / "tokenizer.json"
        path.write_text(json.dumps({"model": {"type": "BPE", "vocab": {}, "merges": []}} | stages))

    return corrupt


SLOW_REGEX = "(.*.*)*!"
# Maps a part of the expected error to a function that corrupts an adapter.
CORRUPTIONS = {
    "cannot read adapter_model": lambda adapter_dir: os.truncate(adapter_dir / WEIGHTS, 5000),
    "not valid JSON": lambda adapter_dir: os.truncate(adapter_dir / "adapter_config.json", 50),
    "non-finite": with_tensors(lambda t: t[f"{Q_PROJ}.lora_A.weight"][0].fill_(torch.nan)),
    "lora_E": with_tensors(lambda t: t.update({f"{Q_PROJ}.lora_E": torch.ones(8, 1)})),
    "lacks its lora_B": with_tensors(lambda t: t.pop(f"{Q_PROJ}.lora_B.weight")),
    "trained on another": with_tensors(
        lambda t: t.update({f"{Q_PROJ}.lora_A.weight": torch.ones(8, 64)})
    ),
    "2 seconds": lambda adapter_dir: edit_config(adapter_dir, rank_pattern={SLOW_REGEX: 8}),
    "a regex of its own": with_tokenizer(
        normalizer={"type": "Replace", "pattern": {"Regex": SLOW_REGEX}, "content": ""}
    ),
    "262144 bytes": lambda adapter_dir: (adapter_dir / "chat_template.jinja").write_text(
        "x" * 262_145
    ),
}


@pytest.mark.parametrize("cause", CORRUPTIONS)
def test_a_corrupt_adapter_file_is_rejected(server, good_adapter, adapter_dir, cause):
    CORRUPTIONS[cause](adapter_dir)
    assert_fails_alone(server, good_adapter, adapter_dir, cause)


def test_an_adapter_of_another_model_family_is_rejected(server, good_adapter, gpt2, tmp_path):
    assert_fails_alone(server, good_adapter, make_adapter(gpt2, tmp_path), "has no module for")


def repeated(statement, start, times=60):
    """Returns a template that runs a statement many times on the variables `s.a` and `s.b`."""
    return (
        f"{{% set s = namespace(a={start}, b={start}) %}}{{% for _ in range({times}) %}}"
        f"{statement}{{% endfor %}}"
    )


# Each has its source and a part of the expected error.
BAD_TEMPLATES = {
    "long output": ("{{ 'x' * 4000000 }}", "wrote 4000000 bytes"),
    "copied text": (repeated("{% set s.a = s.b ~ s.b %}", "'x' * 10000", 99_999), "fuel"),
    # This touches so much memory that its CPU time may run out before its fuel.
    "doubled text": (repeated("{% set s.a = s.a ~ s.a %}", "'x'"), "chat template"),
    "doubled JSON": (repeated("{% set s.a = [s.a, s.a] %}", 1) + "{{ s.a | tojson }}", "fuel"),
    "holds itself": ("{% set s = namespace() %}{% set s.s = s %}{{ s }}", "too deeply"),
    "deep list": (repeated("{% set s.a = [[[[[[[[s.a]]]]]]]] %}", 1, 99_999), "too deeply"),
    "deep syntax": ("{{ a" + ".a" * 130_000 + " }}", "chat template"),
    "endless comparison": (
        repeated("{% set s.a = [s.a, s.a] %}{% set s.b = [s.b, s.b] %}", 1) + "{{ s.a == s.b }}",
        "2 seconds",
    ),
}


@pytest.mark.parametrize("name", BAD_TEMPLATES)
def test_a_chat_template_that_exceeds_the_sandbox_limits_is_rejected(
    server, good_adapter, adapter_dir, name
):
    source, cause = BAD_TEMPLATES[name]
    (adapter_dir / "chat_template.jinja").write_text(source)
    assert_fails_alone(server, good_adapter, adapter_dir, cause)


def test_a_template_that_leaks_memory_does_not_break_later_renders(server, adapter_dir):
    leak = "{% set s = namespace(text='x' * 30000000) %}{% set s.s = s %}fine"
    (adapter_dir / "chat_template.jinja").write_text(leak)
    assert [chat(server, adapter_dir).status_code for _ in range(24)] == [200] * 24
    assert all(sandbox.memory_info().rss < 600 << 20 for sandbox in server.sandboxes())


def test_concurrent_chats_share_the_sandbox_pool_without_mixing_prompts(server, adapter_dir):
    (adapter_dir / "chat_template.jinja").write_text("{{ messages[0].content }}")
    num_before = len(server.sandboxes())  # Earlier grammars may have started more.
    responses = concurrently(lambda count: chat(server, adapter_dir, "~\n" * count), range(1, 33))
    lengths = [response.json()["usage"]["prompt_tokens"] for response in responses]
    assert lengths == list(range(2, 66, 2))
    assert 1 <= len(server.sandboxes()) <= max(2, num_before)
