"""Judges simulated servers, whose noise and faults are known."""

import random

import pytest

from lorabay.client.verification.predictions import Position, Prediction
from lorabay.client.verification.verdict import Precision, judge

NOISE = {"32-bit": 1e-5, "16-bit": 0.05, "8-bit": 0.12, "4-bit": 1.2}


def simulate(noise, effect=2.0, scale=1.0, other=0.0, base="served", has_logprobs=True):
    """Simulates a server that applies `scale` times an adapter, and `other` times another one.

    `base` says what its base model's name gets: "served", "absent", or "adapter" for the same."""
    generator = random.Random(0)

    def normal(deviation):
        return [generator.gauss(0, deviation) for _ in range(30)]

    def expected(*terms):
        logprobs = dict(enumerate(map(sum, zip(*terms, strict=True))))
        return Prediction(max(logprobs, key=logprobs.get), logprobs)

    def served(*terms):
        full = expected(*terms)
        top = sorted(full.logprobs.items(), key=lambda item: -item[1])[:10]
        return Prediction(full.token_id, dict(top) if has_logprobs else {})

    positions = []
    for _ in range(160):
        logits = normal(3)
        change = normal(effect)
        rounding = normal(noise)
        applied = [scale * value for value in change]
        adapter = served(logits, rounding, normal(noise / 2), applied, normal(other * effect))
        served_base = {"served": served(logits, rounding), "adapter": adapter}.get(base)
        positions.append(
            Position([], adapter, served_base, expected(logits, change), expected(logits))
        )
    return positions


def outcome(positions, precision="16-bit"):
    judgement = judge(positions, Precision(precision))
    assert judgement.verdict == "ignored" or not judgement.too_weak
    return "too weak" if judgement.too_weak else judgement.verdict


@pytest.mark.parametrize("precision", NOISE)
@pytest.mark.parametrize(
    ("fault", "verdict"),
    [
        ({}, "match"),
        ({"scale": 0}, "ignored"),
        ({"scale": 0.5}, "mismatch"),
        ({"scale": 2}, "mismatch"),
        ({"scale": 0, "other": 1}, "mismatch"),
    ],
    ids=str,
)
def test_the_verdict_is_right_at_each_precision(precision, fault, verdict):
    assert outcome(simulate(NOISE[precision], **fault)) == verdict


def test_a_precise_server_is_not_allowed_the_errors_of_a_coarse_one():
    assert outcome(simulate(NOISE["16-bit"], other=0.2)) == "mismatch"
    assert outcome(simulate(NOISE["16-bit"], scale=0.85)) == "mismatch"


@pytest.mark.parametrize("scale", [0, 1])
@pytest.mark.parametrize(("precision", "effect"), [("32-bit", 0), ("4-bit", 0.05)])
def test_an_adapter_that_is_lost_in_the_noise_is_too_weak(precision, effect, scale):
    assert outcome(simulate(NOISE[precision], effect, scale)) == "too weak"


@pytest.mark.parametrize(("scale", "verdict"), [(1, "match"), (0.5, "mismatch"), (0, "ignored")])
def test_an_adapter_under_the_base_models_name_does_not_count_as_noise(scale, verdict):
    assert outcome(simulate(NOISE["16-bit"], scale=scale, base="adapter")) == verdict


def test_a_faulty_base_model_does_not_count_against_an_exact_adapter():
    positions = simulate(NOISE["32-bit"])
    for position in positions:
        for token_id in position.served_base.logprobs:
            position.served_base.logprobs[token_id] = position.peft.logprobs[token_id]
    assert outcome(positions) == "match"


def test_without_its_base_model_a_coarse_server_must_be_declared():
    positions = simulate(NOISE["4-bit"], effect=4, base="absent")
    assert outcome(positions) == "mismatch"
    assert "--precision" in judge(positions, Precision.BITS_16).reason
    assert outcome(positions, "4-bit") == "match"


@pytest.mark.parametrize(("scale", "verdict"), [(1, "match"), (0.5, "mismatch"), (0, "ignored")])
def test_choices_alone_suffice_on_a_precise_server(scale, verdict):
    assert outcome(simulate(NOISE["16-bit"], scale=scale, has_logprobs=False)) == verdict
