"""Tests the Python API: `lorabay.LLM` and `lorabay.Client`."""

import asyncio
import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest
import torch
from peft import LoraConfig, get_peft_model
from peft.helpers import rescale_adapter_scale

import lorabay
from harness.docs import BLOCK, DOCS
from harness.models import tiny_tokenizer
from harness.reference import TOLERANCE, load_base, load_peft, logprobs
from harness.server import TIMEOUT, has_ended, isolated_environment, wait_until

GREEDY = {"max_tokens": 8, "temperature": 0, "ignore_eos": True, "logprobs": True}


@pytest.fixture
def api(server):
    return lorabay.Client(server.url)


def peft_model(llama, name="default", vocabulary=None, **config):
    """Returns an in-memory `PeftModel` with random LoRA weights, as a trainer holds one."""
    config = LoraConfig(**{"target_modules": "all-linear", "init_lora_weights": False} | config)
    torch.manual_seed(0)
    return get_peft_model(load_base(llama, vocabulary), config, name).eval()


def assert_logprobs_match(output, model):
    all_ids = output.prompt_token_ids + output.token_ids
    expected = logprobs(model, all_ids)[-len(output.token_ids) :]
    assert (torch.tensor(output.logprobs) - expected).abs().max() < TOLERANCE


def test_a_live_model_is_pushed_and_each_prompt_gets_its_adapter(api, llama):
    model = peft_model(llama)
    assert api.push("live", model) == 1
    adapted, base = api.generate(["one", [5, 6]], adapter=["live", None], **GREEDY)
    assert (adapted.adapter, adapted.adapter_version, base.adapter_version) == ("live", 1, None)
    assert adapted.text == tiny_tokenizer().decode(adapted.token_ids, skip_special_tokens=True)
    assert base.prompt_token_ids == [5, 6]
    assert base.finish_reason == "length"
    assert_logprobs_match(adapted, model)
    assert_logprobs_match(base, load_base(llama))

    with torch.no_grad():
        trained = next(parameter for parameter in model.parameters() if parameter.requires_grad)
        trained.mul_(-3)
    assert api.push("live", model) == 2
    [chat_output] = api.chat([{"role": "user", "content": "one"}], "live", **GREEDY)
    assert_logprobs_match(chat_output, model)
    assert api.rollback("live") == 1 == api.versions("live")["current"]
    assert api.generate("one", "live", **GREEDY) == [adapted]
    assert api.push("live", torch.compile(model)) == 3
    assert api.rollback("live") == 1
    api.delete("live")
    with pytest.raises(lorabay.Error, match="prompt 1: No adapter found for 'live'"):
        api.generate(["one", "two"], [None, "live"])


def test_a_push_includes_resized_embeddings_and_the_tokenizer(api, llama):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<new>"])
    model = peft_model(llama, "policy", len(tokenizer))
    api.push("grown", model, tokenizer)
    [output] = api.generate("<new>", "grown", **GREEDY)
    assert output.prompt_token_ids == [len(tokenizer) - 1]
    assert_logprobs_match(output, model)


def test_outputs_keep_their_order_also_within_an_event_loop(api):
    async def notebook_cell():
        prompts = torch.arange(1, 301).view(-1, 1)
        return api.generate(prompts, n=2, max_tokens=1)

    ids = [output.prompt_token_ids for output in asyncio.run(notebook_cell())]
    assert ids == [[token_id] for token_id in range(1, 301) for _ in range(2)]
    assert api.generate(torch.tensor([7, 8]))[0].prompt_token_ids == [7, 8]
    assert api.generate([]) == api.chat([]) == []


def test_prompt_logprobs_match_peft(api, llama, adapter):
    path = adapter()
    text = "the quick brown fox jumps over the lazy dog"
    scoring = {"adapter": path, "prompt_logprobs": True}
    scored, single = api.generate([text, [5]], max_tokens=0, **scoring)
    assert scored.prompt_token_ids == tiny_tokenizer().encode(text)
    assert (scored.text, scored.token_ids, scored.usage.completion_tokens) == ("", [], 0)
    assert single.prompt_logprobs == [None]
    continued = api.generate(text, n=2, **scoring, **GREEDY)
    answered = api.chat([{"role": "user", "content": text}], **scoring, **GREEDY)
    reference = load_peft(llama, path)
    for output in (scored, *continued, *answered):
        first, *rest = output.prompt_logprobs
        expected = logprobs(reference, output.prompt_token_ids)
        assert first is None and (torch.tensor(rest) - expected).abs().max() < TOLERANCE
    assert_logprobs_match(continued[1], reference)
    assert api.generate(text)[0].prompt_logprobs is None


