"""The sampler for a CPU: one row of logits at a time."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from lorabay.proto.shard_pb2 import Sampling, Scoring, Token
from lorabay.shard.rows import Prediction
from lorabay.shard.sampling import BIAS, LARGEST, NEGLIGIBLE, NON_FINITE, SMALLEST, Passes, draw

Logits = NDArray[np.float32]
Marks = NDArray[np.bool_]
# Running sums are slow, so weights are first summed in runs of this many.
_RUN = 256


class NonFiniteLogits(ArithmeticError):
    pass


class HostSampler:
    def launch(self, passes: Passes) -> Callable[[], None]:
        for logits, predictions in passes:
            for wide, prediction in zip(logits.numpy(), predictions, strict=True):
                _answer(wide[: prediction.row.vocabulary_size], prediction)
        return lambda: None


def _answer(logits: Logits, prediction: Prediction) -> None:
    _, row, position, is_sampled, result = prediction
    try:
        if is_sampled:
            result.sampled.CopyFrom(sample(logits, row.tokens, row.sampling, row.scoring, row.mask))
        else:
            result.prompt.append(score(logits, row.tokens[position], row.scoring.alternatives))
    except NonFiniteLogits:
        result.error = NON_FINITE
    if is_sampled:
        row.tokens.append(result.sampled.id)


def sample(
    logits: Logits, tokens: Sequence[int], sampling: Sampling, scoring: Scoring, mask: bytes = b""
) -> Token:
    token = _likeliest(logits)
    with np.errstate(over="ignore"):
        adjusted = _restrict(_penalise(logits, tokens, sampling), len(tokens), sampling, mask)
        if adjusted is not logits:
            token = _likeliest(adjusted)
        if sampling.temperature:
            adjusted = (adjusted - adjusted[token]) / np.float32(sampling.temperature)
            weights, is_kept = _filter(adjusted, sampling)
            token = _reaching(weights, draw(sampling.seed, len(tokens)))
            if scoring.output not in (Scoring.NONE, Scoring.RAW):
                adjusted = _keep(adjusted, is_kept)
    if scoring.output == Scoring.NONE:
        return Token(id=token)
    return score(logits if scoring.output == Scoring.RAW else adjusted, token, scoring.alternatives)


def score(logits: Logits, token: int, alternatives: int) -> Token:
    shifted = logits - logits[_likeliest(logits)]
    total = np.log(np.exp(shifted).sum())
    best = [
        Token(id=id, logprob=shifted[id] - total, rank=rank)
        for rank, id in enumerate(_top(shifted, alternatives).tolist(), 1)
    ]
    rank = 1 + int(np.count_nonzero(shifted > shifted[token]))
    return Token(id=token, logprob=shifted[token] - total, rank=rank, alternatives=best)


def _likeliest(logits: Logits) -> int:
    token = int(logits.argmax())  # the first NaN, if there is one
    if not np.isfinite(logits[token]):
        raise NonFiniteLogits
    return token


def _penalise(logits: Logits, tokens: Sequence[int], sampling: Sampling) -> Logits:
    """Biases and penalties, in vLLM's order."""
    bias, penalty = sampling.logit_bias, sampling.repetition_penalty
    counts_matter = sampling.frequency_penalty or sampling.presence_penalty
    if not (bias or penalty or counts_matter):
        return logits
    ids, logits = np.asarray(tokens, np.intp), logits.copy()
    if bias:
        pairs = np.frombuffer(bias, BIAS)
        logits[pairs["token"]] += pairs["amount"]
    if penalty:
        seen = logits[ids]
        logits[ids] = np.where(seen < 0, seen * penalty, seen / penalty).clip(-LARGEST, LARGEST)
    if counts_matter:
        start, scale = (
            (0, 1 / len(ids)) if sampling.penalises_prompt else (sampling.prompt_length, 1)
        )
        ids, counts = np.unique(ids[start:], return_counts=True)
        logits[ids] -= sampling.frequency_penalty * scale * counts + sampling.presence_penalty
    return logits


def _restrict(logits: Logits, length: int, sampling: Sampling, mask: bytes) -> Logits:
    if mask := mask or sampling.allowed:
        bits = np.unpackbits(np.frombuffer(mask, np.uint8), count=len(logits), bitorder="little")
        logits = _keep(logits, bits.view(np.bool_))
    if length - sampling.prompt_length < sampling.min_tokens:
        endless = _keep(logits, ~_marked(sampling.ending_ids, len(logits)))
        logits = endless if np.isfinite(endless.max()) else logits
    return logits


def _filter(logits: Logits, sampling: Sampling) -> tuple[Logits, Marks]:
    """Each filter as in transformers, on logits whose largest is 0.

    Returns each token's weight, and which are kept. Multiplying by marks is ten times as fast as
    selecting by them.
    """
    is_kept = np.ones(len(logits), np.bool_)
    if sampling.min_p:
        is_kept &= logits >= np.log(sampling.min_p)
    if 0 < sampling.top_k < len(logits):
        is_kept &= logits >= np.partition(logits, -sampling.top_k)[-sampling.top_k]
    is_possible = logits > NEGLIGIBLE
    bounded = np.maximum(logits, NEGLIGIBLE)
    weights = np.exp(bounded) * (is_kept & is_possible)
    if sampling.HasField("top_p"):
        # Sorting bare numbers is vectorised, and faster than first selecting the likely ones.
        ordered = np.sort(weights)[::-1]
        is_kept &= weights >= ordered[_reaching(ordered, sampling.top_p)]
        weights *= is_kept
    if sampling.HasField("typical_p"):
        # A token is typical if its surprise is near the entropy, so its logit near this mean.
        mean = (weights * bounded).sum(dtype=np.float64) / weights.sum(dtype=np.float64)
        distances = np.abs(logits - np.float32(mean))
        order = distances.argsort()
        is_kept &= distances <= distances[order[_reaching(weights[order], sampling.typical_p)]]
        weights *= is_kept
    return weights, is_kept


def _reaching(weights: Logits, share: float) -> int:
    """The index at which the weights add up to a share of their sum. It has weight."""
    starts = np.arange(0, len(weights), _RUN)
    totals = np.add.reduceat(weights, starts).cumsum(dtype=np.float64)
    run = _first_at(totals, mass := share * totals[-1])
    within = weights[starts[run] :][:_RUN].cumsum(dtype=np.float64)
    return run * _RUN + _first_at(within, mass - (totals[run - 1] if run else 0))


def _first_at(totals: NDArray[np.float64], mass: float) -> int:
    """The first total that reaches the mass and has added to it, however both were rounded."""
    return int(totals.searchsorted(min(max(mass, SMALLEST), totals[-1])))


def _marked(ids: Sequence[int], size: int) -> Marks:
    marks = np.zeros(size, np.bool_)
    marks[list(ids)] = True
    return marks


def _keep(logits: Logits, is_kept: Marks) -> Logits:
    return np.where(is_kept, logits, np.float32(-np.inf))


def _top(logits: Logits, count: int) -> NDArray[np.intp]:
    if not (count := min(count, len(logits))):
        return np.empty(0, np.intp)
    ids = logits.argpartition(-count)[-count:]
    return ids[np.argsort(-logits[ids], kind="stable")]
