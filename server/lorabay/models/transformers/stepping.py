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
from lorabay.models.transformers.encoders import has_second_token_type
from lorabay.models.transformers.module_call import PassOutput, call_module, has_lm_head

# Eager attention holds a score for each pair of tokens, so a longer chunk takes several passes.
MAX_PASS_TOKENS = 128
# The context length of a model without a usable cache, which recomputes the request for each token.
UNCACHED_CONTEXT = 1024
# That of an encoder, whose attention scores take memory for each pair of a text's tokens.
ENCODER_CONTEXT = 8192
_MEASURED_TOKENS = 16
_DUMMY_TOKEN_ID = 9
_TOKEN_ID_BYTES = 8  # if nothing else grows with a request, its token ids still do


@dataclass(frozen=True)
class Stepping:
    """One way to continue from a request's earlier tokens. The probe finds one that is correct.

    - In chunks: the cache takes any number of new tokens at once.
    - Token by token: after the first chunk it takes only one.
    - From the start: there is no usable cache, so each pass has the whole request. Published models
      such as GPT-1, RecurrentGemma and RWKV need this.
    - As whole texts: the model is an encoder, so a request has only one chunk.
    """

    module: Any
    mode: Literal["in chunks", "token by token", "from the start", "as whole texts"]
    passes_position_ids: bool = False

    @property
    def uses_cache(self) -> bool:
        return self.mode in ("in chunks", "token by token")

    @property
    def is_causal(self) -> bool:
        return self.mode != "as whole texts"

    def advance(
        self,
        cache: PerRequestCache,
        token_ids: list[int],
        num_logits: int,
        pair_start: int | None = None,
    ) -> PassOutput:
        """Adds the tokens to the cache. The output has the logits after the last `num_logits`."""
        outputs = []
        start = 0
        while start < len(token_ids):
            end = min(start + self._pass_size(cache, len(token_ids)), len(token_ids))
            num_later = len(token_ids) - end
            num_kept = min(max(num_logits - num_later, 0), end - start)
            outputs.append(self._run_pass(cache, token_ids[start:end], num_kept, pair_start))
            start = end
        if len(outputs) == 1:
            return outputs[0]
        logits = torch.cat([output.logits for output in outputs])
        parts = [output.hidden_states for output in outputs if output.hidden_states is not None]
        return PassOutput(logits, torch.cat(parts) if len(parts) == len(outputs) else None)

    def cache_specs(self) -> list[PerRequestCacheSpec]:
        """Measures each layer's cache at two lengths. One more spec covers state outside layers."""
        if not self.uses_cache:
            return [uncached_spec(self.module)]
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

    def _run_pass(
        self, cache: PerRequestCache, token_ids: list[int], num_logits: int, pair_start: int | None
    ) -> PassOutput:
        device = self.module.device
        start = len(cache.token_ids)
        cache.token_ids += token_ids
        input_ids = torch.tensor([token_ids if self.uses_cache else cache.token_ids], device=device)
        options: dict[str, Any] = {}
        if self.uses_cache or has_lm_head(self.module) or "use_cache" in self._parameters:
            options["use_cache"] = self.uses_cache
        if not self.uses_cache and not has_lm_head(self.module):
            options["attention_mask"] = torch.ones_like(input_ids)  # as an encoder's tokenizer does
        if self.uses_cache:
            options["cache"] = cache.state if start else _new_cache(self.module)
        if self.passes_position_ids:
            options["position_ids"] = torch.arange(start, len(cache.token_ids), device=device)[None]
        if "logits_to_keep" in self._parameters:
            options["logits_to_keep"] = max(num_logits, 1)
        if pair_start is not None and self._has_second_token_type:
            positions = torch.arange(input_ids.shape[1], device=device)
            options["token_type_ids"] = (positions >= pair_start).long()[None]

        (logits, hidden_states), new_state = call_module(self.module, input_ids, **options)
        if self.uses_cache:
            cache.state = options["cache"] if new_state is None else new_state
        if len(logits) > num_logits:
            logits = logits[len(logits) - num_logits :].clone()
        if hidden_states is not None and not self.uses_cache:
            hidden_states = hidden_states[start:]
        return PassOutput(logits, hidden_states)

    @cached_property
    def _has_second_token_type(self) -> bool:
        return not self.is_causal and has_second_token_type(self.module)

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


def uncached_spec(module: Any) -> PerRequestCacheSpec:
    """Stands in for a KV cache, since the router counts every request's tokens in blocks.

    A token is charged for one hidden state, which keeps the number of blocks moderate."""
    hidden_size = module.get_input_embeddings().weight.shape[1]
    return PerRequestCacheSpec(token_bytes=hidden_size * torch.float32.itemsize, state_bytes=0)


def _new_cache(module: Any) -> Any:
    """Returns a cache that also keeps the tokens before a sliding window.

    The mask alone then decides what a token sees, as it does in a pass over a whole text. The probe
    could not check a cache that drops tokens, since its texts are shorter than a window.
    """
    if has_lm_head(module) and not module._supports_default_dynamic_cache():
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
