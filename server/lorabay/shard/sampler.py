"""Picks and scores tokens from one row of logits."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from lorabay.proto.shard_pb2 import Sampling, Scoring, Token

Logits = NDArray[np.float32]
_LARGEST = np.finfo(np.float32).max / 2


class NonFiniteLogits(ArithmeticError):
    def __init__(self) -> None:
        super().__init__("the model's output is not finite; are the adapter's weights too large?")


def sample(logits: Logits, tokens: Sequence[int], sampling: Sampling, scoring: Scoring) -> Token:
    """Depends only on its arguments, so a preempted request goes on as it would have."""
    token = _likeliest(logits)
    adjusted = logits
    with np.errstate(over="ignore"):
        if sampling.HasField("repetition_penalty"):
            adjusted = _penalise(logits, tokens, sampling.repetition_penalty)
            token = _likeliest(adjusted)
        if sampling.temperature:
            adjusted = (adjusted - adjusted[token]) / np.float32(sampling.temperature)
            adjusted = _filter(adjusted, sampling)
            totals = np.exp(adjusted).cumsum(dtype=np.float64)
            draw = np.random.default_rng([sampling.seed, len(tokens)]).random() * totals[-1]
            token = int(totals.searchsorted(draw, side="right"))
    if scoring.output == Scoring.NONE:
        return Token(id=token)
    return score(logits if scoring.output == Scoring.RAW else adjusted, token, scoring.alternatives)


def score(logits: Logits, token: int, alternatives: int) -> Token:
    shifted = logits - logits[_likeliest(logits)]
    total = np.log(np.exp(shifted).sum())
    best = [
        Token(id=id, logprob=shifted[id] - total) for id in _top(shifted, alternatives).tolist()
    ]
    return Token(id=token, logprob=shifted[token] - total, alternatives=best)


def _likeliest(logits: Logits) -> int:
    token = int(logits.argmax())  # the first NaN, if there is one
    if not np.isfinite(logits[token]):
        raise NonFiniteLogits
    return token


def _penalise(logits: Logits, tokens: Sequence[int], penalty: float) -> Logits:
    ids, logits = np.asarray(tokens), logits.copy()
    seen = logits[ids]
    logits[ids] = np.where(seen < 0, seen * penalty, seen / penalty).clip(-_LARGEST, _LARGEST)
    return logits


def _filter(logits: Logits, sampling: Sampling) -> Logits:
    """top_k and then top_p, as in transformers. The largest logit is 0."""
    if 0 < sampling.top_k < len(logits):
        logits = _keep(logits, np.partition(logits, -sampling.top_k)[-sampling.top_k])
    if sampling.HasField("top_p"):
        weights = np.exp(logits)
        total = weights.sum(dtype=np.float64)
        # Tokens below this weigh less than 1 - top_p together, so they need no sorting.
        floor = (1 - sampling.top_p) * total / len(logits)
        likely = np.sort(logits[weights >= floor])[::-1]
        last = np.exp(likely).cumsum(dtype=np.float64).searchsorted(sampling.top_p * total)
        logits = _keep(logits, likely[min(int(last), len(likely) - 1)])
    return logits


def _keep(logits: Logits, lowest: np.float32) -> Logits:
    return np.where(logits >= lowest, logits, np.float32(-np.inf))


def _top(logits: Logits, count: int) -> NDArray[np.intp]:
    if not (count := min(count, len(logits))):
        return np.empty(0, np.intp)
    ids = logits.argpartition(-count)[-count:]
    return ids[np.argsort(-logits[ids], kind="stable")]
