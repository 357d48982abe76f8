"""Real checkpoints, with adapters of different ranks and targets in one batch."""

import pytest
import torch
from tokenizers import Tokenizer

from harness.adapters import make_adapter
from harness.models import GPT2, SMOL, real_model
from harness.reference import TOLERANCE, difference, load_peft, logprobs, scored
from harness.server import concurrently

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
