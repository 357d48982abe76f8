"""Serves a base model from a GGUF file on the Hub, with an adapter for its original."""

import pytest
from transformers import AutoTokenizer

from harness.adapters import make_adapter
from harness.gguf_models import TYPES, GGUFModel, original_model
from harness.reference import TOLERANCE, difference, load_peft

pytestmark = pytest.mark.slow


def test_a_file_on_the_hub_serves_an_adapter_with_its_own_template(hub, launch, tmp_path):
    original = original_model(tmp_path / "original", "llama-3")
    model = GGUFModel(original, "llama-3", TYPES)
    (tmp_path / "repository/mixed").mkdir(parents=True)
    for name in ("mixed/tiny.gguf", "other.gguf"):
        model.save(tmp_path / "repository" / name)
    repository = hub.publish("quantizer/tiny-GGUF", tmp_path / "repository")
    adapter = make_adapter(original, tmp_path / "adapter")
    tokenizer = AutoTokenizer.from_pretrained(original)
    tokenizer.save_pretrained(adapter)  # as trainers do

    cache = {"HF_HUB_CACHE": str(tmp_path / "cache")}
    server = launch(f"{repository}/mixed/tiny.gguf", "--dtype", "float32", env=cache)
    assert not hub.downloads[repository, "other.gguf"]
    dequantized = model.save_dequantized(tmp_path / "dequantized")
    for served in (None, adapter):
        response = server.generate("the quick fox", served, decoder_input_details=True)
        assert difference(response, load_peft(dequantized, served)) < TOLERANCE
    messages = [{"role": "user", "content": "seven wizards"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert server.chat(messages, max_tokens=1)["usage"]["prompt_tokens"] == len(prompt)