def test_a_merge_matches_peft_served_and_saved(api, llama, adapter, tmp_path):
    paths = [adapter("first"), adapter("second", lora_alpha=5)]
    settings = {"density": 0.6, "majority_sign_method": "frequency"}
    reference = load_peft(llama, paths[0])
    reference.load_adapter(paths[1], "second")
    reference.add_weighted_adapter(["default", "second"], [1, -0.5], "merged", "ties", **settings)
    reference.set_adapter("merged")
    merged = lorabay.MergedAdapters(paths, torch.tensor([1, -0.5]), "ties", **settings)
    output, base = api.generate(["one", "one"], [merged, None], **GREEDY)
    assert (output.adapter, base.adapter) == (merged, None)
    assert_logprobs_match(output, reference.eval())
    assert api.embed("one", merged)[0].embedding != api.embed("one")[0].embedding
    assert merged.save(tmp_path / "merged") == reference.peft_config["merged"].r
    assert_logprobs_match(output, load_peft(llama, tmp_path / "merged"))

    with pytest.raises(lorabay.Error, match="needs a `density`"):
        lorabay.MergedAdapters(paths, merge_strategy="ties")
    with pytest.raises(TypeError, match="list of adapters"):
        lorabay.MergedAdapters("sql")
    with pytest.raises(TypeError, match="use `adapter=MergedAdapters"):
        api.generate("one", merged_adapters={"ids": ["sql"]})
    with pytest.raises(TypeError, match="`MergedAdapters` or None, not a dict"):
        api.generate("one", {"ids": ["sql"]})


def test_the_outputs_usage_adds_up_to_what_the_server_bills(api, adapter):
    api.push("billed", adapter())
    text = "the quick brown fox jumps over the lazy dog, " * 10
    sampled = {"adapter": "billed", "n": 3, "seed": 0, "max_tokens": 20}
    sampled["stop_token_ids"] = list(range(50))
    results = api.generate([text, "one"], **sampled)
    assert len({output.usage.completion_tokens for output in results}) > 1
    assert [output.usage.prompt_tokens for output in results[:3]] == [
        len(tiny_tokenizer().encode(text)),
        0,
        0,
    ]
    results += api.generate(text, stream=True, **sampled).get_final_outputs()
    results += api.chat([{"role": "user", "content": text}], **sampled)
    results += api.generate(text, "billed", prompt_logprobs=True, max_tokens=0)
    results += api.embed([text, "one"], "billed")
    api.delete("billed")

    rows = [row for row in api.usage() if row["adapter"] == "billed"]
    for count in ("prompt_tokens", "cached_tokens", "completion_tokens"):
        billed = sum(row[count] for row in rows)
        assert sum(getattr(result.usage, count) for result in results) == billed > 0, count
    for usage in (result.usage for result in results):
        assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens


def test_return_exceptions_puts_each_error_in_its_prompts_place(api):
    prompts = ["one", [10**6], b"bytes", "two", "three"]
    adapters = [None, None, None, "missing", None]
    results = api.generate(prompts, adapters, n=2, return_exceptions=True, **GREEDY)
    kinds = [lorabay.Output] * 2 + [lorabay.Error] * 6 + [lorabay.Output] * 2
    assert list(map(type, results)) == kinds
    assert str(results[4]) == "prompt 2: a bytes cannot be sent as JSON"
    assert "prompt 3: No adapter found for 'missing'" in str(results[7])
    assert results[9].prompt_token_ids == tiny_tokenizer().encode("three")
    error, score = api.score("one", [None, "one"], return_exceptions=True)
    assert isinstance(error, lorabay.Error) and score == pytest.approx(1)
    assert type(score) is float  # Serialisers such as PyYAML's refuse a subclass.
    [error] = lorabay.Client("http://127.0.0.1:9").embed("x", return_exceptions=True)
    assert str(error).startswith("no answer from")


def test_the_examples_in_the_manual_run(api, adapter, tmp_path, monkeypatch, capsys):
    """The shared server stands in for the one that `LLM` would start in the current directory."""
    code = "\n".join(code for _, code in BLOCK.findall((DOCS / "reference/python.md").read_text()))
    adapter("formal")
    adapter("terse")
    monkeypatch.setattr(lorabay, "LLM", lambda *_, **__: api)
    exec(code.replace('"./', f'"{tmp_path}/'), {})
    api.delete("formal")
    assert "prompt 1: " in capsys.readouterr().out
    assert (tmp_path / "merged/adapter_config.json").exists()


