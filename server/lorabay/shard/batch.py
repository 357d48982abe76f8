"""The state of a running request, and the batch that one step runs."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lorabay.layers.kv_cache import PerRequestCache
from lorabay.models.base import RequestChunk
from lorabay.multimodal.inputs import ImageInput
from lorabay.ops.patch import ActiveModules
from lorabay.proto.shard_pb2 import LogprobsParams, SamplingParams
from lorabay.shard.pooler import PoolingState


@dataclass(slots=True, kw_only=True)
class RequestState:
    """What the shard keeps of a request between steps."""

    id: int = 0
    # The prompt and the output, as int64, since a penalty copies them at every step. The last may
    # be a placeholder for a token that is still on the GPU (see `TokenChunk.tokens`).
    token_ids: "array[int]"
    num_computed_tokens: int = 0
    block_tables: list[list[int]] = field(default_factory=list)  # one for each cache group
    vocab_size: int
    sampling_params: SamplingParams
    logprobs_params: LogprobsParams
    prompt_logprobs_end: int = 0  # the tokens before this position report their logprobs
    adapter_slot: int | None = None
    adapter_start: int = 0  # an aLoRA applies only from this position on
    active_modules: ActiveModules = field(default=ActiveModules())
    rotary_shift: int = 0
    cache: PerRequestCache = field(default_factory=PerRequestCache)
    images: Sequence[ImageInput] = ()
    pooling: PoolingState | None = None  # set for a request that samples nothing
    has_penalties: bool = field(init=False)

    def __post_init__(self) -> None:
        params = self.sampling_params
        self.has_penalties = bool(
            params.repetition_penalty or params.frequency_penalty or params.presence_penalty
        )

    @property
    def next_adapter_slot(self) -> int | None:
        """The adapter that applies to the next chunk. No chunk crosses `adapter_start`."""
        return self.adapter_slot if self.num_computed_tokens >= self.adapter_start else None


class ScheduledTokens(NamedTuple):
    """What one step computes of a request. `ScheduledRequest` in the proto explains the fields."""

    request: RequestState
    num_tokens: int
    grammar_bitmask: bytes = b""
    draft_token_ids: Sequence[int] = ()
    draft_grammar_bitmasks: Sequence[bytes] = ()
    awaits_bitmask: bool = False


class LogitsRequest(NamedTuple):
    """One row of logits that a step needs: the distribution of the token at `position`."""

    request: RequestState
    position: int
    is_sampled: bool  # otherwise the token is in the prompt, and only its logprob is wanted
    batch_index: int = 0  # of the request, in the lists of `Batch`
    hidden_row: int = 0  # the row of the forward pass that predicts the token
    grammar_bitmask: bytes = b""
    draft_token_ids: Sequence[int] = ()  # those that lie before `position`

    def previous_token_ids(self) -> "array[int]":
        """Returns all tokens before a sampled one, as if the draft had been accepted."""
        if self.draft_token_ids:
            return self.request.token_ids + array("q", self.draft_token_ids)
        return self.request.token_ids


class Batch(NamedTuple):
    """The inputs of one step. The first three lists are parallel, and grouped by adapter."""

    scheduled: list[ScheduledTokens]
    chunks: list[RequestChunk]
    output_indices: list[int]  # where each request stands in the `Step` and in its result
    logits_requests: list[LogitsRequest]
    # The batch indices of the requests that await a bitmask. If it never comes, the step's sample
    # is discarded, and the request stays as it was before the step.
    lacks_bitmask: set[int]

    def with_bitmasks(self, by_request_id: Mapping[int, bytes]) -> "Batch":
        """Returns the batch with the grammar bitmasks that have followed its step."""
        logits_requests = []
        lacks_bitmask = set(self.lacks_bitmask)
        for wanted in self.logits_requests:
            if wanted.batch_index in lacks_bitmask and wanted.request.id in by_request_id:
                lacks_bitmask.remove(wanted.batch_index)
                wanted = wanted._replace(grammar_bitmask=by_request_id[wanted.request.id])
            logits_requests.append(wanted)
        return self._replace(logits_requests=logits_requests, lacks_bitmask=lacks_bitmask)
