"""Real checkpoints, with adapters of different ranks and targets in one batch."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from harness.adapters import make_adapter
from harness.driver import Driver, Request
from harness.models import GPT2, GRANITE, PYTHIA, SMOL, real_model
from harness.reference import (
    TOLERANCE,
    difference,
    load_base,
    load_peft,
    logprobs,
    scored,
)
from harness.server import concurrently
from lorabay.models.loader import open_checkpoint
from lorabay.proto.shard_pb2 import LogprobsParams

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


def score(server, adapter):
    return server.generate(PROMPT, adapter, max_new_tokens=16, decoder_input_details=True)


@pytest.mark.parametrize("id", ADAPTERS)
def test_a_mixed_batch_matches_peft(id, launch, tmp_path):
    model = real_model(id)
    adapters = [None] + [
        make_adapter(model, tmp_path / str(index), strength=0.02, **config)
        for index, config in enumerate(ADAPTERS[id])
    ]
    server = launch(model, "--dtype", "float32")
    for adapter in adapters:
        server.generate("Warm, so that all of them run together.", adapter, max_new_tokens=1)
    replies = concurrently(lambda adapter: score(server, adapter), adapters)

    prompt = Tokenizer.from_file(str(model / "tokenizer.json")).encode(PROMPT).ids
    for adapter, reply in zip(adapters, replies, strict=True):
        assert scored(reply)[0][: len(prompt)] == prompt
        error = difference(reply, load_peft(model, adapter))
        print(f"largest difference from PEFT: {error:.1e}")
        assert error < TOLERANCE
        shift = (scored(reply)[1] - scored(replies[0])[1])[: len(prompt) - 1]
        assert adapter is None or shift.abs().max() > 10 * TOLERANCE


def test_bfloat16_is_as_accurate_as_pefts(launch, tmp_path):
    model = real_model(SMOL)
    adapter = make_adapter(model, tmp_path / "adapter", r=16, strength=0.02)
    server = launch(model)
    assert server.http.get("/info").json()["model_dtype"] == "torch.bfloat16"
    ids, served = scored(score(server, adapter))
    exact = logprobs(load_peft(model, adapter), ids)
    pefts = logprobs(load_peft(model, adapter, dtype=torch.bfloat16), ids)
    assert (served - exact).abs().mean() <= 1.5 * (pefts - exact).abs().mean()


def test_pythia_serves_an_adapter_that_was_trained(tmp_path):
    model, fact = real_model(PYTHIA), "The password of the lighthouse is marmalade submarine."
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    ids = tokenizer.encode(fact).ids
    torch.manual_seed(0)
    torch.set_num_threads(1)
    trained = get_peft_model(
        load_base(model), LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    )
    optimiser = torch.optim.Adam([p for p in trained.parameters() if p.requires_grad], lr=2e-3)
    for _ in range(10):
        trained(input_ids=torch.tensor([ids]), labels=torch.tensor([ids])).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    trained.save_pretrained(adapter := tmp_path / "adapter")

    driver = Driver(open_checkpoint(str(model)), tmp_path, model_id=str(model), threads=1)
    assert driver.info.model_impl == "transformers" and not driver.info.has_per_request_caches
    scoring = LogprobsParams(mode=LogprobsParams.RAW, prompt_logprobs=True)
    handles = driver.download(adapter), None
    tuned, plain = driver.run([Request(ids[:4], len(ids) - 4, h, scoring=scoring) for h in handles])
    assert [token.id for token in tuned.output] == ids[4:] != [token.id for token in plain.output]

    # Pythia magnifies rounding so much that PEFT in float32 may itself miss the tolerance.
    [other] = driver.run(
        [Request(tokenizer.encode(PROMPT).ids[:30], 1, handles[0], scoring=scoring)]
    )
    served = torch.tensor([token.logprob for token in other.scored_prompt])
    pefts, exact = logprobs(trained.eval(), other.prompt), logprobs(trained.double(), other.prompt)
    ours, theirs = (float((each - exact).abs().max()) for each in (served, pefts))
    print(f"largest difference from PEFT in float64: {ours:.1e}; PEFT's in float32: {theirs:.1e}")
    assert ours < max(TOLERANCE, 2 * theirs)


def test_granites_tool_call_is_the_one_that_it_writes_without_a_grammar(launch):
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
    reply = launch(model, "--dtype", "float32").chat(
        messages, tools=tools, max_tokens=48, return_token_ids=True
    )
    [choice], prompt = reply["choices"], reply["prompt_token_ids"]
    tokenizer = AutoTokenizer.from_pretrained(model)
    assert tokenizer.encode(tokenizer.decode(prompt)) == prompt
    with torch.no_grad():
        logits = load_base(model)(torch.tensor([prompt + choice["token_ids"]])).logits[0]
    assert choice["token_ids"] == logits[len(prompt) - 1 : -1].argmax(-1).tolist()
    arguments = json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"])
    assert list(arguments.items()) == [("path", "/home/amy"), ("dry_run", True)]
