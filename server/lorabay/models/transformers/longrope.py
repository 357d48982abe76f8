"""Makes LongRoPE choose its factors by a request's length.

transformers chooses them by the highest position in a forward pass, which is too low for the first
chunks of a long prompt."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

_shift: ContextVar[int] = ContextVar("shift", default=0)


def patch_longrope(module: Any) -> int | None:
    """Makes the LongRoPE layers follow `with_rotary_shift`, and returns their trained length.

    Returns None if the module has no LongRoPE of the usual form.
    """
    rotaries = [
        layer
        for layer in module.modules()
        if getattr(layer, "rope_type", None) == "longrope"
        and list(inspect.signature(layer.forward).parameters) == ["x", "position_ids"]
    ]
    for layer in rotaries:
        layer.forward = partial(_rotary, layer.forward)
    if not rotaries:
        return None
    trained_length: int = rotaries[0].config.rope_parameters["original_max_position_embeddings"]
    return trained_length


@contextmanager
def with_rotary_shift(rotary_shift: int) -> Iterator[None]:
    """Sets the `rotary_shift` of the passes within. If it is not 0, they use the long factors."""
    token = _shift.set(rotary_shift)
    try:
        yield
    finally:
        _shift.reset(token)


def _rotary(forward: Callable[..., Any], x: Tensor, position_ids: Tensor) -> Any:
    """Selects the long factors by adding a long position, whose row it then drops."""
    if not (first_long_position := _shift.get()):
        return forward(x, position_ids)
    tables = forward(x, pad(position_ids, (0, 1), value=first_long_position))
    if isinstance(tables, Tensor):
        return tables[..., :-1, :]
    return tuple(table[..., :-1, :] for table in tables)
