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
from harness.models import tiny_tokenizer
from harness.reference import TOLERANCE, load_base, logprobs
from harness.server import has_ended, isolated_environment, wait_until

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


def test_invalid_arguments_raise_clear_errors(api, llama):
    with pytest.raises(TypeError, match="max_new_tokens"):
        api.generate("x", max_new_tokens=3)
    with pytest.raises(ValueError, match="2 prompts, but 1 adapters"):
        api.generate(["x", "y"], ["sql"])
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
    with lorabay.LLM(llama, **flags) as llm:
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
