"""Runs a transformers module on one request's new tokens, with that request's cache."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor
from transformers import cache_utils

from lorabay.layers.kv_cache import PerRequestCache, PerRequestCacheSpec

# Eager attention holds a score for each pair of tokens, so a longer chunk takes several passes.
MAX_PASS_TOKENS = 128
# The context length of a model without a usable cache, which recomputes the request for each token.
UNCACHED_CONTEXT = 1024
_MEASURED_TOKENS = 16
_DUMMY_TOKEN_ID = 9
_TOKEN_ID_BYTES = 8  # if nothing else grows with a request, its token ids still do


@dataclass(frozen=True)
class Stepping:
    """One way to continue from a request's earlier tokens. The probe finds one that is correct.

    - In chunks: the cache takes any number of new tokens at once.
    - Token by token: after the first chunk it takes only one, as Mamba's does.
    - From the start: there is no usable cache, so each pass has the whole request. Published models
      such as GPT-1, RecurrentGemma and RWKV need this.
    """

    module: Any
    mode: Literal["in chunks", "token by token", "from the start"]
    passes_position_ids: bool = False

    @property
    def uses_cache(self) -> bool:
        return self.mode != "from the start"

    def advance(self, cache: PerRequestCache, token_ids: list[int], num_logits: int) -> Tensor:
        """Adds the tokens to the cache, and returns the logits after the last `num_logits`."""
        logits = []
        start = 0
        while start < len(token_ids):
            end = min(start + self._pass_size(cache, len(token_ids)), len(token_ids))
            num_later = len(token_ids) - end
            num_kept = min(max(num_logits - num_later, 0), end - start)
            logits.append(self._run_pass(cache, token_ids[start:end], num_kept))
            start = end
        return torch.cat(logits)

    def cache_specs(self) -> list[PerRequestCacheSpec]:
        """Measures each layer's cache at two lengths. One more spec covers state outside layers."""
        cache = PerRequestCache()
        sizes = []
        for _ in range(2):
            self.advance(cache, [_DUMMY_TOKEN_ID] * _MEASURED_TOKENS, 1)
            seen: set[int] = set()
            parts = *getattr(cache.state, "layers", []), cache
            sizes.append([_tensor_bytes(part, seen) for part in parts])
        specs = []
        for short, long in zip(*sizes, strict=True):
            token_bytes = max(-(-(long - short) // _MEASURED_TOKENS), 0)
            state_bytes = max(short - token_bytes * _MEASURED_TOKENS, 0)
            specs.append(PerRequestCacheSpec(token_bytes, state_bytes))
        if not any(spec.token_bytes for spec in specs):
            specs.append(PerRequestCacheSpec(token_bytes=_TOKEN_ID_BYTES, state_bytes=0))
        return specs

    def _pass_size(self, cache: PerRequestCache, num_tokens: int) -> int:
        if not self.uses_cache:
            return num_tokens
        if self.mode == "token by token" and cache.token_ids:
            return 1
        return MAX_PASS_TOKENS

    def _run_pass(self, cache: PerRequestCache, token_ids: list[int], num_logits: int) -> Tensor:
        device = self.module.device
        start = len(cache.token_ids)
        cache.token_ids += token_ids
        options: dict[str, Any] = {"use_cache": self.uses_cache}
        if self.uses_cache:
            options["cache"] = cache.state if start else _new_cache(self.module)
        if self.passes_position_ids:
            options["position_ids"] = torch.arange(start, len(cache.token_ids), device=device)[None]
        if "logits_to_keep" in self._parameters:
            options["logits_to_keep"] = max(num_logits, 1)
        input_ids = torch.tensor([token_ids if self.uses_cache else cache.token_ids], device=device)
        output = self.module(input_ids=input_ids, return_dict=True, **options)
        if self.uses_cache:
            cache.state = output.get("cache", options["cache"])
        logits: Tensor = output.logits[0]
        return logits[len(logits) - num_logits :].clone()

    @cached_property
    def _parameters(self) -> set[str]:
        return set(inspect.signature(self.module.forward).parameters)


def steppings(module: Any) -> Iterator[Stepping]:
    """Yields the candidates for the probe, the fastest first."""
    for passes_position_ids in (True, False):
        yield Stepping(module, "in chunks", passes_position_ids)
    for passes_position_ids in (True, False):
        yield Stepping(module, "token by token", passes_position_ids)
    yield Stepping(module, "from the start")


def _new_cache(module: Any) -> Any:
    """Returns a cache that also keeps the tokens before a sliding window.

    The mask alone then decides what a token sees, as it does in a pass over a whole text. The probe
    could not check a cache that drops tokens, since its texts are shorter than a window.
    """
    if not module._supports_default_dynamic_cache():
        return None  # the model makes its own
    cache = cache_utils.DynamicCache(config=module.config)
    for index, layer in enumerate(cache.layers):
        if type(layer) is cache_utils.DynamicSlidingWindowLayer:
            cache.layers[index] = cache_utils.DynamicLayer()
    return cache


def _tensor_bytes(value: Any, seen: set[int]) -> int:
    """Sums the sizes of the tensors within `value`, except those whose `id` is in `seen`."""
    if id(value) in seen or isinstance(value, torch.nn.Module | type):
        return 0
    seen.add(id(value))
    if isinstance(value, Tensor):
        return value.nbytes
    if not isinstance(value, list | tuple):
        value = (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values()
    return sum(_tensor_bytes(part, seen) for part in value)
