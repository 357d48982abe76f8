"""What both ways of running transformers' module share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain

import torch
from torch import Tensor

from lorabay.models.generic.loading import describe
from lorabay.models.generic.longrope import shifted
from lorabay.models.protocol import Chunk, Pass, Runtime
from lorabay.models.sites import Sites


class EagerRunner(ABC):
    """The module applies its own head, since it may scale or cap the logits afterwards."""

    def __init__(self, sites: Sites, runtime: Runtime) -> None:
        self._width, self._device = sites.vocabulary_size, runtime.backend.format.device
        self.head_rows = runtime.backend.head_rows

    def widen(self, vocabulary_size: int) -> None:
        self._width = max(self._width, vocabulary_size)

    @torch.inference_mode()
    def forward(self, chunks: Sequence[Chunk]) -> Pass:
        ends = dict(zip(map(id, chunks), accumulate(len(c.tokens) for c in chunks), strict=True))
        logits: dict[int, Tensor] = {}
        shifts = {chunk.rotary_shift for chunk in chunks}
        alike = [[chunk for chunk in chunks if chunk.rotary_shift == shift] for shift in shifts]
        for together in chain.from_iterable(map(self._passes, alike)):
            for chunk, rows in self._attempt(together):
                logits.update(enumerate(rows[:, : self._width], ends[id(chunk)] - chunk.wanted))

        def head(tokens: Sequence[int], slots: Sequence[int | None]) -> Tensor:
            out = torch.zeros(len(tokens), self._width, device=self._device)
            for row, token in zip(out, tokens, strict=True):
                row[: len(logits[token])] = logits[token]
            return out

        return Pass(head, None)

    def _attempt(self, chunks: Sequence[Chunk]) -> Iterator[tuple[Chunk, Tensor]]:
        """A request fails alone, as one may on an added token that some table lacks."""
        try:
            with shifted(chunks[0].rotary_shift):
                logits = self._run(chunks)
        except Exception as error:
            if len(chunks) > 1:
                for chunk in chunks:
                    yield from self._attempt([chunk])
                return
            chunks[0].cache.error = f"transformers failed on this request: {describe(error)}"
            logits = torch.zeros(chunks[0].wanted, 1, device=self._device)
        yield from zip(chunks, logits.split([chunk.wanted for chunk in chunks]), strict=True)

    @abstractmethod
    def _passes(self, chunks: Sequence[Chunk]) -> list[list[Chunk]]: ...

    @abstractmethod
    def _run(self, chunks: Sequence[Chunk]) -> Tensor:
        """The logits that they want."""


def pass_bytes(sites: Sites, pass_tokens: int, rows: int, head_rows: int) -> int:
    """A step that scores prompts keeps the logits of all its `rows`."""
    linears = [site for site in sites if site.kind == "linear" and site is not sites.head]
    widest = max((max(site.shape) for site in linears), default=0)
    logits = (rows + head_rows + pass_tokens) * sites.vocabulary_size
    return (8 * pass_tokens * widest + logits) * torch.float32.itemsize
