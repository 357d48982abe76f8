"""Runs `lorabay verify` on a real server, and on a proxy that makes it look like other servers."""

import json
import shutil
from http.server import BaseHTTPRequestHandler

import pytest
from typer.testing import CliRunner

from harness.adapters import edit_config, edit_tensors, make_adapter, rename_tensors
from harness.hub import LocalServer
from harness.models import VOCABULARY_SIZE, tiny_tokenizer
from lorabay.cli import app

BASE = "__base_model__"


class Proxy(LocalServer):
    """Answers each completion request with `complete(body)`, which gives a status and a body."""

    def __init__(self, complete, cards):
        super().__init__(_ProxyHandler)
        self.complete = complete
        self.cards = cards
        self.keys = set()


class _ProxyHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._answer(200, {"data": self.server.owner.cards})

    def do_POST(self):
        proxy = self.server.owner
        proxy.keys.add(self.headers["Authorization"])
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self._answer(*proxy.complete(body))

    def _answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def plain(llama, tmp_path_factory):
    return make_adapter(llama, tmp_path_factory.mktemp("verify") / "plain")


@pytest.fixture
def run(llama, server):
    def run(adapter, served_as, *flags, url=server.url):
        arguments = [adapter, "--model-id", llama, "--url", url, "--served-as", served_as, *flags]
        return CliRunner().invoke(app, ["verify", *map(str, arguments)], catch_exceptions=False)

    return run


@pytest.fixture
def verify(run):
    def verify(*arguments, **options):
        result = run(*arguments, "--json", **options)
        assert result.stdout, result.output
        report = json.loads(result.stdout)
        assert result.exit_code == (0 if report["verdict"] == "match" else 1)
        return report

    return verify


@pytest.fixture
def forward(server):
    def forward(body):
        response = server.post("/v1/completions", **body)
        return response.status_code, response.json()

    return forward


def error_of(result):
    """Returns the message that the command exited with, and checks that it printed nothing else."""
    message = str(result.exception)
    assert (result.exit_code, result.stdout.strip()) == (1, message)
    assert message.startswith("error: ")
    return message


def half_scale(adapter, tmp_path):
    return edit_config(shutil.copytree(adapter, tmp_path / "half"), lora_alpha=4)


def test_an_adapter_from_the_hub_matches(run, plain, server, hub, hub_client):
    hub_id = f"{hub.publish('acme/verified', plain.parent, revision='v1')}/plain@v1"
    result = run(hub_id, plain, url=f"{server.url}/v1")
    assert result.exit_code == 0, result.output
    assert result.stdout.startswith("match: ")
    assert "(measured)" in result.stdout


@pytest.mark.parametrize(
    "config",
    [
        {"init_lora_weights": "pissa"},
        {"alora_invocation_tokens": [17, 23]},
        {"vocabulary": VOCABULARY_SIZE + 19, "modules_to_save": ["embed_tokens", "lm_head"]},
    ],
    ids=lambda config: next(iter(config)),
)
def test_forms_that_need_more_than_loading_match(verify, adapter, config):
    directory = adapter(**config)
    report = verify(directory, directory)
    assert report["verdict"] == "match"
    assert report["error"] < 1e-3


def test_the_base_model_counts_as_ignored(verify, plain):
    report = verify(plain, BASE)
    assert (report["verdict"], report["too_weak"]) == ("ignored", False)
    for difference in report["differences"]:
        assert difference["server_logprob"] == pytest.approx(difference["base_logprob"], abs=1e-3)
        assert abs(difference["server_logprob"] - difference["peft_logprob"]) > report["error"]


def test_a_wrong_scale_and_a_dropped_module_are_mismatches(verify, plain, tmp_path):
    dropped = shutil.copytree(plain, tmp_path / "dropped")
    with edit_tensors(dropped) as tensors:
        tensors["base_model.model.model.layers.1.self_attn.k_proj.lora_B.weight"].zero_()
    for served in (half_scale(plain, tmp_path), dropped):
        assert verify(plain, served)["verdict"] == "mismatch"


def test_an_adapter_without_effect_never_matches(run, adapter):
    untrained = adapter(strength=0)
    result = run(untrained, untrained)
    assert result.exit_code == 1
    assert result.stdout.startswith("ignored, or too weak to tell: ")


