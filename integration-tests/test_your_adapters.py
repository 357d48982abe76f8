"""Compares your own model and adapters with PEFT.

Usage: pytest integration-tests/test_your_adapters.py --model-id=MODEL --adapter=DIRECTORY ..."""

from pathlib import Path

import pytest

from harness.models import real_model
from harness.reference import TOLERANCE, difference, load_peft, saved_vocabulary
from harness.server import concurrently

PROMPT = "Here is a short account of how the lighthouse was built, and of the people who kept it:"


def test_your_adapters_match_peft_in_one_batch(request, launch):
    model_id = request.config.getoption("--model-id")
    if not model_id:
        pytest.skip("needs --model-id")
    model = real_model(model_id)
    adapter_dirs = [
        Path(adapter_dir).resolve() for adapter_dir in request.config.getoption("--adapter")
    ]
    names = [f"adapter-{index}" for index in range(len(adapter_dirs))]
    flags = [
        f"--lora-modules={name}={path}" for name, path in zip(names, adapter_dirs, strict=True)
    ]
    server = launch(model, "--dtype", "float32", *flags)
    responses = concurrently(
        lambda name: server.generate(PROMPT, name, max_new_tokens=32, decoder_input_details=True),
        [None, *names],
    )
    for adapter_dir, response in zip([None, *adapter_dirs], responses, strict=True):
        vocabulary = saved_vocabulary(adapter_dir) if adapter_dir else None
        reference = load_peft(model, adapter_dir, vocabulary)
        assert difference(response, reference) < TOLERANCE, adapter_dir
