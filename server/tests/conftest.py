from dataclasses import replace

import pytest
import torch
from loguru import logger
from PIL import Image

from lorabay.adapters.loader import AdapterLoader
from lorabay.adapters.sources import AdapterSources, operator_source
from lorabay.models.loader import load_model, open_checkpoint
from lorabay.ops.matrix import WeightFormat


@pytest.fixture(autouse=True)
def restore_pillows_limit(monkeypatch):
    """A shard sets it for its whole process, which here goes on to other tests."""
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)


@pytest.fixture(scope="session")
def loader(llama):
    """An `AdapterLoader` for the tiny Llama, as its shard has."""
    format = WeightFormat(torch.float32)
    model = load_model(open_checkpoint(str(llama)), format)
    return AdapterLoader(str(llama), model.target_modules, format, AdapterSources([]), 1 << 30)


@pytest.fixture(scope="session")
def load(loader):
    """Returns a function that loads an adapter's directory and gives its packed layout."""

    def load(directory, pool_bytes=1 << 30):
        return (
            replace(loader, pool_bytes=pool_bytes).load(operator_source(str(directory)))[0].layout
        )

    return load


@pytest.fixture
def logged():
    """The messages that the test logs."""
    messages = []
    handler = logger.add(lambda line: messages.append(line.record["message"]), level="INFO")
    yield messages
    logger.remove(handler)
