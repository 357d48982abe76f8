"""Decides whether a server's predictions are PEFT's, the base model's or neither.

Two measures must agree. The *error* is the root mean square distance of the server's logprobs from
PEFT's. It may be a small multiple of the *noise*, the same distance for the server's base model.
That finds almost any fault at 16 bits, but the noise of 4-bit weights can exceed the adapter's
whole *effect*. Most of it cancels in the *applied share*, the slope of the server's change in
logprobs against PEFT's, which is 1 for a match and 0 for the base model."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from lorabay.client.verification.predictions import Position, Prediction


class Verdict(StrEnum):
    MATCH = "match"
    IGNORED = "ignored"
    MISMATCH = "mismatch"


class Precision(StrEnum):
    BITS_32 = "32-bit"
    BITS_16 = "16-bit"
    BITS_8 = "8-bit"
    BITS_4 = "4-bit"


# For servers whose base model cannot be asked. These suit SmolLM2-135M.
_TYPICAL_NOISE = {
    Precision.BITS_32: 0.002,
    Precision.BITS_16: 0.06,
    Precision.BITS_8: 0.17,
    Precision.BITS_4: 1.3,
}
# A base model that is further from transformers than this is another model.
_MAX_NOISE = 3.0
_MIN_BASE_POSITIONS = 16
# The allowed error is the sum of these three. An adapter can amplify the noise, and a server may
# round the adapter's own weights.
_NOISE_FACTOR = 2.0
_EFFECT_FACTOR = 0.02
_MIN_TOLERANCE = 0.002
# A share counts as 1 within a margin that grows with the noise: at 4 bits a right one can be 0.8.
_MIN_MATCH_MARGIN = 0.03
_MAX_MATCH_MARGIN = 0.3
_MATCH_MARGIN_PER_NOISE = 0.2
# It counts as 0 only within this one, since a trained adapter at half its scale can have 0.25.
_IGNORED_MARGIN = 0.1
# A share's uncertainty is this many standard errors. For a match, it must rule out half the scale.
_STANDARD_ERRORS = 2.5
_MAX_UNCERTAINTY = 0.2
# Noise alone can have the first correlation with an adapter's effect, but not the second.
_NOISE_CORRELATION = 0.5
_ADAPTER_CORRELATION = 0.65


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    too_weak: bool
    """Whether the adapter's effect is lost in the server's noise. The verdict is then `ignored`."""
    reason: str
    error: float
    tolerance: float
    effect: float
    noise: float
    noise_is_measured: bool
    applied_share: float | None
    has_logprobs: bool


@dataclass(frozen=True)
class _Estimate:
    value: float
    uncertainty: float

    def allows(self, expected: float, margin: float) -> bool:
        return abs(self.value - expected) <= max(margin, 1.5 * self.uncertainty)


_UNKNOWN = _Estimate(0, math.inf)


def judge(positions: Sequence[Position], precision: Precision) -> Judgement:
    has_logprobs = any(position.served.logprobs for position in positions)
    error = _distance((position.served, position.peft) for position in positions)
    error_from_base = _distance((position.served, position.base) for position in positions)
    effect = _effect(positions)
    measured_noise = _measure_noise(positions, error)
    if measured_noise is None:
        positions = [replace(position, served_base=None) for position in positions]
        # Noise changes only the choices between nearly equal tokens.
        noise = _TYPICAL_NOISE[precision] * (1 if has_logprobs else 0.5)
    else:
        noise = measured_noise
    tolerance = _NOISE_FACTOR * noise + _EFFECT_FACTOR * effect + _MIN_TOLERANCE
    share = _applied_share(positions) if effect > 2 * _MIN_TOLERANCE else _UNKNOWN
    if share is not _UNKNOWN and (measured_noise is None or not has_logprobs):
        # The noise cannot be subtracted, and may pass for a part of the effect.
        share = _Estimate(share.value, max(share.uncertainty, _NOISE_CORRELATION * noise / effect))

    match_margin = min(_MIN_MATCH_MARGIN + _MATCH_MARGIN_PER_NOISE * noise, _MAX_MATCH_MARGIN)
    if share.value > 1:  # Noise tends to weaken an adapter, and twice its scale may add only 0.25.
        match_margin /= 2
    fits_peft = error <= tolerance and share.allows(1, match_margin)
    fits_base = error_from_base <= tolerance and share.allows(0, _IGNORED_MARGIN)
    too_weak = False
    if fits_peft and share.uncertainty <= _MAX_UNCERTAINTY:
        verdict = Verdict.MATCH
        reason = "The server's answers are PEFT's, within the server's precision."
    elif fits_peft:
        verdict = Verdict.IGNORED
        too_weak = True
        reason = (
            "The adapter is too weak on these prompts to tell from its base model at the server's "
            "precision, so the server may well apply it. Try prompts like its training data."
        )
    elif fits_base:
        verdict = Verdict.IGNORED
        reason = "The server's answers are the base model's."
    else:
        verdict = Verdict.MISMATCH
        reason = "The server's answers are neither PEFT's nor the base model's."
    if measured_noise is None and verdict != Verdict.MATCH:
        reason += (
            f" The server's precision could not be measured on its base model, so {precision} "
            "weights were assumed. If that is wrong, pass --base-served-as or --precision."
        )
    return Judgement(
        verdict=verdict,
        too_weak=too_weak,
        reason=reason,
        error=error,
        tolerance=tolerance,
        effect=effect,
        noise=noise,
        noise_is_measured=measured_noise is not None,
        applied_share=None if share is _UNKNOWN else share.value,
        has_logprobs=has_logprobs,
    )


def largest_error(position: Position) -> tuple[float, int]:
    """Returns the size of a position's largest error, and its token."""
    errors = _errors(position.served, position.peft)
    return max((abs(error), token_id) for token_id, error in errors.items())


