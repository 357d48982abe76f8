"""Tests the Dockerfile's defaults, as far as that is possible without building the image."""

import re
from pathlib import Path

import pytest

from harness.server import Server

DOCKERFILE = Path(__file__).parents[1] / "Dockerfile"


@pytest.mark.slow
def test_the_image_environment_serves_mounted_adapters_and_keeps_uploads_on_the_volume(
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
