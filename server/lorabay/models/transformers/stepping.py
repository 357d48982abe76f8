"""Takes one request through transformers' module, with a cache of its own."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor
from transformers import cache_utils

from lorabay.layers.kv_cache import PerRequestCache, PerRequestCacheSpec

# Plain attention holds a score for each pair of tokens, so longer chunks are cut.
PIECE = 128
# A model that has no usable cache is given all of a request again for each token.
UNCACHED_CONTEXT = 1024
_MEASURED, _PLAIN_TOKEN = 16, 9
_ID_BYTES = 8  # where nothing else grows with a request, its tokens still do


@dataclass(frozen=True)
class Stepping:
    """One way to go on from earlier tokens. Not every model is right in each."""

    module: Any
    goes_on: Literal["in chunks", "token by token", "from the start"]
    is_told_positions: bool = False

    def advance(self, cache: PerRequestCache, tokens: list[int], wanted: int) -> Tensor:
        """The logits after each of the last `wanted` tokens."""
        logits, done = [], 0
        while done < len(tokens):
            if self.goes_on == "from the start":
                size = len(tokens)
            else:
                size = 1 if cache.tokens and self.goes_on == "token by token" else PIECE
            piece = tokens[done : done + size]
            done += len(piece)
            kept = min(max(wanted - (len(tokens) - done), 0), len(piece))
            logits.append(self._call(cache, piece, kept))
        return torch.cat(logits)

    def cache_specs(self) -> list[PerRequestCacheSpec]:
        """Measured at two lengths. After the layers' comes one for all that belongs to none."""
        cache, sizes = PerRequestCache(), []
        for _ in range(2):
            self.advance(cache, [_PLAIN_TOKEN] * _MEASURED, 1)
            seen: set[int] = set()
            parts = *getattr(cache.state, "layers", []), cache
            sizes.append([_bytes(part, seen) for part in parts])
        growths = [max(-(-(b - a) // _MEASURED), 0) for a, b in zip(*sizes, strict=True)]
        specs = [
            PerRequestCacheSpec(token_bytes=growth, state_bytes=max(early - growth * _MEASURED, 0))
            for early, growth in zip(sizes[0], growths, strict=True)
        ]
        return specs if any(growths) else [*specs, PerRequestCacheSpec(_ID_BYTES, 0)]

    def _call(self, cache: PerRequestCache, tokens: list[int], kept: int) -> Tensor:
        start, device = len(cache.tokens), self.module.device
        cache.tokens += tokens
        options: dict[str, Any] = {"use_cache": self.goes_on != "from the start"}
        if options["use_cache"]:
            options["cache"] = cache.state if start else _new_cache(self.module)
        else:
            tokens = cache.tokens
        if self.is_told_positions:
            options["position_ids"] = torch.arange(start, len(cache.tokens), device=device)[None]
        if "logits_to_keep" in self._parameters:
            options["logits_to_keep"] = max(kept, 1)
        ids = torch.tensor([tokens], device=device)
        output = self.module(input_ids=ids, return_dict=True, **options)
        if options["use_cache"]:
            cache.state = output.get("cache", options["cache"])
        logits: Tensor = output.logits[0]
        return logits[len(logits) - kept :].clone()

    @cached_property
    def _parameters(self) -> set[str]:
        return set(inspect.signature(self.module.forward).parameters)


def steppings(module: Any) -> Iterator[Stepping]:
    """The fastest first."""
    for is_told_positions in (True, False):
        yield Stepping(module, "in chunks", is_told_positions)
    for is_told_positions in (True, False):
        yield Stepping(module, "token by token", is_told_positions)
    yield Stepping(module, "from the start")


def _new_cache(module: Any) -> Any:
    """It keeps what lies behind a window, so that the mask alone decides what a token sees.

    So it is in a pass over a whole text, and no comparison at the start could reach so far."""
    if not module._supports_default_dynamic_cache():
        return None  # the model makes its own
    cache = cache_utils.DynamicCache(config=module.config)
    for index, layer in enumerate(cache.layers):
        if type(layer) is cache_utils.DynamicSlidingWindowLayer:
            cache.layers[index] = cache_utils.DynamicLayer()
    return cache


def _bytes(value: Any, seen: set[int]) -> int:
    """Of the tensors within it that have not been seen."""
    if id(value) in seen or isinstance(value, torch.nn.Module | type):
        return 0
    seen.add(id(value))
    if isinstance(value, Tensor):
        return value.nbytes
    if not isinstance(value, list | tuple):
        value = (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values()
    return sum(_bytes(part, seen) for part in value)
