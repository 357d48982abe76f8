"""Tests what RL trainers use: token ids and processed logprobs, and then TRL itself."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from harness.reference import TOLERANCE, all_logprobs, load_peft
from harness.server import TIMEOUT, concurrently, isolated_environment

IDS = [5, 17, 260, 33]
SAMPLING = {"temperature": 0.7, "top_k": 40, "top_p": 0.9, "max_tokens": 12, "logprobs": 3}
SAMPLING |= {"seed": 2**63 - 1, "ignore_eos": True}


def test_token_id_responses_have_the_logprobs_after_sampling_filters(server, llama, adapter):
    adapter_dir = adapter()
    body = {"model": str(adapter_dir), "token_ids": IDS, "sampling_params": SAMPLING}
    [choice] = server.post("/inference/v1/generate", **body).json()["choices"]
    ids = choice["token_ids"]
    raw = all_logprobs(load_peft(llama, adapter_dir), IDS + ids)[len(IDS) - 1 : -1]
    processed = raw
    for warper in (TemperatureLogitsWarper(0.7), TopKLogitsWarper(40), TopPLogitsWarper(0.9)):
        processed = warper(None, processed).log_softmax(dim=-1)
    masks = [logprobs.isfinite().nonzero().flatten().tolist() for logprobs in processed]
    assert choice["sampling_mask"] == masks

    tokens = choice["logprobs"]["content"]
    for logprobs, mask, token_id, token in zip(processed, masks, ids, tokens, strict=True):
        top_ids = logprobs.topk(min(3, len(mask))).indices.tolist()
        entries = [token, *token["top_logprobs"]]
        assert [entry["token_id"] for entry in entries] == [token_id, *top_ids]
        for entry in entries:
            expected = float(logprobs[entry["token_id"]])
            assert entry["logprob"] == pytest.approx(expected, abs=TOLERANCE)

    id_strings = [f"token_id:{token_id}" for token_id in ids]
    for as_ids, expected in ((True, processed), (False, raw)):
        response = server.complete(IDS, adapter_dir, return_tokens_as_token_ids=as_ids, **SAMPLING)
        [choice] = response["choices"]
        served = torch.tensor(choice["logprobs"]["token_logprobs"])
        assert (served - expected[range(len(ids)), ids]).abs().max() < TOLERANCE
        assert (choice["logprobs"]["tokens"] == id_strings) == as_ids


@pytest.mark.slow
def test_two_trl_trainers_share_a_server_as_tenants(launch, llama, tmp_path):
    samplings = {"plain": {"temperature": 0.8}, "filtered": {"top_p": 0.9, "top_k": 20}}
    tenants = [
        {"name": name, "key": f"{name}-key", "adapter_dir": str(tmp_path / name)}
        for name in samplings
    ]
    file = tmp_path / "tenants.json"
    file.write_text(json.dumps(tenants))
    server = launch(llama, "--tenants", file, "--dtype", "float32", "--max-total-tokens", 256)
    assert server.try_generate("x").status_code == 401

    def train(name):
        # The last step must use samples of a trained policy, by when the first policy is unloaded.
        config = {"max_steps": 4, "max_staleness": 2, "learning_rate": 0.02, "num_generations": 4}
        config |= {"max_completion_length": 8, "per_device_train_batch_size": 8}
        config |= {"vllm_server_base_url": server.url.replace("//", f"//{name}:{name}-key@")}
        config |= {"max_concurrent_rollouts": 8} | samplings[name]
        command = [sys.executable, "-m", "harness.grpo", llama, tmp_path / name, json.dumps(config)]
        env = isolated_environment(OMP_NUM_THREADS="1", PYTHONPATH=str(Path(__file__).parent))
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=TIMEOUT)

    for name, run in zip(samplings, concurrently(train, samplings), strict=True):
        assert run.returncode == 0, run.stderr[-5000:]
        results = [json.loads(part.splitlines()[0]) for part in run.stdout.split("RESULT ")[1:]]
        steps, sampled_at, differences = zip(*results, strict=True)
        assert set(steps) == {0, 1, 2, 3}
        assert max(sampled_at) > 0
        assert max(differences) < TOLERANCE
        print(f"{name}: {len(results)} samples differ by at most {max(differences):.1e}")
        tenant = server.with_key(f"{name}-key")
        digests = {tenant.adapter(adapter_name)["digest"] for adapter_name in tenant.names()}
        assert len(digests) == len(tenant.names()) == 3
