"""Traces which ops a forward pass calls, and with which weights."""

from collections.abc import Callable
from inspect import signature
from typing import Any, NamedTuple

from lorabay.ops import Ops

# The ops that have weights or a cache, each with the names of its parameters that are traced.
_TRACED_PARAMETERS = {
    "embed": ("weight", "module_index", "by_position", "scale", "aliases"),
    "add_norm": ("norm",),
    "linear": ("weight", "bias", "slices", "width"),
    "linear_with_activation": ("weight", "bias", "slices"),
    "attention": ("config", "cache"),
    "linear_attention": ("config", "cache"),
    "experts": ("experts",),
}


class OpCall(NamedTuple):
    name: str
    arguments: dict[str, Any]  # by parameter name, without the activations


class TracingOps:
    """Reports op calls to `on_call`, and forwards them to `ops`.

    Without `ops` it computes nothing, which works because activations are opaque to a model."""

    def __init__(self, on_call: Callable[[OpCall], None], ops: object = None) -> None:
        self._on_call = on_call
        self._ops = ops

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def op(*args: Any, **kwargs: Any) -> Any:
            if name in _TRACED_PARAMETERS:
                given = signature(getattr(Ops, name)).bind(self, *args, **kwargs).arguments
                self._on_call(OpCall(name, {key: given[key] for key in _TRACED_PARAMETERS[name]}))
            return getattr(self._ops, name)(*args, **kwargs) if self._ops else object()

        return op
