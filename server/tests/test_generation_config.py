"""Tests that each setting of a generation_config.json is applied, harmless or refused."""

import json
import re

import pytest
import transformers

from lorabay.tokenizer.generation_config import (
    MAX_SUPPRESSED_TOKENS,
    VERDICTS,
    read_flag_generation_config,
    read_generation_config,
    read_model_generation_config,
)
from lorabay.utils import checks
from lorabay.utils.errors import AdapterError, StartupError


def write(directory, **files):
    for name, fields in files.items():
        (directory / f"{name}.json").write_text(json.dumps(fields))
    return directory


def read(directory, **fields):
    return read_generation_config(write(directory, generation_config=fields), AdapterError)


def test_every_field_of_transformers_has_a_verdict():
    fields = transformers.GenerationConfig().to_dict()
    assert len(fields) > 60
    assert [key for key in fields if key not in VERDICTS] == []


def test_a_file_with_all_of_transformers_defaults_loads(tmp_path):
    fields = transformers.GenerationConfig().to_dict()
    fields |= transformers.GenerationConfig._get_default_generation_params()
    assert read(tmp_path, **fields).sampling_defaults["top_k"] == 50


@pytest.mark.parametrize(
    "setting",
    [
        {"num_beams": 4},
        {"no_repeat_ngram_size": 3},
        {"forced_bos_token_id": 0},
        {"guidance_scale": 0},
        {"stop_strings": ["\n"]},
        {"sequence_bias": [[[5], -2.0]]},
        {"bad_words_ids": [[5, 6]]},
        {"min_new_tokens": 2},
        {"a_setting_of_next_year": 1},
    ],
)
def test_an_unsupported_setting_is_refused_by_name(tmp_path, setting):
    [key] = setting
    write(tmp_path, config={}, generation_config=setting | {"eos_token_id": 7})
    refusal = rf"generation_config\.json .*{key}.*--skip-check unknown-settings"
    with pytest.raises(AdapterError, match=refusal):
        read_generation_config(tmp_path, AdapterError)
    with pytest.raises(StartupError, match=refusal):
        read_model_generation_config(tmp_path)
    with pytest.raises(StartupError, match=rf"--generation-config .*{key}"):
        read_flag_generation_config(str(tmp_path))
    with checks.skipping(checks.Check.UNKNOWN_SETTINGS):
        assert read_model_generation_config(tmp_path).eos_token_ids == {7}


@pytest.mark.parametrize(
    "setting",
    [
        {"temperature": "0.5"},
        {"temperature": float("nan")},
        {"top_p": 0},
        {"top_k": 10**400},
        {"repetition_penalty": True},
        {"eos_token_id": "</s>"},
        {"suppress_tokens": [[1]]},
        {"suppress_tokens": [2**32]},
        {"suppress_tokens": list(range(MAX_SUPPRESSED_TOKENS + 1))},
        {"bad_words_ids": [3]},
    ],
)
def test_an_invalid_value_is_refused_by_name(tmp_path, setting):
    [key] = setting
    with pytest.raises(AdapterError, match=re.escape(key)):
        read(tmp_path, **setting)


def test_a_bad_word_of_one_token_is_suppressed_unless_it_is_eos(tmp_path):
    config = read(tmp_path, bad_words_ids=[[4], [7]], suppress_tokens=[9], eos_token_id=7)
    assert config.suppress_token_ids == {4, 9}


@pytest.mark.parametrize(
    "files",
    [
        {"config": {"text_config": {"eos_token_id": 5, "suppress_tokens": [8]}}},
        {"config": {"eos_token_id": None, "text_config": {"eos_token_id": [5, 6]}}},
        {"config": {"eos_token_id": 4, "text_config": {"eos_token_id": 5}}},
        {
            "config": {"suppress_tokens": [8], "text_config": {"eos_token_id": 5}},
            "generation_config": {"eos_token_id": 6},
        },
    ],
)
def test_config_json_is_the_fallback_as_in_transformers(tmp_path, files):
    write(tmp_path, **files)
    if "generation_config" in files:
        expected = transformers.GenerationConfig.from_pretrained(tmp_path)
    else:
        expected = transformers.GenerationConfig.from_model_config(files["config"])
    config = read_model_generation_config(tmp_path)
    eos = expected.eos_token_id
    assert config.eos_token_ids == set(eos if isinstance(eos, list) else [eos])
    assert config.suppress_token_ids == set(expected.suppress_tokens or [])
