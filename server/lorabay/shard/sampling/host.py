"""The sampler for a CPU, which runs on the kernels' threads."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lorabay import _native
from lorabay.proto.shard_pb2 import LogprobsParams
from lorabay.shard.batch import LogitsRequest, RequestState
from lorabay.shard.sampling import NON_FINITE, Passes, avoided_tokens, draw


class _Sampling(NamedTuple):
    """As `Sampling` in the kernels."""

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
    vocabulary_size: int
    alternatives: int
    scores: int
    sampling: _Sampling | None = None
    given: int = 0  # the token, if it is not sampled
    candidates: bool = False


@dataclass(frozen=True)
class HostSampler:
    cpu: _native.Cpu

    def launch(self, passes: Passes) -> Callable[[], None]:
        for logits, predictions in passes:
            answers = self.cpu.sample(logits.contiguous().numpy(), [*map(_question, predictions)])
            for (_, row, _, is_sampled, result), answer in zip(predictions, answers, strict=True):
                if answer:
                    token = result.sampled if is_sampled else result.prompt_logprobs.add()
                    token.id, token.logprob, token.rank, best, token.sampling_mask = answer
                    for rank, (id, logprob) in enumerate(best, 1):
                        token.top_logprobs.add(id=id, logprob=logprob, rank=rank)
                else:
                    result.error = NON_FINITE
                if is_sampled:
                    row.tokens.append(result.sampled.id)
        return lambda: None


def _question(prediction: LogitsRequest) -> _Question:
    row = prediction.row
    sizes = row.vocab_size, row.scoring.num_top_logprobs
    if prediction.is_sampled:
        return _Question(
            *sizes, row.scoring.mode, _sampling(row), candidates=row.scoring.returns_sampling_mask
        )
    return _Question(*sizes, LogprobsParams.RAW, given=row.tokens[prediction.position])


def _sampling(row: RequestState) -> _Sampling:
    own, length = row.sampling, len(row.tokens)
    is_penalised = own.repetition_penalty or own.frequency_penalty or own.presence_penalty
    return _Sampling(
        draw=draw(own.seed, length) if own.temperature else 1.0,
        temperature=own.temperature,
        top_k=own.top_k,
        min_p=own.min_p,
        top_p=own.top_p if own.HasField("top_p") else None,
        typical_p=own.typical_p if own.HasField("typical_p") else None,
        repetition_penalty=own.repetition_penalty,
        frequency_penalty=own.frequency_penalty / (length if own.penalises_prompt else 1),
        presence_penalty=own.presence_penalty,
        tokens=array("q", row.tokens).tobytes() if is_penalised else b"",
        counted_from=0 if own.penalises_prompt else own.num_prompt_tokens,
        logit_bias=own.logit_bias,
        allowed=row.mask or own.allowed_token_bitmask,
        avoided=[*avoided_tokens(own, length)],
    )
