"""What the shard knows of a running request, and what a step asks of the sampler."""

from collections.abc import MutableSequence, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lorabay.layers.kv_cache import PerRequestCache
from lorabay.multimodal.inputs import ImageInput
from lorabay.ops.patch import ActiveModules
from lorabay.proto.shard_pb2 import LogprobsParams, RequestOutput, SamplingParams
from lorabay.shard.pooler import PoolingState


@dataclass(slots=True)
class RequestState:
    tokens: MutableSequence[int]  # as in `TokenChunk`
    computed: int
    blocks: list[list[int]]  # as in `TokenChunk`
    slot: int | None
    vocab_size: int
    sampling: SamplingParams
    scoring: LogprobsParams
    scored_length: int = 0  # of the prompt, where that is to be scored
    rotary_shift: int = 0
    active_modules: ActiveModules = field(default=ActiveModules())
    mask: bytes = b""  # the tokens that its grammar allows next
    draft: Sequence[tuple[int, bytes]] = ()  # each guess, and the mask for the token after it
    cache: PerRequestCache = field(default_factory=PerRequestCache)
    adapter_start: int = 0
    images: Sequence[ImageInput] = ()
    pooled: PoolingState | None = None  # for a row that samples nothing

    def slot_at(self, position: int) -> int | None:
        return self.slot if position >= self.adapter_start else None


class LogitsRequest(NamedTuple):
    """Logits that a step needs: those for the token at `position`."""

    hidden_row: int
    row: RequestState
    position: int
    is_sampled: bool  # or else that token is the prompt's, and is scored
    result: RequestOutput
