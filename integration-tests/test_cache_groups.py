"""Sliding windows, recurrent states and LongRoPE, with the router's own block manager."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from harness.adapters import make_adapter
from harness.faults import Faults
from harness.models import VOCABULARY_SIZE, tiny_model
from harness.reference import TOLERANCE, all_logprobs, load_peft
from harness.server import Server, concurrently, wait_until

pytestmark = pytest.mark.slow

SMALL_STEPS = "--max-batch-prefill-tokens", 48, "--threads", 1
WITH_LOGPROBS = {"logprobs": 0, "ignore_eos": True, "return_token_ids": True}
TWO_STEPS_IN_FLIGHT = {"LORABAY_STEPS_IN_FLIGHT": "2"}


def random_tokens(count, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(1, VOCABULARY_SIZE, (count,), generator=generator).tolist()


@dataclass
class Completion:
    prompt: list[int]
    token_ids: list[int]
    logprobs: list[float]
    num_cached_tokens: int


def completions_of(prompt, response):
    cached = response["usage"]["prompt_tokens_details"]["cached_tokens"]
    return [
        Completion(prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"], cached)
        for choice in response["choices"]
    ]


@dataclass
class Deployment:
    """A server, an adapter for its model, and PEFT's model with that adapter."""

    server: Server
    adapter: Path
    reference: torch.nn.Module

    def complete(self, prompt, max_tokens, use_adapter=True):
        adapter = self.adapter if use_adapter else None
        response = self.server.complete(prompt, adapter, max_tokens=max_tokens, **WITH_LOGPROBS)
        assert response["usage"]["completion_tokens"] == max_tokens
        [completion] = completions_of(prompt, response)
        return completion

    def complete_all(self, prompts, max_tokens):
        return concurrently(lambda prompt: self.complete(prompt, max_tokens), prompts)

    def error(self, prompt, token_ids, logprobs):
        """Returns the largest difference between `logprobs` and PEFT's for the same tokens."""
        expected = all_logprobs(self.reference, prompt + token_ids[:-1])[len(prompt) - 1 :]
        expected = expected[range(len(token_ids)), token_ids]
        return float((expected - torch.tensor(logprobs)).abs().max())

    def assert_matches_peft(self, completion):
        assert self.error(completion.prompt, completion.token_ids, completion.logprobs) < TOLERANCE

    def complete_and_check(self, prompt, max_tokens):
        completion = self.complete(prompt, max_tokens)
        self.assert_matches_peft(completion)
        return completion


@pytest.fixture(scope="module")
def phi3(start, tmp_path_factory):
    """Serves a model with a sliding window and LongRoPE in every layer."""
    directory = tmp_path_factory.mktemp("phi3")
    rope = {"rope_type": "longrope", "short_factor": [1, 1.5, 2] * 2, "long_factor": [9] * 6}
    fields = {"sliding_window": 70, "original_max_position_embeddings": 150, "pad_token_id": 0}
    model = tiny_model(directory / "model", "phi3", rope_parameters=rope, **fields)
    adapter = make_adapter(model, directory / "adapter")
    flags = ("--max-batch-total-tokens", 448, *SMALL_STEPS)
    with start(model, *flags, env=TWO_STEPS_IN_FLIGHT) as server:
        yield Deployment(server, adapter, load_peft(model, adapter))


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return Faults(tmp_path_factory.mktemp("faults"))


@pytest.fixture(scope="module")
def hybrid(start, tmp_path_factory, faults):
    """Serves a hybrid model whose cache has 12 KV blocks and 4 recurrent states."""
    directory = tmp_path_factory.mktemp("hybrid")
    model = tiny_model(
        directory / "model",
        "qwen3_5_text",
        layer_types=["linear_attention", "full_attention"],
        head_dim=16,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=10,
        linear_value_head_dim=35,
    )
    adapter = make_adapter(model, directory / "adapter")
    env = faults.environment | TWO_STEPS_IN_FLIGHT
    with start(model, "--max-batch-total-tokens", 768, *SMALL_STEPS, env=env) as server:
        assert server.http.get("/info").json()["model_impl"] == "native"
        yield Deployment(server, adapter, load_peft(model, adapter))


