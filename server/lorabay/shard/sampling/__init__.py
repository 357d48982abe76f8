"""Picks and scores tokens: with the CPU kernels, or with PyTorch where the logits are.

A sample depends only on the logits, the request's tokens and its seed, so a request that is
preempted or replayed goes on as it would have.
"""

import hashlib
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import numpy as np
from torch import Tensor

from lorabay.proto.shard_pb2 import SamplingParams
from lorabay.shard.batch import LogitsRequest

NON_FINITE = "the model's output is not finite; are the adapter's weights too large?"
LARGEST = float(np.finfo(np.float32).max / 2)
BIAS = np.dtype([("token", "<u4"), ("amount", "<f4")])

Passes = Iterable[tuple[Tensor, Sequence[LogitsRequest]]]


class Sampler(Protocol):
    def launch(self, passes: Passes) -> Callable[[], None]:
        """Appends a token to each row that samples, even if it fails.

        The results are complete once the returned function has been called.
        """


def avoided_tokens(sampling: SamplingParams, position: int) -> Sequence[int]:
    """The tokens that are picked at this position only if a grammar allows no other."""
    output_length = position - sampling.num_prompt_tokens
    if output_length > 0 and output_length >= sampling.min_tokens:
        return sampling.suppress_token_ids
    return [
        *sampling.suppress_token_ids,
        *(sampling.begin_suppress_token_ids if output_length == 0 else ()),
        *(sampling.stop_token_ids if output_length < sampling.min_tokens else ()),
    ]


def draw(seed: int, position: int) -> float:
    """Above 0, and at most 1."""
    digest = hashlib.blake2b(struct.pack("<QQ", seed, position), digest_size=8).digest()
    return ((int.from_bytes(digest) >> 11) + 1) / 2**53
