"""The sampler for a CPU, which runs on the kernels' threads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from lorabay import _native
from lorabay.proto.shard_pb2 import LogprobsParams
from lorabay.shard.batch import LogitsRequest
from lorabay.shard.sampling import SampledToken, SamplerOutput, suppressed_token_ids, uniform


class _Sampling(NamedTuple):
    """How to sample one token. server/native/src/sampling.rs reads these fields by name."""

    draw: float
    temperature: float
    top_k: int
    min_p: float
    top_p: float | None
    typical_p: float | None
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    tokens: bytes
    counted_from: int
    logit_bias: bytes
    allowed: bytes
    avoided: Sequence[int]


class _Question(NamedTuple):
    """What the kernels compute of one row of logits. They read these fields by name too."""

    vocabulary_size: int
    alternatives: int  # the number of top logprobs
    scores: int  # a `LogprobsParams.Mode`
    sampling: _Sampling | None = None
    given: int = 0  # the token, if it is not sampled
    candidates: bool = False  # whether to return the sampling mask


@dataclass(frozen=True)
class HostSampler:
    cpu: _native.Cpu

    def sample(
        self, logits: Tensor, logits_requests: Sequence[LogitsRequest]
    ) -> list[SampledToken | None]:
        questions = [_question(wanted) for wanted in logits_requests]
        answers = self.cpu.sample(logits.contiguous().numpy(), questions)
        return [SampledToken._make(answer) if answer else None for answer in answers]

    def collect(self, chunks: Sequence[list[SampledToken | None]]) -> SamplerOutput:
        tokens = [token for chunk in chunks for token in chunk]
        token_ids = [token.id if token else 0 for token in tokens]
        return SamplerOutput(token_ids, wait=lambda: tokens)


def _question(wanted: LogitsRequest) -> _Question:
    request = wanted.request
    params = request.logprobs_params
    if wanted.is_sampled:
        return _Question(
            request.vocab_size,
            params.num_top_logprobs,
            params.mode,
            _sampling(wanted),
            candidates=params.returns_sampling_mask,
        )
    token_id = request.token_ids[wanted.position]
    return _Question(
        request.vocab_size, params.num_top_logprobs, LogprobsParams.RAW, given=token_id
    )


def _sampling(wanted: LogitsRequest) -> _Sampling:
    params = wanted.request.sampling_params
    position = wanted.position
    return _Sampling(
        draw=uniform(params.seed, position) if params.temperature else 1.0,
        temperature=params.temperature,
        top_k=params.top_k,
        min_p=params.min_p,
        top_p=params.top_p if params.HasField("top_p") else None,
        typical_p=params.typical_p if params.HasField("typical_p") else None,
        repetition_penalty=params.repetition_penalty,
        frequency_penalty=params.frequency_penalty / (position if params.penalises_prompt else 1),
        presence_penalty=params.presence_penalty,
        tokens=wanted.previous_token_ids().tobytes() if wanted.request.has_penalties else b"",
        counted_from=0 if params.penalises_prompt else params.num_prompt_tokens,
        logit_bias=params.logit_bias,
        allowed=wanted.grammar_bitmask or params.allowed_token_bitmask,
        avoided=[*suppressed_token_ids(params, position)],
    )
