"""What the shard knows of a running request, and what a step asks of the sampler."""

from collections.abc import MutableSequence, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lorabay.models.cache import PrivateCache
from lorabay.models.images import PlacedImage
from lorabay.ops.patch import Reach
from lorabay.proto.shard_pb2 import RowResult, Sampling, Scoring
from lorabay.shard.pooling import Pooled


@dataclass(slots=True)
class RequestState:
    tokens: MutableSequence[int]  # as in `Span`
    computed: int
    blocks: list[list[int]]  # as in `Span`
    slot: int | None
    vocabulary_size: int
    sampling: Sampling
    scoring: Scoring
    scored_length: int = 0  # of the prompt, where that is to be scored
    rotary_shift: int = 0
    reach: Reach = field(default=Reach())
    mask: bytes = b""  # the tokens that its grammar allows next
    draft: Sequence[tuple[int, bytes]] = ()  # each guess, and the mask for the token after it
    cache: PrivateCache = field(default_factory=PrivateCache)
    adapter_start: int = 0
    images: Sequence[PlacedImage] = ()
    pooled: Pooled | None = None  # for a row that samples nothing

    def slot_at(self, position: int) -> int | None:
        return self.slot if position >= self.adapter_start else None


class Prediction(NamedTuple):
    """Logits that a step needs: those for the token at `position`."""

    hidden_row: int
    row: RequestState
    position: int
    is_sampled: bool  # or else that token is the prompt's, and is scored
    result: RowResult