def test_invalid_arguments_raise_clear_errors(api, llama):
    with pytest.raises(TypeError, match="max_new_tokens"):
        api.generate("x", max_new_tokens=3)
    with pytest.raises(ValueError, match="2 prompts, but 1 adapters"):
        api.generate(["x", "y"], ["sql"])
    with pytest.raises(TypeError, match="`prompt_logprobs` must be True or False"):
        api.generate("x", prompt_logprobs=5)
    with pytest.raises(lorabay.Error, match="needs `prompt_logprobs=True`"):
        api.generate("x", max_tokens=0)
    with pytest.raises(lorabay.Error, match="`n` must be a whole number"):
        api.generate("x", n="2", return_exceptions=True)
    with pytest.raises(TypeError, match="prompt 1 is itself a list of prompts"):
        api.embed(["x", ["y", "z"]])
    with pytest.raises(TypeError, match="input_ids"):
        api.generate(tiny_tokenizer()("x"))
    unfrozen = peft_model(llama)
    unfrozen.base_model.model.model.norm.requires_grad_()
    with pytest.raises(lorabay.Error, match=r"norm\.weight can be trained"):
        api.push("unfrozen", unfrozen)
    with pytest.raises(TypeError, match="not a LlamaForCausalLM"):
        api.push("bare", load_base(llama))
    with pytest.raises(lorabay.Error, match=r"no answer from http://127\.0\.0\.1:9") as caught:
        lorabay.Client("http://tenant:made-up-key@127.0.0.1:9").generate("x")
    assert "made-up-key" not in str(caught.value)


def test_a_push_rejects_model_state_that_peft_would_not_save(api, llama):
    model = peft_model(llama, use_rslora=True, alpha_pattern={"q_proj": 3})
    with rescale_adapter_scale(model, 0.5), pytest.raises(lorabay.Error, match="the scale of"):
        api.push("state", model)
    model.add_adapter("other", LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model.merge_adapter(["other"])
    with pytest.raises(lorabay.Error, match="'other' is merged into"):
        api.push("state", model)
    model.unmerge_adapter()
    api.push("state", model)
    assert_logprobs_match(api.generate("one", "state", **GREEDY)[0], model)
    api.delete("state")


def test_ctrl_c_cancels_a_job_and_a_long_one_shows_progress(api, server, capsys):
    def interrupt():
        wait_until(lambda: "prompt" in capsys.readouterr().err, "the bar shows")
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores SIGINT.
    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        api.generate(["x"] * 200, max_tokens=8000, ignore_eos=True)
    idle = {"queued": 0, "running": 0, "waiting_for": None}
    wait_until(lambda: server.status()["base"] == idle, "its requests have ended")


def test_an_embedded_server_leaves_no_process_or_file(llama, adapter, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", isolated_environment(TMPDIR=str(tmp_path)))
    with pytest.raises(lorabay.Error, match=r"(?s)^invalid value 'fp32'.*possible values"):
        lorabay.LLM(llama, dtype="fp32")
    before = set(psutil.Process().children(recursive=True))
    handler = signal.getsignal(signal.SIGINT)
    flags = {"dtype": "bfloat16", "lora_modules": {"sql": adapter()}, "api_key": "made-up-key"}
    with lorabay.LLM(llama, timeout=TIMEOUT, **flags) as llm:
        assert llm.push("sql", adapter("new")) == llm.generate("x", "sql")[0].adapter_version == 1
        with pytest.raises(lorabay.Error, match="--api-key"):
            lorabay.Client(llm.url).generate("x")
        started = set(psutil.Process().children(recursive=True)) - before
        assert not any("made-up-key" in str(process.cmdline()) for process in started)
    assert started
    assert all(map(has_ended, started))
    assert not list(tmp_path.glob("lorabay-*"))
    assert signal.getsignal(signal.SIGINT) is handler
    llm.close()


@pytest.mark.slow
def test_an_embedded_server_ends_with_a_script_that_forks_and_is_killed(llama, tmp_path):
    script = (
        "import lorabay, os, sys\n"
        "llm = lorabay.LLM(sys.argv[1])\n"
        "if os.fork():\n"
        "    print('torch' in sys.modules)\n"
        "sys.stdin.read()"
    )
    env = isolated_environment(TMPDIR=str(tmp_path))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with psutil.Popen([sys.executable, "-uc", script, llama], env=env, **pipes) as caller:
        assert caller.stdout.readline() == b"False\n"
        started = [
            process
            for process in caller.children(recursive=True)
            if script not in process.cmdline()
        ]
        caller.kill()
        wait_until(lambda: all(map(has_ended, started)), "the server has ended")
    wait_until(lambda: not list(tmp_path.glob("lorabay-*")), "its directory is gone")
