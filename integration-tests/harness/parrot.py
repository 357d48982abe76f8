"""A model whose output a test scripts, unless a grammar forbids it.

All its logits are zero. `logit_bias` ranks the script's tokens in order, and a frequency penalty
drops each one below the rest once it has been generated. No token can therefore occur twice.

A test module gets the fixtures with `pytest_plugins = ["harness.parrot"]`.
"""

import re
import shutil
import tempfile

import pytest
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from harness.adapters import make_adapter
from harness.models import CHAT_TEMPLATE, tiny_model, tiny_tokenizer

EOS = 0


def byte_fallback_tokenizer():
    """Builds a tokenizer like Llama 2's, with "▁" for a space and byte tokens as a fallback."""
    tokens = ["<eos>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *"abcdefgh"]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    space = normalizers.Replace(" ", "▁")
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), space])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<eos>", chat_template=CHAT_TEMPLATE
    )


def split_into_tokens(text, special=(), length=7):
    """Splits `text` into distinct tokens of about `length` characters.

    The first occurrence of each string in `special` becomes a token of its own.
    """
    boundaries = {0, len(text)}
    for token in special:
        if match := re.search(re.escape(token), text):
            boundaries |= set(match.span())
    tokens = []
    start = 0
    while start < len(text):
        limit = min(boundary for boundary in boundaries if boundary > start)
        end = limit if text[start:limit] in special else min(start + length, limit)
        while text[start:end] in tokens:
            end += 1
        tokens.append(text[start:end])
        start = end
    return tokens


class Parrot:
    def __init__(self, directory):
        self._directory = directory
        # The vocabulary is padded, which leaves room for each script's added tokens.
        self.model = tiny_model(directory / "model", vocab_size=400)
        weights = self.model / "model.safetensors"
        tensors = {key: tensor.clone() for key, tensor in load_file(weights).items()}
        tensors["model.norm.weight"].zero_()
        save_file(tensors, weights)
        self._adapter = make_adapter(self.model, directory / "adapter", r=1)

    def script(self, tokens, template=None, special=(), tokenizer=None):
        """Returns the request fields that make the model generate `tokens` and then EOS.

        The request names a new adapter, whose tokenizer has the tokens and the chat template.
        """
        tokenizer = tokenizer or tiny_tokenizer()
        tokenizer.chat_template = template or tokenizer.chat_template
        known = tokenizer.get_vocab()
        new_tokens = [
            AddedToken(token, special=token in special, normalized=False)
            for token in dict.fromkeys([*tokens, *special])
            if token not in known
        ]
        tokenizer.add_tokens(new_tokens)
        adapter_dir = tempfile.mkdtemp(dir=self._directory)
        shutil.copytree(self._adapter, adapter_dir, dirs_exist_ok=True)
        tokenizer.save_pretrained(adapter_dir)

        token_ids = [*tokenizer.convert_tokens_to_ids(tokens), EOS]
        assert len(set(token_ids)) == len(token_ids)
        return {
            "model": adapter_dir,
            "logit_bias": {token_id: 100 - index / 64 for index, token_id in enumerate(token_ids)},
            "frequency_penalty": 2,
            "temperature": 0,
            "max_tokens": 200,
        }


@pytest.fixture(scope="session")
def parrot(tmp_path_factory):
    return Parrot(tmp_path_factory.mktemp("parrot"))


@pytest.fixture(scope="session")
def parrot_server(start, parrot):
    with start(parrot.model) as server:
        yield server