def _errors(served: Prediction, expected: Prediction) -> dict[int, float]:
    """Returns the error of each served logprob.

    Without logprobs, it is how far the server's token lies below the expected one."""
    if not served.logprobs:
        best = expected.logprobs[expected.token_id]
        return {served.token_id: best - expected.logprobs[served.token_id]}
    return {
        token_id: logprob - expected.logprobs[token_id]
        for token_id, logprob in served.logprobs.items()
    }


def _distance(pairs: Iterable[tuple[Prediction, Prediction]]) -> float:
    return _rms([error for pair in pairs for error in _errors(*pair).values()])


def _effect(positions: Sequence[Position]) -> float:
    """Returns how much the adapter changes the logprobs of the served tokens in PEFT."""
    return _rms(
        [
            position.peft.logprobs[token_id] - position.base.logprobs[token_id]
            for position in positions
            for token_id in position.served.logprobs or [position.served.token_id]
        ]
    )


def _measure_noise(positions: Sequence[Position], error: float) -> float | None:
    """Returns the error of the server's base model, if that really is the base model."""
    as_served = [
        replace(position, served=position.served_base, served_base=None)
        for position in positions
        if position.served_base
    ]
    if len(as_served) < _MIN_BASE_POSITIONS:
        return None
    noise = _distance((position.served, position.base) for position in as_served)
    # Some servers answer every name with the adapter. Its effect then explains the "noise".
    share = _applied_share(as_served)
    is_same_model = _distance_between_names(positions) <= noise / 4
    explained = share.value * _effect(as_served) if share.value > share.uncertainty else 0
    has_adapter = is_same_model and explained > _ADAPTER_CORRELATION * noise
    # Precision cannot explain logprobs that are much further off than those with the adapter.
    has_logprobs = any(position.served.logprobs for position in as_served)
    is_faulty = noise > _MAX_NOISE or (has_logprobs and noise > 4 * error + _MIN_TOLERANCE)
    return None if has_adapter or is_faulty else noise


def _distance_between_names(positions: Sequence[Position]) -> float:
    """Returns how far the server's answers for the adapter are from those for its base model."""
    differences = []
    for position in positions:
        served = position.served
        if served_base := position.served_base:
            shared_tokens = served.logprobs.keys() & served_base.logprobs.keys()
            differences += [served.logprobs[id] - served_base.logprobs[id] for id in shared_tokens]
            if not shared_tokens:
                differences.append(float(served.token_id != served_base.token_id))
    return _rms(differences)


def _applied_share(positions: Sequence[Position]) -> _Estimate:
    has_logprobs = any(position.served.logprobs for position in positions)
    return _share_of_logprobs(positions) if has_logprobs else _share_of_choices(positions)


def _share_of_logprobs(positions: Sequence[Position]) -> _Estimate:
    """Regresses the server's change in logprobs on PEFT's.

    Where the server's base model names the same token, the change is taken from that, so most of
    the noise cancels. A position's tokens share their errors, so the standard error counts each
    position once."""
    products = []
    squares = []
    for position in positions:
        baseline = position.base.logprobs
        if position.served_base:
            baseline = baseline | position.served_base.logprobs
        product = 0.0
        square = 0.0
        for token_id, logprob in position.served.logprobs.items():
            expected_change = position.peft.logprobs[token_id] - position.base.logprobs[token_id]
            product += expected_change * (logprob - baseline[token_id])
            square += expected_change**2
        products.append(product)
        squares.append(square)
    total = sum(squares)
    if not total:
        return _UNKNOWN
    slope = sum(products) / total
    residuals = [
        product - slope * square for product, square in zip(products, squares, strict=True)
    ]
    return _Estimate(slope, _STANDARD_ERRORS * math.hypot(*residuals) / total)


def _share_of_choices(positions: Sequence[Position]) -> _Estimate:
    """Returns how often the server sides with PEFT where PEFT and the base model choose apart.

    A position does not count if noise alone changes the choice of the server's base model."""
    votes = [
        position.served.token_id == position.peft.token_id
        for position in positions
        if position.peft.token_id != position.base.token_id
        and position.served.token_id in (position.peft.token_id, position.base.token_id)
        and (position.served_base or position.base).token_id == position.base.token_id
    ]
    if not votes:
        return _UNKNOWN
    # Laplace's rule, so that a few unanimous votes do not count as certain.
    smoothed = (sum(votes) + 1) / (len(votes) + 2)
    standard_error = math.sqrt(smoothed * (1 - smoothed) / len(votes))
    return _Estimate(sum(votes) / len(votes), _STANDARD_ERRORS * standard_error)


def _rms(values: Sequence[float]) -> float:
    return math.hypot(*values) / math.sqrt(len(values))
