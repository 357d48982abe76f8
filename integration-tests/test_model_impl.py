"""--model-impl, and scheduling for the caches and states of models that transformers runs."""

import pytest

from harness.adapters import make_adapter
from harness.architectures import reference, shrunk_model
from harness.reference import TOLERANCE, assert_same_output, difference
from harness.server import concurrently


def test_a_supported_family_runs_natively_by_default(server):
    assert server.http.get("/info").json()["model_impl"] == "native"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "caches_prefixes"), [("xglm", False), ("lfm2", True), ("mamba", False)]
)
def test_a_model_is_correct_under_chunked_prefill_and_preemption(
    launch, tmp_path, model_type, caches_prefixes
):
    model = shrunk_model(tmp_path / "model", model_type)
    targets = ["in_proj", "q_proj"]
    adapter = make_adapter(model, tmp_path / "adapter", target_modules=targets)
    sizes = "--max-batch-total-tokens", 256, "--max-batch-prefill-tokens", 48, "--threads", 1
    server = launch(model, "--model-impl", "transformers", *sizes)
    info = server.http.get("/info").json()
    assert (info["model_impl"], info["max_batch_total_tokens"]) == ("transformers", 256)
    # Two such requests fill the four blocks, and each then needs a third.
    prompt = "0123456789" * 11
    params = {"max_new_tokens": 40}
    alone = {
        adapter_id: server.generate(prompt, adapter_id, decoder_input_details=True, **params)
        for adapter_id in (None, adapter)
    }
    for adapter_id, response in alone.items():
        assert difference(response, reference(model, adapter_id)) < TOLERANCE
    # Whether the concurrent requests find a cached prefix depends on their order.
    assert_same_output(server.generate(prompt, adapter, **params), alone[adapter])

    adapter_ids = [None, adapter] * 2
    responses = concurrently(
        lambda adapter_id: server.generate(prompt, adapter_id, **params), adapter_ids
    )
    for adapter_id, response in zip(adapter_ids, responses, strict=True):
        assert_same_output(response, alone[adapter_id])
    assert (server.metric("lorabay_prefix_cache_hit_tokens_total") > 0) == caches_prefixes
