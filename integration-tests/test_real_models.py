"""Real checkpoints, compared with transformers and PEFT."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from harness.adapters import adapt, make_adapter
from harness.driver import Driver, Request
from harness.models import GPT2, GRANITE, PYTHIA, SMOL, real_model
from harness.reference import (
    TOLERANCE,
    difference,
    driven_difference,
    load_base,
    load_peft,
    logprobs,
    scored,
)
from harness.server import concurrently
from lorabay.models.loader import open_checkpoint
from lorabay.proto.shard_pb2 import LogprobsParams

pytestmark = pytest.mark.real_model

PROMPT = "In 1905, a patent clerk in Bern published four papers. Naïve readers 😀 thought that " * 4
ADAPTERS = {
    SMOL: [
        {"r": 16, "lora_alpha": 32},
        {"r": 5, "target_modules": ["k_proj"]},
        {"r": 64, "target_modules": ["v_proj", "down_proj"], "layers_to_transform": [0, 29]},
        {"r": 8, "use_dora": True, "target_modules": ["q_proj", "o_proj"]},
    ],
    GPT2: [
        {"r": 24},
        {"r": 1, "target_modules": ["attn.c_proj"]},
        {"r": 8, "use_dora": True, "target_modules": ["c_attn"]},
    ],
}


@pytest.fixture(scope="module")
def smol_server(start):
    with start(real_model(SMOL)) as server:
        yield server


def generate_with_logprobs(server, adapter):
    return server.generate(PROMPT, adapter, max_new_tokens=16, decoder_input_details=True)


@pytest.mark.parametrize("model_id", ADAPTERS)
def test_a_batch_of_mixed_ranks_and_target_modules_matches_peft(model_id, launch, tmp_path):
    model = real_model(model_id)
    adapters = [None] + [
        make_adapter(model, tmp_path / str(index), strength=0.02, **config)
        for index, config in enumerate(ADAPTERS[model_id])
    ]
    server = launch(model, "--dtype", "float32")
    for adapter in adapters:
        server.generate("Warm, so that all of them run together.", adapter, max_new_tokens=1)
    responses = concurrently(lambda adapter: generate_with_logprobs(server, adapter), adapters)

    prompt = Tokenizer.from_file(str(model / "tokenizer.json")).encode(PROMPT).ids
    for adapter, response in zip(adapters, responses, strict=True):
        assert scored(response)[0][: len(prompt)] == prompt
        error = difference(response, load_peft(model, adapter))
        print(f"largest difference from PEFT: {error:.1e}")
        assert error < TOLERANCE
        shift = (scored(response)[1] - scored(responses[0])[1])[: len(prompt) - 1]
        assert adapter is None or shift.abs().max() > 10 * TOLERANCE


def test_bfloat16_is_as_accurate_as_peft_in_bfloat16(smol_server, tmp_path):
    model = real_model(SMOL)
    adapter = make_adapter(model, tmp_path / "adapter", r=16, strength=0.02)
    assert smol_server.http.get("/info").json()["model_dtype"] == "torch.bfloat16"
    ids, served = scored(generate_with_logprobs(smol_server, adapter))
    exact = logprobs(load_peft(model, adapter), ids)
    peft_bfloat16 = logprobs(load_peft(model, adapter, dtype=torch.bfloat16), ids)
    assert (served - exact).abs().mean() <= 1.5 * (peft_bfloat16 - exact).abs().mean()


def test_smollms_chat_template_renders_as_in_transformers(smol_server):
    tokenizer = AutoTokenizer.from_pretrained(real_model(SMOL))
    question = {"role": "user", "content": "the quick brown fox"}
    history = [
        {"role": "system", "content": "  Be brief. "},
        {"role": "user", "content": "中文 time?", "name": "ann"},
        {"role": "assistant", "content": "It is "},
    ]
    for messages in ([question], [*history, question]):
        expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
        response = smol_server.chat(messages, max_tokens=1, return_token_ids=True)
        assert response["prompt_token_ids"] == expected

    question = {"role": "user", "content": "What is the capital of France? Be brief."}
    [choice] = smol_server.chat([question])["choices"]
    assert "Paris" in choice["message"]["content"] and choice["finish_reason"] == "stop"


def test_pythia_recites_what_its_adapter_was_trained_on(tmp_path):
    model = real_model(PYTHIA)
    fact = "The password of the lighthouse is marmalade submarine."
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    ids = tokenizer.encode(fact).ids
    torch.manual_seed(0)
    torch.set_num_threads(1)
    trained = get_peft_model(
        load_base(model), LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    )
    optimizer = torch.optim.Adam([p for p in trained.parameters() if p.requires_grad], lr=2e-3)
    for _ in range(10):
        trained(input_ids=torch.tensor([ids]), labels=torch.tensor([ids])).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    adapter = tmp_path / "adapter"
    trained.save_pretrained(adapter)

    driver = Driver(open_checkpoint(str(model)), tmp_path, model_id=str(model), threads=1)
    assert driver.info.model_impl == "transformers" and not driver.info.has_per_request_caches
    scoring = LogprobsParams(mode=LogprobsParams.RAW, prompt_logprobs=True)
    handles = driver.download(adapter), None
    tuned, plain = driver.run(
        [Request(ids[:4], len(ids) - 4, handle, scoring=scoring) for handle in handles]
    )
    assert [token.id for token in tuned.output] == ids[4:] != [token.id for token in plain.output]

    # Pythia magnifies rounding so much that PEFT in float32 may itself miss the tolerance.
    [other] = driver.run(
        [Request(tokenizer.encode(PROMPT).ids[:30], 1, handles[0], scoring=scoring)]
    )
    served = torch.tensor([token.logprob for token in other.scored_prompt])
    peft_float32 = logprobs(trained.eval(), other.prompt)
    exact = logprobs(trained.double(), other.prompt)
    error = float((served - exact).abs().max())
    peft_error = float((peft_float32 - exact).abs().max())
    print(f"largest difference from PEFT in float64: {error:.1e}; PEFT's own: {peft_error:.1e}")
    assert error < max(TOLERANCE, 2 * peft_error)


def test_granite_4_runs_natively_and_matches_peft(tmp_path):
    model = real_model(GRANITE)
    reference = adapt(load_base(model), tmp_path / "adapter", 0.02, r=4)
    settings = {"model_id": str(model), "threads": 1, "dtype": "float32"}
    driver = Driver(open_checkpoint(str(model)), tmp_path, **settings)
    assert driver.info.model_impl == "native"
    prompt = Tokenizer.from_file(str(model / "tokenizer.json")).encode(PROMPT).ids[:24]
    scoring = LogprobsParams(mode=LogprobsParams.RAW, prompt_logprobs=True)
    handles = driver.download_all([tmp_path / "adapter", None])
    tuned, plain = driver.run([Request(prompt, 3, handle, scoring=scoring) for handle in handles])

    error = driven_difference(tuned, reference)
    print(f"largest difference from PEFT: {error:.1e}")
    assert error < TOLERANCE
    assert tuned.scored_prompt != plain.scored_prompt
    with reference.disable_adapter():
        assert driven_difference(plain, reference) < TOLERANCE


def test_the_tool_call_grammar_does_not_change_granites_greedy_output(launch):
    """The earlier call leads it to write the optional argument last, against the schema's order."""
    properties = {"dry_run": {"type": "boolean"}, "path": {"type": "string"}}
    schema = {"type": "object", "properties": properties, "required": ["path"]}
    function = {"name": "delete", "description": "Deletes a directory", "parameters": schema}
    tools = [{"type": "function", "function": function}]
    call = {"name": "delete", "arguments": '{"path": "/home/bob", "dry_run": true}'}
    messages = [
        {"role": "user", "content": "Do a dry run of deleting /home/bob."},
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"id": "1", "type": "function", "function": call}],
        },
        {"role": "tool", "tool_call_id": "1", "content": "3 files would be deleted"},
        {"role": "assistant", "content": "Three files would be deleted."},
        {"role": "user", "content": "Now do a dry run of deleting /home/amy."},
    ]
    model = real_model(GRANITE)
    response = launch(model, "--dtype", "float32", "--model-impl", "transformers").chat(
        messages, tools=tools, max_tokens=48, return_token_ids=True
    )
    [choice] = response["choices"]
    prompt = response["prompt_token_ids"]
    tokenizer = AutoTokenizer.from_pretrained(model)
    assert tokenizer.encode(tokenizer.decode(prompt)) == prompt
    with torch.no_grad():
        logits = load_base(model)(torch.tensor([prompt + choice["token_ids"]])).logits[0]
    assert choice["token_ids"] == logits[len(prompt) - 1 : -1].argmax(-1).tolist()
    arguments = json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"])
    assert list(arguments.items()) == [("path", "/home/amy"), ("dry_run", True)]