@pytest.mark.parametrize("has_logprobs", [True, False])
def test_a_strict_server_that_takes_only_text_and_adds_a_bos_token(
    verify, forward, plain, tmp_path, has_logprobs
):
    tokenizer = tiny_tokenizer()
    tokenizer.bos_token = "<eos>"
    with_bos = shutil.copytree(plain, tmp_path / "with-bos")
    tokenizer.save_pretrained(with_bos)

    def complete(body):
        logprobs = body.pop("logprobs", 0)
        if len(body) > 4 or logprobs > 5 or not isinstance(body["prompt"], str):
            return 422, {"error": "invalid request"}
        body["prompt"] = "<eos>" + body["prompt"]
        return forward(body | {"logprobs": logprobs if has_logprobs else None})

    cases = {plain: "match", BASE: "ignored", half_scale(plain, tmp_path): "mismatch"}
    with Proxy(complete, [{"id": BASE}]) as proxy:
        for served, verdict in cases.items():
            report = verify(with_bos, served, url=proxy.url)
            assert (report["verdict"], report["has_logprobs"]) == (verdict, has_logprobs)


def test_a_server_that_selects_adapters_as_llama_cpp_does(verify, forward, plain):
    def entry(token, logprob):
        return {"id": int(token.removeprefix("token_id:")), "token": "", "logprob": logprob}

    def complete(body):
        [lora] = body.pop("lora", [{"scale": 0}])
        status, response = forward(body | {"model": str(plain) if lora["scale"] else BASE})
        lists = response["choices"][0]["logprobs"]
        content = [
            entry(token, top[token]) | {"top_logprobs": [entry(*item) for item in top.items()]}
            for token, top in zip(lists["tokens"], lists["top_logprobs"], strict=True)
        ]
        response["choices"][0]["logprobs"] = {"content": content}
        return status, response

    with Proxy(complete, [{"id": "model.gguf", "owned_by": "llamacpp"}]) as proxy:
        lora = '{"lora": [{"id": 0, "scale": 1}]}'
        report = verify(plain, "any", "--extra-body", lora, url=proxy.url)
    assert report["verdict"] == "match"
    assert report["noise_is_measured"]


def test_lorabays_default_adapter_is_not_taken_for_its_base_model(verify, forward, server, plain):
    cards = server.http.get("/v1/models").json()["data"]

    def complete(body):
        is_default = body["model"] == cards[0]["id"]
        return forward(body | {"model": str(plain)} if is_default else body)

    with Proxy(complete, cards) as proxy:
        report = verify(plain, plain, url=proxy.url)
    assert (report["verdict"], report["noise_is_measured"]) == ("match", True)


def test_the_users_prompts_and_key_are_sent(verify, forward, plain, tmp_path, monkeypatch):
    monkeypatch.setenv("LORABAY_API_KEY", "the key of another server")
    data = tmp_path / "data.jsonl"
    data.write_text(json.dumps({"messages": [{"role": "user", "content": "hi"}]}))
    tokenizer = tiny_tokenizer()
    prompts = set()

    def complete(body):
        prompts.add(tokenizer.decode(body["prompt"]))
        return forward(body)

    with Proxy(complete, []) as proxy:
        flags = ("--prompt", "the fox", "--data", data)
        assert verify(plain, plain, *flags, url=proxy.url)["verdict"] == "match"
        assert proxy.keys == {None}
        verify(plain, plain, *flags, "--api-key", "secret", url=proxy.url)
        assert proxy.keys == {None, "Bearer secret"}
    assert prompts == {"the fox", "user: hi<eos>assistant: "}


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((404, {"error": {"message": "no \x1b[2J"}}), "the server refused sql: no \\x1b[2J"),
        ((500, {"error": "out of memory"}), "the server failed: out of memory"),
        ((200, {"choices": []}), "the server's answer is not a completion"),
        ((200, {"choices": [{"text": ""}]}), "only 0 tokens that can be compared"),
    ],
)
def test_a_servers_error_is_no_verdict(run, plain, answer, message):
    with Proxy(lambda _: answer, []) as proxy:
        result = run(plain, "sql", "--json", url=proxy.url)
    assert message in error_of(result)


def test_bad_input_is_named(run, plain, adapter, tmp_path):
    misnamed = rename_tensors(adapter(), lambda key: key.replace("v_proj", "w_proj"))
    cases = {
        "adapter_config.json": run(tmp_path, plain),
        "PEFT cannot run": run(misnamed, plain),
        "a prompt is empty": run(plain, plain, "--prompt", ""),
        "must be a JSON object": run(plain, plain, "--extra-body", "[]"),
        "no answer from": run(plain, plain, url="http://127.0.0.1:9"),
    }
    for message, result in cases.items():
        assert message in error_of(result)


def test_the_help_is_shown():
    result = CliRunner().invoke(app, ["verify", "--help"], catch_exceptions=False)
    assert "--served-as" in result.stdout
