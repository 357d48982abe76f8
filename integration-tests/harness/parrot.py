"""A model that says what a test wants, unless a grammar forbids it.

All its logits are zero. `logit_bias` ranks the tokens of a script, and a penalty retires each once
it is said, so no token can come twice.
"""

import re
import shutil
import tempfile

from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from harness.adapters import make_adapter
from harness.models import CHAT_TEMPLATE, tiny_model, tiny_tokenizer

EOS = 0


def byte_fallback_tokenizer():
    """Llama 2's kind: a space is "▁", the first one is dropped, and rare characters are bytes."""
    names = ["<eos>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *"abcdefgh"]
    vocabulary = {name: id for id, name in enumerate(names)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    space = normalizers.Replace(" ", "▁")
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), space])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<eos>", chat_template=CHAT_TEMPLATE
    )


def pieces(text, special=(), length=7):
    """Distinct tokens that spell `text`. Each of `special` is a token where it first comes."""
    found, cuts = [], {0, len(text)}
    for token in special:
        if match := re.search(re.escape(token), text):
            cuts |= set(match.span())
    start = 0
    while start < len(text):
        limit = min(cut for cut in cuts if cut > start)
        end = limit if text[start:limit] in special else min(start + length, limit)
        while text[start:end] in found:
            end += 1
        found.append(text[start:end])
        start = end
    return found


class Parrot:
    def __init__(self, folder):
        self._folder = folder
        self.model = tiny_model(folder / "model", vocab_size=400)
        tensors = load_file(weights := self.model / "model.safetensors")
        tensors = {key: tensor.clone() for key, tensor in tensors.items()}
        tensors["model.norm.weight"].zero_()
        save_file(tensors, weights)
        self._adapter = make_adapter(self.model, folder / "adapter", r=1)

    def script(self, tokens, template=None, special=(), tokenizer=None):
        """The fields of a request whose reply is `tokens`, and then the end."""
        tokenizer = tokenizer or tiny_tokenizer()
        tokenizer.chat_template = template or tokenizer.chat_template
        known = tokenizer.get_vocab()
        new = [token for token in dict.fromkeys([*tokens, *special]) if token not in known]
        tokenizer.add_tokens([AddedToken(t, special=t in special, normalized=False) for t in new])
        folder = tempfile.mkdtemp(dir=self._folder)
        tokenizer.save_pretrained(shutil.copytree(self._adapter, folder, dirs_exist_ok=True))
        ids = [*tokenizer.convert_tokens_to_ids(tokens), EOS]
        assert len(set(ids)) == len(ids)
        biases = {id: 100 - place / 64 for place, id in enumerate(ids)}
        return {
            "model": folder,
            "logit_bias": biases,
            "frequency_penalty": 2,
            "temperature": 0,
            "max_tokens": 200,
        }
