"""Samples tokens and computes logprobs: with the CPU kernels, or with PyTorch on any device.

A sample depends only on the logits, the request's tokens and its seed, so a request that is
preempted or replayed continues as it would have.
"""

import hashlib
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from torch import Tensor

from lorabay.proto.shard_pb2 import SamplingParams
from lorabay.shard.batch import LogitsRequest

LOGIT_BIAS_DTYPE = np.dtype([("token", "<u4"), ("amount", "<f4")])

SamplesT = TypeVar("SamplesT")


class SampledToken(NamedTuple):
    """A token, with those fields of the proto's `Token` that its request asks for."""

    id: int
    logprob: float
    rank: int
    top_logprobs: Sequence[tuple[int, float]]  # token ids with their logprobs, most likely first
    sampling_mask: bytes


class SamplerOutput(NamedTuple):
    """A step's samples. Both lists have an entry for each `LogitsRequest`."""

    # What the next step embeds: a token, or a placeholder for one that is still on the device.
    token_ids: list[int]
    # Waits for the device. An entry is None if its logits are not finite; its token id is then 0.
    wait: Callable[[], list[SampledToken | None]]


class Sampler(Protocol[SamplesT]):
    """Turns logits into tokens. It changes no request."""

    def sample(self, logits: Tensor, logits_requests: Sequence[LogitsRequest]) -> SamplesT:
        """Samples from one chunk of a step's logits, which the caller may then overwrite."""

    def collect(self, chunks: Sequence[SamplesT]) -> SamplerOutput:
        """Ends the step, given what `sample` returned for each of its chunks."""


def suppressed_token_ids(params: SamplingParams, position: int) -> Sequence[int]:
    """Returns the tokens that are sampled at this position only if a grammar allows no other."""
    output_length = position - params.num_prompt_tokens
    if output_length > 0 and output_length >= params.min_tokens:
        return params.suppress_token_ids
    token_ids = list(params.suppress_token_ids)
    if output_length == 0:
        token_ids += params.begin_suppress_token_ids
    if output_length < params.min_tokens:
        token_ids += params.stop_token_ids
    return token_ids


def uniform(seed: int, position: int) -> float:
    """Returns the random number in (0, 1] that samples the token at this position."""
    digest = hashlib.blake2b(struct.pack("<QQ", seed, position), digest_size=8).digest()
    return ((int.from_bytes(digest) >> 11) + 1) / 2**53
