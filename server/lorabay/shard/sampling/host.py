"""The sampler for a CPU, which runs on the kernels' threads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from lorabay import _native
from lorabay.proto.shard_pb2 import LogprobsParams
from lorabay.shard.batch import LogitsRequest
from lorabay.shard.sampling import SampledToken, SamplerOutput, suppressed_token_ids, uniform


class _SamplingParams(NamedTuple):
    """How to sample one token. server/native/src/sampling.rs reads these fields by name."""

    uniform: float
    temperature: float
    top_k: int
    min_p: float
    top_p: float | None
    typical_p: float | None
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    token_ids: bytes
    counted_from: int
    logit_bias: bytes
    token_bitmask: bytes
    suppressed_token_ids: Sequence[int]


class _SampleRequest(NamedTuple):
    """What the kernels compute of one row of logits. They read these fields by name too."""

    vocab_size: int
    num_top_logprobs: int
    logprobs_mode: int  # a `LogprobsParams.Mode`
    sampling_params: _SamplingParams | None = None
    given_token_id: int = 0  # the token, if it is not sampled
    returns_sampling_mask: bool = False


@dataclass(frozen=True)
class HostSampler:
    cpu: _native.Cpu

    def sample(
        self, logits: Tensor, logits_requests: Sequence[LogitsRequest]
    ) -> list[SampledToken | None]:
        sample_requests = [_sample_request(wanted) for wanted in logits_requests]
        results = self.cpu.sample(logits.contiguous().numpy(), sample_requests)
        return [SampledToken._make(result) if result else None for result in results]

    def collect(self, chunks: Sequence[list[SampledToken | None]]) -> SamplerOutput:
        tokens = [token for chunk in chunks for token in chunk]
        token_ids = [token.id if token else 0 for token in tokens]
        return SamplerOutput(token_ids, wait=lambda: tokens)


def _sample_request(wanted: LogitsRequest) -> _SampleRequest:
    request = wanted.request
    params = request.logprobs_params
    if wanted.is_sampled:
        return _SampleRequest(
            request.vocab_size,
            params.num_top_logprobs,
            params.mode,
            _sampling_params(wanted),
            returns_sampling_mask=params.returns_sampling_mask,
        )
    token_id = request.token_ids[wanted.position]
    return _SampleRequest(
        request.vocab_size, params.num_top_logprobs, LogprobsParams.RAW, given_token_id=token_id
    )


def _sampling_params(wanted: LogitsRequest) -> _SamplingParams:
    params = wanted.request.sampling_params
    position = wanted.position
    return _SamplingParams(
        uniform=uniform(params.seed, position) if params.temperature else 1.0,
        temperature=params.temperature,
        top_k=params.top_k,
        min_p=params.min_p,
        top_p=params.top_p if params.HasField("top_p") else None,
        typical_p=params.typical_p if params.HasField("typical_p") else None,
        repetition_penalty=params.repetition_penalty,
        frequency_penalty=params.frequency_penalty / (position if params.penalises_prompt else 1),
        presence_penalty=params.presence_penalty,
        token_ids=wanted.previous_token_ids().tobytes() if wanted.request.has_penalties else b"",
        counted_from=0 if params.penalises_prompt else params.num_prompt_tokens,
        logit_bias=params.logit_bias,
        token_bitmask=wanted.grammar_bitmask or params.allowed_token_bitmask,
        suppressed_token_ids=[*suppressed_token_ids(params, position)],
    )
