"""`pytest integration-tests/test_your_adapters.py --model-id MODEL --adapter FOLDER ...`"""

from pathlib import Path

import pytest

from harness.models import real_model
from harness.reference import TOLERANCE, difference, load_peft, saved_vocabulary
from harness.server import concurrently

PROMPT = "Here is a short account of how the lighthouse was built, and of the people who kept it:"


def test_your_adapters_match_peft_in_one_batch(request, launch):
    if not (id := request.config.getoption("--model-id")):
        pytest.skip("needs --model-id")
    model = real_model(id)
    folders = [Path(folder).resolve() for folder in request.config.getoption("--adapter")]
    names = [f"adapter-{index}" for index in range(len(folders))]
    flags = [f"--lora-modules={name}={path}" for name, path in zip(names, folders, strict=True)]
    server = launch(model, "--dtype", "float32", *flags)
    replies = concurrently(
        lambda name: server.generate(PROMPT, name, max_new_tokens=32, decoder_input_details=True),
        [None, *names],
    )
    for folder, reply in zip([None, *folders], replies, strict=True):
        reference = load_peft(model, folder, folder and saved_vocabulary(folder))
        assert difference(reply, reference) < TOLERANCE, folder
