"""Verifies draft tokens for speculative decoding.

Each position is sampled as it would be in a step of its own, and a draft token is accepted only if
it equals the sample. So speculation changes no output.
"""

from collections.abc import Sequence

import torch

from lorabay.layers.kv_cache import AttentionSpec
from lorabay.models.base import Model
from lorabay.shard.batch import LogitsRequest, ScheduledTokens
from lorabay.shard.sampling import SampledToken
from lorabay.utils.memory import CPU


def step_overhead_tokens(model: Model, device: torch.device, weight_bits: float) -> int | None:
    """Estimates a step's fixed cost, in units of the cost of one more token.

    Returns None if drafts cannot be verified: only a paged cache can take a rejected token back.
    """
    if not all(isinstance(spec, AttentionSpec) for spec in model.cache_specs):
        return None
    # In a mixture of experts, each further token reads further weights.
    if any(module.kind == "experts" for module in model.target_modules):
        return 2 if device == CPU else 8
    # Otherwise a step pays once for reading the weights.
    if device == CPU:
        return round(weight_bits / 2)
    return 128 if weight_bits >= 16 else 16


def logits_requests_after(first: LogitsRequest, tokens: ScheduledTokens) -> list[LogitsRequest]:
    """Asks for a sample after each draft token. `first` is the request's usual next token."""
    draft = list(tokens.draft_token_ids)
    return [
        LogitsRequest(
            request=first.request,
            position=first.position + index + 1,
            is_sampled=True,
            batch_index=first.batch_index,
            hidden_row=first.hidden_row + index + 1,
            grammar_bitmask=tokens.draft_grammar_bitmasks[index],
            draft_token_ids=draft[: index + 1],
        )
        for index in range(len(draft))
    ]


def verify(
    draft_token_ids: Sequence[int], samples: Sequence[SampledToken | None]
) -> tuple[list[SampledToken], SampledToken | None]:
    """Returns the samples that match the start of the draft, and the sample that follows them."""
    accepted = []
    for token_id, sample in zip(draft_token_ids, samples, strict=False):
        if sample is None or sample.id != token_id:
            break
        accepted.append(sample)
    return accepted, samples[len(accepted)]
