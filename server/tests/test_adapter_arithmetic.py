"""Checks the shortcuts that only large matrices take, against PEFT and plain arithmetic."""

from dataclasses import replace

import pytest
import torch
from peft.utils import merge_utils

from lorabay.adapters.convert.patches import _dora_norms
from lorabay.adapters.convert.pissa import subtract_initial_factors
from lorabay.adapters.formats.peft_adapter import LoraWeights, PeftModule
from lorabay.adapters.formats.weights import is_finite
from lorabay.adapters.low_rank import leading_vectors, project
from lorabay.adapters.merge.arithmetic import Member, merge
from lorabay.adapters.merge.recipe import Recipe
from lorabay.layers.target_modules import TargetModule
from lorabay.utils.errors import AdapterError


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def truncated(matrix, rank):
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    return left[:, :rank] * values[:rank] @ right[:rank]


def relative_error(actual, expected):
    return float((actual.double() - expected).norm() / expected.norm())


def approximation(matrix, rank):
    b, a = project(matrix, leading_vectors(matrix, rank))
    return b @ a


def members(outputs, inputs, dtype=torch.float32):
    loras = [
        LoraWeights(torch.randn(8, inputs).to(dtype), torch.randn(outputs, 8).to(dtype), scale)
        for scale in (2.0, 1.5, 2.0)
    ]
    return loras, [Member(str(index), {"m": lora}) for index, lora in enumerate(loras)]


@pytest.mark.parametrize("shape", [(300, 500), (500, 300), (40, 300)])
@pytest.mark.parametrize("scale", [1.0, 1e-9, 1e-24, 1e24])
def test_the_approximation_is_the_best_even_of_a_flat_spectrum(shape, scale):
    matrix = torch.randn(shape) * scale
    result = approximation(matrix, 16)
    assert relative_error(result, truncated(matrix, 16)) < 3e-5
    assert result.equal(approximation(matrix.clone(), 16))


@pytest.mark.parametrize("rank", [0, 1, 5])
def test_a_matrix_of_a_lower_rank_is_kept_and_always_gives_the_same_bits(rank):
    matrix = torch.randn(300, rank) @ torch.randn(rank, 400)
    matrix[7:] = 0
    torch.testing.assert_close(approximation(matrix, 16), matrix, rtol=0, atol=2e-5)
    assert leading_vectors(matrix, 16).equal(leading_vectors(matrix, 16))


@pytest.mark.parametrize(
    ("strategy", "method"), [("ties", "total"), ("ties", "frequency"), ("magnitude_prune", "total")]
)
def test_a_large_pruned_merge_matches_peft(strategy, method):
    loras, named = members(1400, 320)
    weights = (0.7, -0.9, 0.8)
    merged = merge(named, Recipe(weights, f"{strategy}_svd", 0.6, method))["m"]
    deltas = [lora.b @ lora.a * lora.scale for lora in loras]
    options = {"majority_sign_method": method} if strategy == "ties" else {}
    combined = getattr(merge_utils, strategy)(deltas, torch.tensor(weights), 0.6, **options)
    assert relative_error(merged.b @ merged.a, truncated(combined, 8)) < 1e-5
    torch.testing.assert_close(merged.a @ merged.a.T, torch.eye(8), rtol=0, atol=1e-5)


def test_pruning_breaks_many_ties_as_peft_does():
    loras, named = members(4, 60_000, torch.bfloat16)
    merged = merge(named, Recipe((0.5, 1 / 1.5, 0.5), "magnitude_prune", 0.6))["m"]
    expected = merge_utils.magnitude_prune([lora.a.float() for lora in loras], torch.ones(3), 0.6)
    torch.testing.assert_close(merged.a, expected)


def test_a_large_merge_that_overflows_is_refused():
    _, named = members(1400, 320)
    with pytest.raises(AdapterError, match="too large for float32"):
        merge(named, Recipe((1e38, 1e38, 1e38), "ties_svd", 0.6))


@pytest.mark.parametrize("remainder", [1.0, 1e-2])
def test_doras_norms_are_exact_even_if_the_lora_cancels_the_weight(remainder):
    lora = LoraWeights(torch.randn(4, 96), torch.randn(50, 4), 2.0)
    weight = torch.randn(50, 96)
    weight[::3] = (remainder * weight - 2 * lora.b @ lora.a)[::3]
    target = TargetModule(0, "m", "linear", (50, 96), weight.clone)
    expected = (weight.double() + 2 * lora.b.double() @ lora.a.double()).norm(dim=1)
    torch.testing.assert_close(
        _dora_norms(weight, lora, target), expected.float(), rtol=2e-5, atol=0
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_values_whose_sum_overflows_are_finite(dtype):
    values = torch.full((100,), torch.finfo(dtype).max, dtype=dtype)
    assert is_finite(values)
    values[40] = -torch.inf
    assert not is_finite(values)


def test_pissas_vectors_come_from_the_cache_after_a_restart(loader):
    weight = torch.randn(600, 560)
    lora = LoraWeights(torch.zeros(8, 560), torch.zeros(600, 8), 2.0)
    stored = {}
    computed = []

    def cached_tensor(name, compute):
        if name not in stored:
            stored[name] = compute()
            computed.append(name)
        return stored[name]

    target_modules = replace(loader.target_modules, cached_tensor=cached_tensor)
    for _ in range(2):
        target = TargetModule(0, "m", "linear", (600, 560), lambda: weight)
        result = subtract_initial_factors(
            PeftModule([], lora), target, target_modules, "pissa"
        ).lora
        assert relative_error(-result.scale * result.b @ result.a, truncated(weight, 8)) < 1e-5
    assert len(computed) == 1
