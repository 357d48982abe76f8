"""Takes several requests through transformers' module in one pass, with our paged attention."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import AttentionInterface, AttentionMaskInterface

from lorabay.ops import AttentionConfig, TokenChunk
from lorabay.utils.memory import copy_to_device

ATTENTION = "lorabay"
# As `Ops.attention`, for one layer after the other.
Attend = Callable[[Tensor, AttentionConfig], Tensor]
_attend: ContextVar[Attend] = ContextVar("attend")


class CannotPack(Exception):
    """The model does what a packed pass would get wrong."""


class _Mask(NamedTuple):
    """Stands for the tensor, so a model that does more with its mask than pass it on fails."""

    window: int | None


def packed_pass(
    module: Any, spans: Sequence[TokenChunk], wanted: Sequence[int], attend: Attend
) -> Tensor:
    """The logits after the `wanted` tokens. The module must be set to `ATTENTION`."""
    tokens = [token for span in spans for token in span.tokens]
    positions = [span.start + index for span in spans for index in range(len(span.tokens))]
    ids, position_ids = copy_to_device(torch.tensor([[tokens], [positions]]), module.device)
    kept = copy_to_device(torch.tensor(wanted), module.device)
    before = _attend.set(attend)
    try:
        output = module(
            input_ids=ids,
            position_ids=position_ids,
            logits_to_keep=kept,
            use_cache=False,
            return_dict=True,
        )
    finally:
        _attend.reset(before)
    logits: Tensor = output.logits[0]
    if len(logits) != len(wanted):
        raise CannotPack("it cannot give the logits of only some tokens")
    return logits


def _mask(*, local_size: int | None = None, **_: Any) -> _Mask:
    return _Mask(local_size)


def _attention(
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    scaling: float | None = None,
    softcap: float | None = None,
    position_ids: Any = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Each is [1, heads, tokens, head_dim], and has its rotary positions."""
    if not isinstance(attention_mask, _Mask):
        raise CannotPack("it makes its own mask")
    if extras := [name for name, other in others.items() if isinstance(other, Tensor)]:
        raise CannotPack(f"its attention also takes {extras[0]}")
    (_, num_heads, tokens, head_dim), value_dim = query.shape, value.shape[3]
    if value_dim > head_dim or num_heads % key.shape[1] or key.shape[:3] != value.shape[:3]:
        raise CannotPack("its values do not have the shape of its keys")
    if value_dim < head_dim:
        value = pad(value, (0, head_dim - value_dim))
    scale = head_dim**-0.5 if scaling is None else float(scaling)
    heads = AttentionConfig(
        num_heads, key.shape[1], head_dim, scale, attention_mask.window, softcap
    )
    qkv = torch.cat([part.transpose(1, 2) for part in (query, key, value)], dim=2)
    out = _attend.get()(qkv.view(tokens, -1), heads).view(1, tokens, num_heads, head_dim)
    return out[..., :value_dim].to(query.dtype).contiguous(), None


AttentionInterface.register(ATTENTION, _attention)
AttentionMaskInterface.register(ATTENTION, _mask)
