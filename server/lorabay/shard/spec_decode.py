"""Verifies drafts. Each position is sampled as in a step of its own, so no output changes."""

from array import array
from collections.abc import Sequence
from dataclasses import replace

import torch

from lorabay.layers.kv_cache import AttentionSpec
from lorabay.models.base import Model
from lorabay.proto.shard_pb2 import RequestOutput
from lorabay.shard.batch import LogitsRequest, RequestState
from lorabay.utils.memory import CPU


def step_overhead_tokens(model: Model, device: torch.device, weight_bits: float) -> int | None:
    """As in `ShardInfo`. A cache that is not paged cannot take a wrong guess back."""
    if not all(isinstance(spec, AttentionSpec) for spec in model.cache_specs):
        return None
    if any(site.kind == "experts" for site in model.target_modules):  # each token reads others
        return 2 if device == CPU else 8
    # Reading the weights is what a step pays for once.
    return round(weight_bits / 2) if device == CPU else 128 if weight_bits >= 16 else 16


def predictions(row: RequestState, hidden_row: int) -> list[LogitsRequest]:
    """One after each guess, for the row as it would be then."""
    tokens, found = array("q", row.tokens), []
    for index, (token, mask) in enumerate(row.draft):
        tokens.append(token)
        ahead = replace(row, tokens=tokens[:], mask=mask)
        found.append(LogitsRequest(hidden_row + index, ahead, len(tokens), True, RequestOutput()))
    return found


def accept(row: RequestState, result: RequestOutput, ahead: Sequence[LogitsRequest]) -> None:
    """Takes the row on for as long as its guesses are right."""
    for each in ahead:
        if result.error or result.sampled.id != each.row.tokens[each.position - 1]:
            return
        result.accepted.append(result.sampled)
        result.ClearField("sampled")
        result.MergeFrom(each.result)
        row.tokens.append(result.sampled.id)
        row.computed += 1
