from dataclasses import replace

import pytest
import torch
from loguru import logger

from lorabay import models
from lorabay.adapters.loader import Loader
from lorabay.adapters.sources import Sources, operator_source
from lorabay.models.checkpoint import Checkpoint
from lorabay.ops.matrix import Format


@pytest.fixture(scope="session")
def loader(llama):
    """Reads adapters as a shard of the tiny Llama does."""
    format = Format(torch.float32)
    model = models.load(Checkpoint(str(llama)), format)
    return Loader(str(llama), model.sites, format, Sources([]), 1 << 30)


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
