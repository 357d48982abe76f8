"""transformers' module as a `Model` that gives each request a pass and a cache of its own."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lorabay.models.cache import PrivateSpec
from lorabay.models.generic.adapted import Adapted
from lorabay.models.generic.runner import EagerRunner, pass_bytes
from lorabay.models.generic.stepping import PIECE, Stepping
from lorabay.models.protocol import Chunk, Runner, Runtime
from lorabay.models.sites import Sites


@dataclass(frozen=True)
class OneByOne:
    stepping: Stepping
    sites: Sites
    context_length: int
    cache_specs: list[PrivateSpec]
    short_context: int | None
    longest_unit: int = 0

    @property
    def position_bytes(self) -> int:
        """A layer holds three copies of its scores, and its keys and values for every head."""
        config = self.stepping.module.config.get_text_config(decoder=True)
        scores = self._pass_tokens * getattr(config, "num_attention_heads", 0)
        return (3 * scores + 4 * self.sites.tokens.shape[1]) * torch.float32.itemsize

    def activation_bytes(self, rows: int, head_rows: int) -> int:
        return pass_bytes(self.sites, self._pass_tokens, rows, head_rows)

    def bind(self, runtime: Runtime) -> Runner:
        torch.set_num_threads(runtime.backend.threads)
        return _Runner(self, runtime)

    @property
    def _pass_tokens(self) -> int:
        return self.context_length if self.stepping.goes_on == "from the start" else PIECE


class _Runner(EagerRunner):
    def __init__(self, model: OneByOne, runtime: Runtime) -> None:
        super().__init__(model.sites, runtime)
        self._stepping = model.stepping
        self._adapted = Adapted(model.stepping.module, list(model.sites), runtime)

    def copy_block(self, group: int, source: int, target: int) -> None:
        """Its blocks hold nothing."""

    def _passes(self, chunks: Sequence[Chunk]) -> list[list[Chunk]]:
        return [[chunk] for chunk in chunks]

    def _run(self, chunks: Sequence[Chunk]) -> Tensor:
        [chunk] = chunks
        assert chunk.start == len(chunk.cache.tokens), "a private cache cannot start from a prefix"
        with self._adapted.by(chunks):
            return self._stepping.advance(chunk.cache, chunk.tokens, chunk.wanted)
