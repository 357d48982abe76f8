"""Tests `lorabay models check` on directories that hold only a config."""

import pytest
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from harness.architectures import shrunk_config
from harness.models import tiny_config
from lorabay.cli import app


def check(config, directory, *flags):
    config.save_pretrained(directory)
    return CliRunner().invoke(app, ["models", "check", str(directory), *flags])


@pytest.mark.parametrize(
    ("flags", "description"),
    [([], "natively"), (["--model-impl", "transformers"], "through transformers")],
)
def test_it_reports_the_implementation_and_the_memory(tmp_path, flags, description):
    config = tiny_config("qwen2")
    output = check(config, tmp_path, "--dtype", "bfloat16", *flags).output
    count = AutoModelForCausalLM.from_config(config).num_parameters()
    assert f"can be served {description}" in output
    assert f"{2 * count / 1000:.1f} kB in bfloat16 ({count:,} parameters)" in output
    # Two layers, with a key and a value for each of two heads of 12 numbers.
    assert "192 bytes a token, 1.6 MB for the whole context" in output and "8,192 tokens" in output


@pytest.mark.parametrize("model_impl", ["native", "transformers"])
def test_a_sliding_layer_counts_only_for_its_window(tmp_path, model_impl):
    """Each layer takes 96 bytes a token: for 8,192 tokens in one, and for 1,000 in the other."""
    config = tiny_config("qwen2", use_sliding_window=True, sliding_window=1000, max_window_layers=1)
    output = check(config, tmp_path, "--dtype", "bfloat16", "--model-impl", model_impl).output
    assert "192 bytes a token, 882.4 kB for the whole context" in output


def test_it_reports_the_recurrent_state_of_a_hybrid_model(tmp_path):
    """Two convolutions remember three tokens of 64 numbers, which is 1,536 bytes, and a count."""
    output = check(shrunk_config("lfm2"), tmp_path, "--dtype", "float32").output
    assert "through transformers" in output and "1.6 kB a request" in output


@pytest.mark.parametrize(
    ("fields", "flags", "cause"),
    [
        ({"quantization_config": {"quant_method": "hqq"}}, [], "hqq"),
        ({"hidden_act": "relu"}, ["--model-impl", "native"], "relu"),
    ],
)
def test_it_says_why_a_model_cannot_be_served(tmp_path, fields, flags, cause):
    result = check(tiny_config(**fields), tmp_path, *flags)
    assert result.exit_code == 1 and "cannot be served" in result.output and cause in result.output