def test_sliding_window_requests_may_exceed_the_kv_cache_and_still_hit_the_prefix_cache(phi3):
    info = phi3.server.http.get("/info").json()
    assert (info["max_batch_total_tokens"], info["max_total_tokens"]) == (448, 8192)

    prompts = [random_tokens(500 + seed, seed) for seed in range(2, 6)]
    for completion in phi3.complete_all(prompts, 80):
        phi3.assert_matches_peft(completion)
    prompt = random_tokens(1000, 9)
    output = phi3.complete_and_check(prompt, 100).token_ids
    assert phi3.complete_and_check([*prompt, *output, 1, 2], 4).num_cached_tokens == 1088
    assert phi3.complete_and_check([*prompt, 1, 2], 4).num_cached_tokens == 960
    assert phi3.complete_and_check(prompt[:200], 4).num_cached_tokens == 0
    assert phi3.server.metric("vllm:kv_cache_usage_perc") == 0


def test_longrope_switches_to_its_long_factors_where_transformers_does(phi3):
    prompt = random_tokens(140, 0)
    completion = phi3.complete(prompt, 30)
    token_ids = completion.token_ids
    logprobs = completion.logprobs
    # The eleventh token is the last one whose context has at most 150 tokens.
    assert phi3.error(prompt, token_ids[:11], logprobs[:11]) < TOLERANCE
    assert phi3.error(prompt + token_ids[:11], token_ids[11:], logprobs[11:]) < TOLERANCE
    assert phi3.error(prompt, token_ids, logprobs) > 10 * TOLERANCE

    # Short and long requests each reuse only the blocks that were computed with their factors.
    prompt = random_tokens(400, 1)
    completions = [phi3.complete_and_check(prompt[:length], 1) for length in (150, 151, 140, 400)]
    assert [completion.num_cached_tokens for completion in completions] == [0, 0, 128, 128]


def test_a_hybrid_model_reuses_the_previous_turn_with_or_without_its_output(hybrid):
    prompt = random_tokens(150, 0)
    first_turn = hybrid.complete_and_check(prompt, 200)
    assert first_turn.num_cached_tokens == 0
    with_output = [*prompt, *first_turn.token_ids, 1, 2]
    assert hybrid.complete_and_check(with_output, 4).num_cached_tokens == 320
    without_output = prompt[:-3] + random_tokens(30, 1)
    assert hybrid.complete_and_check(without_output, 4).num_cached_tokens == 128
    assert hybrid.complete(prompt, 1, use_adapter=False).num_cached_tokens == 0


def test_common_prefixes_and_parallel_samples_share_a_recurrent_state(hybrid):
    prompts = [random_tokens(100, 2) + random_tokens(120, seed) for seed in (3, 4, 5)]
    completions = [hybrid.complete_and_check(prompt, 3) for prompt in prompts]
    assert [completion.num_cached_tokens for completion in completions] == [0, 0, 64]

    prompt = random_tokens(90, 6)
    options = {"temperature": 1, "seed": 0, "n": 3, "max_tokens": 70}
    response = hybrid.server.complete(prompt, hybrid.adapter, **options, **WITH_LOGPROBS)
    samples = completions_of(prompt, response)
    assert len({tuple(sample.token_ids) for sample in samples}) == 3
    for sample in samples:
        hybrid.assert_matches_peft(sample)


def test_a_hybrid_models_requests_survive_preemption_and_a_shard_crash(hybrid, faults):
    """Four requests hold a state at once, and then need twice as many KV blocks as there are."""
    server = hybrid.server
    prompts = [random_tokens(100 + seed, seed) for seed in range(10, 16)]
    with ThreadPoolExecutor(1) as pool:
        with faults.slow_steps():
            running = pool.submit(hybrid.complete_all, prompts, 260)
            wait_until(lambda: server.metric("vllm:num_requests_running") == 4, "four run")
            server.shard().kill()
        for completion in running.result():
            hybrid.assert_matches_peft(completion)
    assert server.metric("lorabay_shard_restarts_total") == 1
    assert server.metric("vllm:kv_cache_usage_perc") == 0
