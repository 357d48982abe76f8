"""Tests two layers of an 8B model with the default flags, which take the whole GPU."""

import gc

import pytest
import torch
from transformers import AutoModelForCausalLM

from harness.adapters import make_adapter
from harness.driver import Driver, Request
from harness.families import RAW_LOGPROBS
from harness.kernels import IS_INTERPRETED
from harness.models import tiny_config, tiny_tokenizer
from harness.reference import errors
from lorabay.models.loader import open_checkpoint

pytestmark = pytest.mark.skipif(IS_INTERPRETED, reason="it needs a GPU")
WIDTHS = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 32768,
    "max_position_embeddings": 131072,
}


def test_long_and_short_requests_are_as_accurate_as_peft_in_bfloat16(tmp_path):
    torch.manual_seed(0)
    with torch.device("cuda"):
        base = AutoModelForCausalLM.from_config(tiny_config(**WIDTHS), dtype=torch.bfloat16)
    model = tmp_path / "model"
    base.save_pretrained(model)
    tiny_tokenizer().save_pretrained(model)
    del base
    low_rank = make_adapter(model, tmp_path / "low_rank", strength=0.02, r=16)
    high_rank = make_adapter(model, tmp_path / "high_rank", strength=0.01, r=100, use_dora=True)
    driver = Driver(open_checkpoint(str(model)), tmp_path, device="auto", dtype="auto")
    assert (driver.info.device, driver.info.dtype) == ("cuda", "bfloat16")

    # The short ones decode beside the long one's chunks, and then beside its decodes.
    work = [(high_rank, 3, 90), (None, 700, 40), (low_rank, 9000, 20)]
    requests = []
    for directory, length, new_tokens in work:
        prompt = torch.randint(WIDTHS["vocab_size"], (length,)).tolist()
        requests.append(
            Request(
                prompt, new_tokens, directory and driver.download(directory), scoring=RAW_LOGPROBS
            )
        )
    driver.preload([request.adapter for request in requests])
    driver.run(requests)
    del driver
    gc.collect()
    torch.cuda.set_per_process_memory_fraction(1.0)

    for request, (directory, _, new_tokens) in zip(requests, work, strict=True):
        error, peft_error = errors(request, model, directory, torch.bfloat16, "cuda")
        print(len(error), error.mean(), peft_error.mean())
        print(error.max(), peft_error.max(), error[-new_tokens:].mean())
        assert error.mean() < 1.25 * peft_error.mean()
        assert error.max() < 2 * peft_error.max()
