"""Finds out at the start how a model may be run, by comparing each way with one plain pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parametrize

from lorabay.layers.kv_cache import PerRequestCache
from lorabay.models.transformers.loading import describe, refusing
from lorabay.models.transformers.stepping import Stepping, steppings
from lorabay.utils.errors import StartupError

# Of log-probabilities: the mean over the vocabulary, at the worst position.
_TOLERANCE = 5e-4
# Some models, such as Pythia, magnify rounding beyond that. They get a multiple of its effect.
_ROUNDINGS, _MOST_TOLERANCE = 8, 5e-2
# Where each of two texts is cut, so that a chunk follows a decode, and a decode each kind of step.
CUTS = ((0, 5, 6, 7, 13), (0, 1, 9, 10))


@dataclass(frozen=True)
class ReferenceRun:
    """Some texts, and what the model makes of each in one pass without a cache."""

    texts: list[list[int]]
    logits: list[Tensor]
    tolerance: float

    @staticmethod
    def of(module: Any) -> "ReferenceRun":
        config, random = module.config.get_text_config(decoder=True), torch.Generator()
        with refusing("transformers cannot run the model"):
            # Low ids, as the highest may stand for images.
            size = min(len(module.get_input_embeddings().weight), 256)
            texts = [torch.randint(size, (c[-1],), generator=random).tolist() for c in CUTS]
            # Some models count no position for padding, unless a cache has made them forget it.
            if (padding := getattr(config, "pad_token_id", None)) in range(config.vocab_size):
                texts[0][2] = padding
            logits = whole_passes(module, texts)

            def nudge(layer: Any, ids: Any, x: Tensor) -> Tensor:
                ulps = torch.randn(x.shape, generator=random).to(x.device)
                return x * (1 + torch.finfo(torch.float32).eps * ulps)

            with module.get_input_embeddings().register_forward_hook(nudge):
                rounding = _error(whole_passes(module, texts), logits)
        return ReferenceRun(
            texts, logits, min(max(_ROUNDINGS * rounding, _TOLERANCE), _MOST_TOLERANCE)
        )

    def difference(self, logits: list[Tensor]) -> str | None:
        if (error := _error(logits, self.logits)) < self.tolerance:
            return None
        return f"its log-probabilities differ by {error:.1e} from those of one whole pass"


def whole_passes(module: Any, texts: list[list[int]]) -> list[Tensor]:
    whole = Stepping(module, "from the start")
    return [whole.advance(PerRequestCache(), text, len(text)) for text in texts]


def _error(logits: list[Tensor], others: list[Tensor]) -> float:
    a, b = (torch.cat(each).float().log_softmax(-1) for each in (logits, others))
    return float((a - b).abs().masked_fill(a == b, 0).mean(-1).max())


def choose_stepping(module: Any, trial: ReferenceRun) -> Stepping:
    for stepping in steppings(module):
        try:
            problem = trial.difference(take_turns(stepping, trial.texts))
        except Exception as error:
            problem = describe(error)
        if not problem:
            return stepping
    raise StartupError(f"the model is not causal: on the start of a text, {problem}")


def take_turns(stepping: Stepping, texts: list[list[int]]) -> list[Tensor]:
    """The texts alternate, which shows a model that keeps state anywhere but in the cache."""
    caches, logits = [PerRequestCache() for _ in texts], [list[Tensor]() for _ in texts]
    for turn in turns():
        for index, start, end in turn:
            logits[index].append(
                stepping.advance(caches[index], texts[index][start:end], end - start)
            )
    return [torch.cat(parts) for parts in logits]


def turns() -> Iterator[list[tuple[int, int, int]]]:
    """In each, the texts that go on, with the start and end of their chunks."""
    chunks = [list(pairwise(cuts)) for cuts in CUTS]
    for turn in range(max(map(len, chunks))):
        yield [(index, *own[turn]) for index, own in enumerate(chunks) if turn < len(own)]


@contextmanager
def in_float32(module: torch.nn.Module) -> Iterator[None]:
    """In 16 bits, rounding would hide a fault. Each weight is widened only while it is used."""
    narrow = [
        (owner, name)
        for owner in module.modules()
        for name, weight in owner.named_parameters(recurse=False)
        if weight.dtype in (torch.float16, torch.bfloat16)
    ]
    for owner, name in narrow:
        parametrize.register_parametrization(owner, name, _Widen(), unsafe=True)
    try:
        yield
    finally:
        for owner, name in narrow:
            parametrize.remove_parametrizations(owner, name, leave_parametrized=False)


class _Widen(torch.nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.float()
