"""Runs single layers of transformers' module on the backend's ops, in a decoder or a tower."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from lorabay.layers.target_modules import TargetModule
from lorabay.ops import Activation, AttentionConfig, OutputSlice, WeightOps
from lorabay.ops.matrix import Matrix

# Computes `Ops.attention` for each layer of a pass in turn.
Attend = Callable[[Tensor, AttentionConfig], Tensor]
# By the name of transformers' class.
_ACTIVATIONS: dict[str, Activation] = {
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "FastGELUActivation": "gelu_tanh",
    "BloomGelu": "gelu_tanh",
    "SiLUActivation": "silu",
}


def activation_of(layer: nn.Module) -> Activation | None:
    """Returns the activation that the layer computes, if the ops have it."""
    return _ACTIVATIONS.get(type(layer).__name__)


def hand_over_weight(layer: Any, target: TargetModule, packed: Matrix) -> TargetModule:
    """Frees the layer's own weight, and returns a target module that reads the packed one."""
    free_parameter(layer, "weight")
    return replace(target, weight=partial(_copy_to_host, packed))


def free_parameter(layer: Any, name: str) -> None:
    # The module may still read the weight's dtype and shape. NaN exposes any other use.
    parameter = getattr(layer, name)
    placeholder = parameter.new_full((), torch.nan).expand_as(parameter)
    setattr(layer, name, nn.Parameter(placeholder, requires_grad=False))


def _copy_to_host(weight: Matrix) -> Tensor:
    return weight.dense().to("cpu", copy=True)


def parameters_in_pytorch(module: nn.Module) -> list[nn.Parameter]:
    """Returns the parameters that were not handed over."""
    return [parameter for parameter in module.parameters() if not is_placeholder(parameter)]


def is_placeholder(tensor: Tensor) -> bool:
    return tensor.dim() > 0 and not any(tensor.stride())


def run_linear(
    ops: WeightOps[Tensor],
    target: TargetModule,
    weight: Matrix,
    bias: Tensor | None,
    x: Tensor,
    width: int | None = None,
) -> Tensor:
    """Runs a linear layer with each token's adapter. `x` may have any leading axes."""
    rows = x.reshape(-1, weight.inputs).contiguous()
    y = ops.linear(rows, weight, bias, [OutputSlice(target.index, 0, weight.outputs)], width)
    return y.view(*x.shape[:-1], -1)


def run_attention(
    attend: Attend, query: Tensor, key: Tensor, value: Tensor, scaling: float | None, **options: Any
) -> Tensor:
    """Attends in the layout of transformers' attention interface.

    Query, key and value are [1, heads, tokens, head_dim], with rotary positions already applied.
    `options` are further fields of the `AttentionConfig`.
    """
    _, num_heads, num_tokens, head_dim = query.shape
    num_kv_heads = key.shape[1]
    value_dim = value.shape[3]
    if value_dim < head_dim:
        value = pad(value, (0, head_dim - value_dim))
    scale = head_dim**-0.5 if scaling is None else float(scaling)
    config = AttentionConfig(num_heads, num_kv_heads, head_dim, scale, **options)
    qkv = torch.cat([part.transpose(1, 2) for part in (query, key, value)], dim=2)
    output = attend(qkv.view(num_tokens, -1), config)
    output = output.view(1, num_tokens, num_heads, head_dim)
    return output[..., :value_dim].to(query.dtype).contiguous()
