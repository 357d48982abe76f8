"""Reads adapter_model.bin, which `torch.save` writes."""

import zipfile
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from lorabay.adapters.formats.base import AdapterFormat, TensorReader


class PickleFormat(AdapterFormat):
    marker = "adapter_model.bin"

    def is_complete(self, directory: Path) -> bool:
        return zipfile.is_zipfile(directory / self.marker)

    def open(self, directory: Path) -> AbstractContextManager[TensorReader]:
        from lorabay.adapters.formats.torch_pickle.reader import PickleReader  # imports torch

        return nullcontext(PickleReader(directory / self.marker))
