import pytest
import torch

from lorabay import models
from lorabay.adapters.loader import Loader
from lorabay.adapters.sources import Sources, operator_source
from lorabay.models.checkpoint import Checkpoint


@pytest.fixture(scope="session")
def load(llama):
    """`load(folder)` gives the layout of an adapter, as a shard of the tiny Llama packs it."""
    model = models.load(Checkpoint(str(llama)), torch.float32)

    def load(folder, pool=1 << 30):
        loader = Loader(str(llama), model, torch.float32, Sources([]), pool)
        return loader.load(operator_source(str(folder)))[0].layout

    return load
