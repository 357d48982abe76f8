"""Which implementation runs a model, and what the router makes of caches that are private."""

from harness.adapters import make_adapter
from harness.architectures import reference, shrunk_model
from harness.reference import TOLERANCE, assert_same_output, difference
from harness.server import concurrently


def has_imported_transformers(server):
    """Its modelling code brings the tokenizers library, for which a shard has no other use."""
    return any("/tokenizers/" in each.path for each in server.shard().memory_maps())


def test_a_native_model_does_without_transformers(server):
    assert server.http.get("/info").json()["model_impl"] == "native"
    assert not has_imported_transformers(server)


def test_a_hybrid_is_right_across_chunks_preemption_and_repeated_prompts(launch, tmp_path):
    model = shrunk_model(tmp_path / "model", "lfm2")
    adapter = make_adapter(model, tmp_path / "adapter")
    sizes = "--max-batch-total-tokens", 256, "--max-batch-prefill-tokens", 48, "--threads", 1
    server = launch(model, "--model-impl", "transformers", *sizes)
    info = server.http.get("/info").json()
    assert (info["model_impl"], info["max_batch_total_tokens"]) == ("transformers", 256)
    assert has_imported_transformers(server)
    # Two of these fill the four blocks, and each then needs a third.
    prompt, output = "0123456789" * 11, {"max_new_tokens": 40}
    alone = {
        id: server.generate(prompt, id, decoder_input_details=True, **output)
        for id in (None, adapter)
    }
    for id, reply in alone.items():
        assert difference(reply, reference(model, id)) < TOLERANCE

    ids = [None, adapter] * 2
    replies = concurrently(lambda id: server.generate(prompt, id, **output), ids)
    for id, reply in zip(ids, replies, strict=True):
        assert_same_output(reply, alone[id])
    assert server.metric("lorabay_prefix_cache_hit_tokens_total") == 0
