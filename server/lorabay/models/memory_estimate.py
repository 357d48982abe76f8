"""Estimates the memory that a model will take, from its config alone."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lorabay.layers.kv_cache import RecurrentStateSpec
from lorabay.layers.target_modules import TargetModules
from lorabay.model_loader.model_config import ModelConfig
from lorabay.model_loader.quantization.base import Quantization, WeightRole
from lorabay.model_loader.tensors import CheckpointTensors, TensorSlice
from lorabay.model_loader.weights import WeightLoader
from lorabay.models.builder import ModelBuilder
from lorabay.models.registry import family_of
from lorabay.ops.matrix import WeightFormat
from lorabay.utils.distributed import SINGLE_SHARD


@dataclass(frozen=True)
class MemoryEstimate:
    parameters: int
    weight_bytes: int
    context_length: int
    token_bytes: int | None = None  # KV cache per token. None if only running the model would tell
    state_bytes: int = 0  # recurrent state per request
    window_freed_bytes: int = 0  # KV cache that sliding windows free, at the full context length


def estimate_memory(model_config: ModelConfig, dtype: torch.dtype) -> MemoryEstimate:
    """Builds the model out of meta tensors, and measures it."""
    if model_config.is_native:
        return _estimate_native(model_config, dtype)
    return _estimate_transformers(model_config, dtype)


class _MetaTensors(CheckpointTensors):
    """Counts the parameters that are read. Only vectors have values, which a family may need."""

    num_parameters = 0

    def read(self, name: str, shape: tuple[int, ...], part: TensorSlice = ()) -> Tensor:
        self.num_parameters += math.prod(shape)
        tensor = torch.ones(shape) if len(shape) == 1 else torch.empty(shape, device="meta")
        return tensor[part]


def _estimate_native(model_config: ModelConfig, dtype: torch.dtype) -> MemoryEstimate:
    tensors = _MetaTensors([])
    weights = WeightLoader(tensors, Quantization(), dtype)
    format = WeightFormat(dtype, in_panels=False, device=torch.device("meta"))
    builder = ModelBuilder(weights, format, SINGLE_SHARD, model_config.generates)
    model = family_of(model_config.hf_config).build(builder)

    token_bytes = 0
    state_bytes = 0
    window_freed_bytes = 0
    for spec in model.cache_specs:
        if isinstance(spec, RecurrentStateSpec):
            state_bytes += spec.elements * torch.float32.itemsize
            continue
        layer_token_bytes = 2 * spec.heads.num_kv_heads * spec.heads.head_dim * dtype.itemsize
        token_bytes += layer_token_bytes
        if spec.sliding_window:
            num_freed_tokens = max(model.context_length - spec.sliding_window, 0)
            window_freed_bytes += layer_token_bytes * num_freed_tokens

    saved_bytes = _bytes_saved(model.target_modules, model_config.quantization, dtype)
    return MemoryEstimate(
        parameters=tensors.num_parameters,
        weight_bytes=tensors.num_parameters * dtype.itemsize - saved_bytes,
        context_length=model.context_length,
        token_bytes=token_bytes,
        state_bytes=state_bytes,
        window_freed_bytes=window_freed_bytes,
    )


def _bytes_saved(
    target_modules: TargetModules, quantization: Quantization, dtype: torch.dtype
) -> int:
    """Returns the bytes of weights that quantisation saves."""
    saved_bytes = 0.0
    for module in target_modules:
        is_lm_head = module is target_modules.lm_head
        # The weights of these are counted with `gate_up_proj`, or with the embedding.
        is_expert_half = module.num_experts and module.name.endswith((".gate_proj", ".up_proj"))
        is_tied_head = is_lm_head and target_modules.is_tied
        if module.kind == "norm" or is_expert_half or is_tied_head:
            continue
        role: WeightRole = "experts" if module.num_experts else "projection"
        if module.kind == "embedding" or is_lm_head:
            role = "vocabulary"
        if bits := quantization.bits(module.name, role):
            num_weights = math.prod(module.shape) * max(module.num_experts, 1)
            saved_bytes += num_weights * (dtype.itemsize - bits / 8)
    return int(saved_bytes)


@torch.no_grad()
def _estimate_transformers(model_config: ModelConfig, dtype: torch.dtype) -> MemoryEstimate:
    from lorabay.models.transformers.find_targets import list_target_modules
    from lorabay.models.transformers.loading import context_length, empty_module
    from lorabay.models.transformers.longrope import patch_longrope
    from lorabay.models.transformers.module_call import has_lm_head
    from lorabay.models.transformers.stepping import Stepping

    config = model_config.hf_config
    module = empty_module(model_config).to(dtype).eval()
    saved_bytes = _bytes_saved(list_target_modules(module), model_config.quantization, dtype)
    num_parameters = module.num_parameters()
    estimate = MemoryEstimate(
        parameters=num_parameters,
        weight_bytes=num_parameters * dtype.itemsize - saved_bytes,
        context_length=context_length(config, patch_longrope(module)),
    )
    if not has_lm_head(module):  # only the probe tells whether it is an encoder, with no cache
        return estimate
    # A forward pass that depends on values, as routing to experts may, cannot run on meta tensors.
    with suppress(Exception):
        specs = Stepping(module, "in chunks", passes_position_ids=True).cache_specs()
        window_freed_bytes = 0
        # This assumes batched execution. The last specs belong to no layer, and have no window.
        for spec, window in zip(specs, _sliding_windows(config), strict=False):
            if window:
                window_freed_bytes += spec.token_bytes * max(estimate.context_length - window, 0)
        return replace(
            estimate,
            token_bytes=sum(spec.token_bytes for spec in specs),
            state_bytes=sum(spec.state_bytes for spec in specs),
            window_freed_bytes=window_freed_bytes,
        )
    return estimate


def _sliding_windows(config: Any) -> list[int | None]:
    from transformers import DynamicCache

    return [getattr(layer, "sliding_window", None) for layer in DynamicCache(config=config).layers]
