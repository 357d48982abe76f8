from dataclasses import replace

import pytest
import torch
from loguru import logger

from lorabay.adapters.loader import AdapterLoader
from lorabay.adapters.sources import AdapterSources, operator_source
from lorabay.models.loader import load_model, open_checkpoint
from lorabay.ops.matrix import WeightFormat


@pytest.fixture(scope="session")
def loader(llama):
    """Reads adapters as a shard of the tiny Llama does."""
    format = WeightFormat(torch.float32)
    model = load_model(open_checkpoint(str(llama)), format)
    return AdapterLoader(str(llama), model.target_modules, format, AdapterSources([]), 1 << 30)


@pytest.fixture(scope="session")
def load(loader):
    """`load(folder)` gives the layout of an adapter, as a shard of the tiny Llama packs it."""

    def load(folder, pool=1 << 30):
        return replace(loader, pool_bytes=pool).load(operator_source(str(folder)))[0].layout

    return load


@pytest.fixture
def logged():
    """The messages that the test logs."""
    messages = []
    handler = logger.add(lambda line: messages.append(line.record["message"]), level="INFO")
    yield messages
    logger.remove(handler)
