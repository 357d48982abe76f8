"""Compares `lorabay adapters eval` with TRL's evaluation loss and PEFT's greedy answers."""

import json

import pytest
import torch
from datasets import Dataset
from transformers import AutoTokenizer
from trl import SFTConfig, SFTTrainer

from harness.adapters import make_adapter
from harness.reference import load_peft
from lorabay import Client, Error
from lorabay.client.evaluation.scoring import answer_text

# The second prompt ends within a word, so that its last token merges with the completion's first.
PAIRS = [("the quick brown", " fox jumps"), ("over the la", "zy dog"), ("seven", " wizards 中文")]
OWN_TEMPLATE = (
    "{{ tools | tojson if tools }}{{ greeting }}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]


def turn(role, content):
    return [{"role": role, "content": content}]


FORMATS = {
    "text": lambda prompt, answer: {"text": prompt + answer},
    "prompt and completion": lambda prompt, answer: {"prompt": prompt, "completion": answer},
    "messages": lambda prompt, answer: {
        "messages": (turn("user", prompt) + turn("assistant", answer)) * 2,
        "chat_template_kwargs": {"greeting": "pack boxes"},
    },
    "conversational prompt": lambda prompt, answer: {
        "prompt": turn("user", prompt),
        "completion": turn("assistant", answer),
    },
    "sharegpt": lambda prompt, answer: {
        "conversations": [{"from": "user", "value": prompt}, {"from": "assistant", "value": answer}]
    },
}


@pytest.fixture(scope="module")
def versions(server, llama, tmp_path_factory):
    """The directories of `evaluated@1`, and of the staged `evaluated@2`, with their tokenizers."""
    root = tmp_path_factory.mktemp("evaluated")
    adapter_dirs = [make_adapter(llama, root / name) for name in ("first", "second")]
    tokenizers = [AutoTokenizer.from_pretrained(llama) for _ in adapter_dirs]
    tokenizers[1].chat_template = OWN_TEMPLATE
    tokenizers[1].save_pretrained(adapter_dirs[1])
    sampling = {"do_sample": True, "temperature": 0.5, "repetition_penalty": 1.5}
    (adapter_dirs[1] / "generation_config.json").write_text(
        json.dumps(sampling)
    )  # No loss sees it.
    for adapter_dir, activate in zip(adapter_dirs, (True, False), strict=True):
        assert server.upload("evaluated", adapter_dir, activate=activate).is_success
    yield list(zip(adapter_dirs, tokenizers, strict=True))
    Client(server.url).delete("evaluated")


def evaluate(server, path, rows, adapters=("evaluated", "evaluated@2"), **options):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Client(server.url).evaluate(adapters, path, **options)


def trl_loss(model, tokenizer, rows, output_dir):
    dataset = Dataset.from_list(rows)
    quiet = {"report_to": [], "disable_tqdm": True}
    exact = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    config = SFTConfig(str(output_dir), **quiet, **exact)
    trainer = SFTTrainer(
        model, config, train_dataset=dataset, eval_dataset=dataset, processing_class=tokenizer
    )
    return trainer.evaluate()["eval_loss"]


@pytest.mark.parametrize("format", FORMATS)
def test_the_loss_is_that_of_trls_trainer(server, llama, versions, tmp_path, format):
    rows = [FORMATS[format](*pair) for pair in PAIRS]
    report = evaluate(server, tmp_path / "data.jsonl", rows)
    assert [totals["adapter"] for totals in report["adapters"]] == ["evaluated@1", "evaluated@2"]
    for totals, (adapter_dir, tokenizer) in zip(report["adapters"], versions, strict=True):
        expected = trl_loss(load_peft(llama, adapter_dir), tokenizer, rows, tmp_path)
        assert totals["loss"] == pytest.approx(expected, abs=1e-4)
    gaps = [abs(a["loss"] - b["loss"]) for a, b in (row["results"] for row in report["examples"])]
    assert gaps == sorted(gaps, reverse=True) and len(gaps) == len(PAIRS)


def test_tools_reach_the_template_as_they_do_in_trl(server, llama, versions, tmp_path):
    rows = [
        FORMATS["conversational prompt"](*pair) | {"tools": json.dumps(TOOLS)} for pair in PAIRS
    ]
    [totals] = evaluate(server, tmp_path / "data.jsonl", rows, "evaluated@2")["adapters"]
    adapter_dir, tokenizer = versions[1]
    expected = trl_loss(load_peft(llama, adapter_dir), tokenizer, rows, tmp_path)
    assert totals["loss"] == pytest.approx(expected, abs=1e-4)


def test_an_exact_match_is_pefts_greedy_answer(server, llama, versions, tmp_path):
    adapter_dir, tokenizer = versions[0]
    model = load_peft(llama, adapter_dir)

    def greedy(ids):
        output = model.generate(torch.tensor([ids]), max_new_tokens=4, do_sample=False)
        return tokenizer.decode(output[0, len(ids) :], skip_special_tokens=True)

    question = turn("user", "the quick brown")
    answer = greedy(
        tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
    )
    completion = greedy(tokenizer("seven")["input_ids"])
    rows = [
        {"prompt": "seven", "completion": f"{completion}\n{tokenizer.eos_token}"},
        {"prompt": "seven", "completion": " wizards"},
        {"messages": question + turn("assistant", answer)},
        {"text": "no answer here"},
    ]
    report = evaluate(server, tmp_path / "data.jsonl", rows, max_tokens=4)
    matches = {row["line"]: row["results"][0]["exact_match"] for row in report["examples"]}
    assert matches == {1: True, 2: False, 3: True, 4: None}
    counts = [(totals["exact_matches"], totals["answers"]) for totals in report["adapters"]]
    assert counts == [(2, 3), (0, 3)]


def test_tool_calls_match_whatever_the_form_of_their_arguments():
    def message(arguments):
        return {
            "content": None,
            "tool_calls": [{"function": {"name": "f", "arguments": arguments}}],
        }

    assert answer_text(message({"a": 1, "b": 2})) == answer_text(message('{"b":2,"a":1}'))
    assert answer_text(message({"a": 1})) != answer_text(message({"a": 2}))


def test_a_file_as_people_save_it_gives_the_same_report(server, versions, tmp_path):
    rows = [FORMATS["prompt and completion"](*pair) for pair in PAIRS]
    [clean] = evaluate(server, tmp_path / "clean.jsonl", rows, "evaluated")["adapters"]
    lines = [json.dumps({"id": 1, "messages": None} | row, ensure_ascii=False) for row in rows]
    (tmp_path / "saved.jsonl").write_bytes("\r\n\r\n".join(lines).encode("utf-8-sig"))
    [saved] = Client(server.url).evaluate("evaluated", tmp_path / "saved.jsonl")["adapters"]
    assert saved == pytest.approx(clean)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ([], "line 2: expected one JSON object"),
        ({"prompt": "a", "chosen": "b"}, "line 2: expected `messages`.*found `prompt`, `chosen`"),
        ({"prompt": "a", "completion": turn("assistant", "b")}, "line 2: .*both be texts"),
        ({"messages": [{"content": "a"}]}, "line 2: .*no `role`"),
        ({"messages": turn("user", [{"type": "image"}])}, "line 2: .*only text"),
        ({"messages": turn("user", "a"), "images": ["a.png"]}, "line 2: it has `images`"),
        ({"text": "~" * 9000}, "line 2, evaluated@1: .*tokens"),
    ],
)
def test_a_bad_example_is_refused_with_its_line(server, versions, tmp_path, row, cause):
    with pytest.raises(Error, match=cause):
        evaluate(server, tmp_path / "data.jsonl", [{"text": "a"}, row])
