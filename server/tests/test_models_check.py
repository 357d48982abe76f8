"""`lorabay models check`, on directories that hold nothing but a config."""

import pytest
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from harness.architectures import shrunk_config
from harness.models import tiny_config
from lorabay.cli import app


def check(config, folder, *flags):
    config.save_pretrained(folder)
    return CliRunner().invoke(app, ["models", "check", str(folder), *flags])


@pytest.mark.parametrize(
    ("flags", "way"), [([], "natively"), (["--model-impl", "transformers"], "through transformers")]
)
def test_it_gives_the_implementation_and_the_memory(tmp_path, flags, way):
    config = tiny_config("qwen2")
    output = check(config, tmp_path, "--dtype", "bfloat16", *flags).output
    count = AutoModelForCausalLM.from_config(config).num_parameters()
    assert f"can be served {way}" in output
    assert f"{2 * count / 1000:.1f} kB in bfloat16 ({count:,} parameters)" in output
    # Two layers, with a key and a value for each of two heads of 12 numbers.
    assert "192 bytes a token, 1.6 MB for the whole context" in output and "8,192 tokens" in output


@pytest.mark.parametrize("way", ["native", "transformers"])
def test_a_sliding_layer_counts_only_for_its_window(tmp_path, way):
    """96 bytes for each of 8,192 tokens in one layer, and of 1,000 in the other."""
    config = tiny_config("qwen2", use_sliding_window=True, sliding_window=1000, max_window_layers=1)
    output = check(config, tmp_path, "--dtype", "bfloat16", "--model-impl", way).output
    assert "192 bytes a token, 882.4 kB for the whole context" in output


def test_it_gives_the_state_of_a_hybrid(tmp_path):
    """Two convolutions remember three tokens of 64 numbers, which is 1,536 bytes, and a count."""
    output = check(shrunk_config("lfm2"), tmp_path, "--dtype", "float32").output
    assert "through transformers" in output and "1.6 kB a request" in output


@pytest.mark.parametrize(
    ("fields", "flags", "cause"),
    [
        ({"quantization_config": {"quant_method": "hqq"}}, [], "hqq"),
        ({}, ["--quantize", "int8", "--model-impl", "transformers"], "need a native family"),
        ({"hidden_act": "relu"}, ["--model-impl", "native"], "relu"),
    ],
)
def test_it_says_why_a_model_cannot_be_served(tmp_path, fields, flags, cause):
    result = check(tiny_config(**fields), tmp_path, *flags)
    assert result.exit_code == 1 and "cannot be served" in result.output and cause in result.output
