"""A bad adapter fails with a 4xx that names the cause, and harms no other request."""

import json
import os
import shutil

import psutil
import pytest
import torch

from harness.adapters import edit_config, edit_tensors, make_adapter
from harness.reference import assert_same_output
from harness.server import concurrently

PROMPT = "the quick brown fox"
WEIGHTS = "adapter_model.safetensors"
Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def good(llama, tmp_path_factory):
    return make_adapter(llama, tmp_path_factory.mktemp("good"))


@pytest.fixture
def folder(good, tmp_path):
    return shutil.copytree(good, tmp_path / "bad")


def chat(server, folder, text=PROMPT):
    messages = [{"role": "user", "content": text}]
    return server.post("/v1/chat/completions", model=str(folder), messages=messages, max_tokens=1)


def assert_fails_alone(server, good, folder, cause):
    def generate():
        return server.generate(PROMPT, good, max_new_tokens=50)

    expected, shard = generate(), server.shard()
    beside, refusal = concurrently(lambda job: job(), [generate, lambda: chat(server, folder)])
    assert refusal.status_code == 400 and cause in refusal.json()["error"]["message"]
    assert_same_output(beside, expected)
    assert server.shard() == shard


def tensors(change):
    def damage(folder):
        with edit_tensors(folder) as tensors:
            change(tensors)

    return damage


def tokenizer(**stages):
    def damage(folder):
        path = folder / "tokenizer.json"
        path.write_text(json.dumps({"model": {"type": "BPE", "vocab": {}, "merges": []}} | stages))

    return damage


SLOW_REGEX = "(.*.*)*!"
DAMAGE = {
    "cannot read adapter_model": lambda folder: os.truncate(folder / WEIGHTS, 5000),
    "not valid JSON": lambda folder: os.truncate(folder / "adapter_config.json", 50),
    "non-finite": tensors(lambda t: t[f"{Q}.lora_A.weight"][0].fill_(torch.nan)),
    "lora_E": tensors(lambda t: t.update({f"{Q}.lora_E": torch.ones(8, 1)})),
    "lacks its lora_B": tensors(lambda t: t.pop(f"{Q}.lora_B.weight")),
    "trained on another": tensors(lambda t: t.update({f"{Q}.lora_A.weight": torch.ones(8, 64)})),
    "2 seconds": lambda folder: edit_config(folder, rank_pattern={SLOW_REGEX: 8}),
    "a regex of its own": tokenizer(
        normalizer={"type": "Replace", "pattern": {"Regex": SLOW_REGEX}, "content": ""}
    ),
    "262144 bytes": lambda folder: (folder / "chat_template.jinja").write_text("x" * 262_145),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_bad_files(server, good, folder, cause):
    DAMAGE[cause](folder)
    assert_fails_alone(server, good, folder, cause)


def test_an_adapter_of_another_family(server, good, gpt2, tmp_path):
    assert_fails_alone(server, good, make_adapter(gpt2, tmp_path), "has no module for")


def repeated(statement, start, times=60):
    return (
        f"{{% set s = namespace(a={start}, b={start}) %}}{{% for _ in range({times}) %}}"
        f"{statement}{{% endfor %}}"
    )


TEMPLATES = {
    "long output": ("{{ 'x' * 4000000 }}", "wrote 4000000 bytes"),
    "doubled text": (repeated("{% set s.a = s.a ~ s.a %}", "'x'"), "fuel"),
    "doubled JSON": (repeated("{% set s.a = [s.a, s.a] %}", 1) + "{{ s.a | tojson }}", "fuel"),
    "holds itself": ("{% set s = namespace() %}{% set s.s = s %}{{ s }}", "too deeply"),
    "deep list": (repeated("{% set s.a = [[[[[[[[s.a]]]]]]]] %}", 1, 99_999), "too deeply"),
    "deep syntax": ("{{ a" + ".a" * 130_000 + " }}", "chat template"),
    "endless comparison": (
        repeated("{% set s.a = [s.a, s.a] %}{% set s.b = [s.b, s.b] %}", 1) + "{{ s.a == s.b }}",
        "2 seconds",
    ),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_bad_templates(server, good, folder, name):
    source, cause = TEMPLATES[name]
    (folder / "chat_template.jinja").write_text(source)
    assert_fails_alone(server, good, folder, cause)


def sandboxes(server):
    children = psutil.Process(server.process.pid).children()
    return [child for child in children if "lorabay.worker" in child.cmdline()]


def test_what_a_template_leaks_fails_no_later_one(server, folder):
    leak = "{% set s = namespace(text='x' * 90000000) %}{% set s.s = s %}fine"
    (folder / "chat_template.jinja").write_text(leak)
    assert [chat(server, folder).status_code for _ in range(8)] == [200] * 8
    assert all(sandbox.memory_info().rss < 600 << 20 for sandbox in sandboxes(server))


def test_many_chats_share_the_sandboxes_and_get_their_own_prompts(server, folder):
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    replies = concurrently(lambda count: chat(server, folder, "~\n" * count), range(1, 33))
    assert [reply.json()["usage"]["prompt_tokens"] for reply in replies] == [*range(2, 66, 2)]
    assert 1 <= len(sandboxes(server)) <= 2
