"""The Dockerfile's defaults, as far as they can be tested without building the image."""

import re
from pathlib import Path

from harness.server import Server

DOCKERFILE = Path(__file__).parents[1] / "Dockerfile"


def test_the_images_variables_serve_its_adapters_and_keep_uploads_on_its_volume(
    llama, adapter, tmp_path
):
    stage = DOCKERFILE.read_text().rpartition("\nFROM ")[2]
    [volume] = re.findall(r"^VOLUME /(\S+)$", stage, re.MULTILINE)
    variables = re.findall(r"(XDG_DATA_HOME|ADAPTER_DIR)=/(\S+)", stage)
    env = {name: str(tmp_path / path) for name, path in variables}
    assert len(env) == 2
    mounted = adapter("adapters/sql")
    with Server(llama, env=env) as server:
        assert server.try_generate("x", "./sql").is_success
        assert server.upload("kept", mounted).is_success
    assert list((tmp_path / volume).rglob("adapter_model.safetensors"))
