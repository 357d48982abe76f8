"""Tests the Rust quantiser against its definition, in float64."""

import pytest
import torch
from torch.nn.functional import pad

from lorabay.model_loader.quantization.online import quantize_int4, quantize_int8

QUANTIZERS = {4: quantize_int4, 8: quantize_int8}


def as_groups(matrix):
    return pad(matrix.double(), (0, -matrix.shape[1] % 32)).unflatten(1, (-1, 32))


def nearest_levels(groups, scales, bits):
    middle = 2 ** (bits - 1)
    return (groups / scales).round().clamp(-middle, middle - 1)


def expected_scales(groups, bits):
    largest = groups.gather(-1, groups.abs().argmax(-1, keepdim=True))
    if bits == 8:
        return largest / -127.5
    candidates = []
    errors = []
    for end in (-7.0, -7.6, -8.2, -8.8):
        levels = nearest_levels(groups, (largest / end).bfloat16(), bits)
        fitted = (levels * groups).sum(-1, keepdim=True) / levels.square().sum(-1, keepdim=True)
        candidates.append(fitted)
        errors.append((levels * fitted - groups).square().sum(-1))
    best = torch.stack(errors, dim=-1).argmin(-1, keepdim=True)
    return torch.cat(candidates, dim=-1).gather(-1, best)


@pytest.mark.parametrize("bits", QUANTIZERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(1, 1), (5, 31), (40, 1100)])
def test_the_error_is_that_of_the_defined_search(bits, dtype, shape):
    weight = torch.randn(shape[::-1], generator=torch.manual_seed(0)).to(dtype).T
    quantized = QUANTIZERS[bits](weight)
    assert quantized.scales.equal(quantized.scales.bfloat16().float())

    groups = as_groups(weight)
    scales = expected_scales(groups, bits).bfloat16()
    expected_error = (nearest_levels(groups, scales, bits) * scales - groups).norm()
    error = (as_groups(quantized.dense()) - groups).norm()
    assert float(error) == pytest.approx(float(expected_error), rel=1e-3)
    # Rounding may decide a tie between two candidates, or between two largest weights.
    assert (quantized.scales == scales[..., 0]).float().mean() > 0.98


@pytest.mark.parametrize("bits", QUANTIZERS)
def test_zeros_stay_zeros(bits):
    assert not QUANTIZERS[bits](torch.zeros(2, 40)).dense().any()


@pytest.mark.parametrize("bits", QUANTIZERS)
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_weight_that_is_not_finite_shows_in_its_scale(bits, value):
    weight = torch.ones(1, 96)
    weight[0, 37] = value
    assert QUANTIZERS[bits](weight).scales.isfinite().tolist() == [[True, False, True]]
