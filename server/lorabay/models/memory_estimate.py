"""The memory that a model will take, from its config alone."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lorabay.layers.kv_cache import AttentionSpec, RecurrentStateSpec
from lorabay.layers.target_modules import TargetModules
from lorabay.model_loader.model_config import ModelConfig
from lorabay.model_loader.quantization.base import Quantization, WeightRole
from lorabay.model_loader.tensors import CheckpointTensors, TensorSlice
from lorabay.model_loader.weights import WeightLoader
from lorabay.models.builder import BuildModel, ModelBuilder
from lorabay.models.registry import describe_model
from lorabay.ops.matrix import WeightFormat
from lorabay.utils.distributed import SINGLE_SHARD


@dataclass(frozen=True)
class MemoryEstimate:
    parameters: int
    weight_bytes: int
    context_length: int
    token_bytes: int | None = None  # of the cache. None where only running the model would tell
    state_bytes: int = 0  # of each request
    passed_bytes: int = 0  # what lies behind windows at the context's end, and so is not kept


def estimate_memory(model_config: ModelConfig, dtype: torch.dtype) -> MemoryEstimate:
    """Builds the model out of tensors that have only shapes."""
    if model_config.is_native:
        build = describe_model(model_config.hf_config)
        return _native(build, model_config.quantization, dtype, model_config.generates)
    return _through_transformers(model_config.hf_config, dtype)


class _Shapes(CheckpointTensors):
    """Counts what is read. Only vectors have values, since a family may need them as numbers."""

    parameters = 0

    def read(self, name: str, shape: tuple[int, ...], part: TensorSlice = ()) -> Tensor:
        self.parameters += math.prod(shape)
        return (torch.ones(shape) if len(shape) == 1 else torch.empty(shape, device="meta"))[part]


def _native(
    build: BuildModel, quantization: Quantization, dtype: torch.dtype, generates: bool
) -> MemoryEstimate:
    weights = WeightLoader(shapes := _Shapes([]), Quantization(), dtype)
    model = build(
        ModelBuilder(
            weights, WeightFormat(dtype, False, torch.device("meta")), SINGLE_SHARD, generates
        )
    )
    size = shapes.parameters * dtype.itemsize - _saving(model.target_modules, quantization, dtype)
    heads = [spec.heads for spec in model.cache_specs if isinstance(spec, AttentionSpec)]
    context, token_bytes, passed_bytes = model.context_length, 0, 0
    for each in heads:
        token_bytes += (own := 2 * each.num_kv_heads * each.head_dim * dtype.itemsize)
        passed_bytes += own * max(context - (each.window or context), 0)
    states = sum(
        spec.elements for spec in model.cache_specs if isinstance(spec, RecurrentStateSpec)
    )
    state_bytes = states * torch.float32.itemsize
    return MemoryEstimate(shapes.parameters, size, context, token_bytes, state_bytes, passed_bytes)


def _saving(target_modules: TargetModules, quantization: Quantization, dtype: torch.dtype) -> int:
    """The bytes that quantising saves."""
    saved = 0.0
    for site in target_modules:
        is_half = site.num_experts and site.name.endswith((".gate_proj", ".up_proj"))
        if (
            site.kind == "norm"
            or is_half
            or (site is target_modules.lm_head and target_modules.is_tied)
        ):
            continue
        role: WeightRole = "experts" if site.num_experts else "projection"
        if site.kind == "embedding" or site is target_modules.lm_head:
            role = "vocabulary"
        if bits := quantization.bits(site.name, role):
            saved += math.prod(site.shape) * max(site.num_experts, 1) * (dtype.itemsize - bits / 8)
    return int(saved)


@torch.no_grad()
def _through_transformers(config: Any, dtype: torch.dtype) -> MemoryEstimate:
    from lorabay.models.transformers.loading import context_length, empty_module
    from lorabay.models.transformers.longrope import follow_requests
    from lorabay.models.transformers.stepping import Stepping

    module = empty_module(config).to(dtype).eval()
    count, context = module.num_parameters(), context_length(config, follow_requests(module))
    sizes = count, count * dtype.itemsize, context
    # A pass that depends on values, as routing to experts may, cannot run.
    with suppress(Exception):
        specs = Stepping(module, "in chunks", is_told_positions=True).cache_specs()
        token_bytes = sum(spec.token_bytes for spec in specs)
        state_bytes = sum(spec.state_bytes for spec in specs)
        # As in batches. The last of the specs belong to no layer, so they outnumber the windows.
        layers = zip(specs, _windows(config), strict=False)
        passed = (spec.token_bytes * max(context - w, 0) for spec, w in layers if w)
        return MemoryEstimate(*sizes, token_bytes, state_bytes, sum(passed))
    return MemoryEstimate(*sizes)


def _windows(config: Any) -> list[int | None]:
    from transformers import DynamicCache

    return [getattr(layer, "sliding_window", None) for layer in DynamicCache(config=config).layers]
