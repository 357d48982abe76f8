"""Makes a random adapter of each form, on small random models that all three servers can run."""

import io
import random
import string
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sentencepiece
from transformers import AutoTokenizer

from harness.adapters import make_adapter
from harness.forms import LARGER, TRAINED_TOKENS, UNTIED
from harness.models import VOCABULARY_SIZE, tiny_model

# vLLM needs heads of at least 32, and both peers need sizes that their kernels' tiles divide.
_SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4}
_SIZES |= {"max_position_embeddings": 512, "bos_token_id": 1, "eos_token_id": 2}
_MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("llama", {"tie_word_embeddings": False, "attention_bias": True}),
    "tied-llama": ("llama", {}),
    "mixtral": ("mixtral", {"tie_word_embeddings": False, "num_local_experts": 4}),
}
_CONFIGS = UNTIED | {
    "rank-and-alpha-patterns": UNTIED["patterns"] | {"use_rslora": False},
    "pissa": {"init_lora_weights": "pissa"},
    "olora": {"init_lora_weights": "olora"},
    "alora": {"alora_invocation_tokens": [17, 23]},
    "raw": {},
    "experts": {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]},
}
_MODEL_OF_FORM = {"embedding-tied": "tied-llama", "saved-tied": "tied-llama", "experts": "mixtral"}

# The matrix's rows, and the forms that each stands for.
ROWS = {
    "Plain LoRA": ["plain", "rank-1", "rank-above-width", "one-module", "regex"],
    "`use_rslora`": ["rslora"],
    "`rank_pattern`, `alpha_pattern`": ["rank-and-alpha-patterns", "patterns"],
    "DoRA": ["dora", "dora-embedding-and-head", "dora-and-bias"],
    "`bias`, `lora_bias`": ["lora-bias", "bias-all", "both-biases"],
    "Embedding, head": ["embedding", "head", "embedding-and-head"],
    "`ensure_weight_tying`": ["embedding-tied", "saved-tied"],
    "`target_parameters`": ["parameters", "parameters-and-modules"],
    "Experts": ["experts"],
    "`modules_to_save`": ["saved-head", "saved-embedding", "saved-both", "saved-mlp"],
    "`modules_to_save` (norms)": ["saved-norms"],
    "`trainable_token_indices`": [name for name in _CONFIGS if name.startswith("tokens")],
    "Resized vocabulary": [name for name in _CONFIGS if name.startswith("larger")],
    "aLoRA": ["alora"],
    "PiSSA, OLoRA": ["pissa", "olora"],
    "Raw state dict": ["raw"],
}
assert sorted(name for names in ROWS.values() for name in names) == sorted(_CONFIGS)


@dataclass(frozen=True)
class Adapter:
    name: str
    served: Path
    reference: Path
    """The same weights as PEFT can load them."""


def make_adapters(directory: Path, names: list[str]) -> dict[Path, list[Adapter]]:
    """Returns the adapters of these forms, by the directory of their base model."""
    adapters: dict[Path, list[Adapter]] = {}
    for name in names:
        model = directory / _MODEL_OF_FORM.get(name, "llama")
        if model not in adapters:
            family, changes = _MODELS[model.name]
            _save_tokenizer(tiny_model(model, family, **_SIZES, **changes))
        adapters.setdefault(model, []).append(_make_adapter(model, directory / "adapters", name))
    return adapters


def prompts(model: Path) -> list[str]:
    """Returns random texts, in which the tokens of `trainable_token_indices` occur."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    generator = random.Random(0)
    ordinary_tokens = range(3, VOCABULARY_SIZE)
    return [
        str(tokenizer.decode([*generator.sample(ordinary_tokens, 6), *TRAINED_TOKENS]))
        for _ in range(16)
    ]


def _make_adapter(model: Path, directory: Path, name: str) -> Adapter:
    config = _CONFIGS[name]
    reference = make_adapter(model, directory / name, **config)
    if config.get("vocabulary"):
        tokenizer = AutoTokenizer.from_pretrained(model)
        tokenizer.add_tokens([f"<added{index}>" for index in range(VOCABULARY_SIZE, LARGER)])
        tokenizer.save_pretrained(reference)
    if name == "raw":  # A directory's name is the seed of its weights.
        return Adapter(name, make_adapter(model, reference / name, is_raw=True), reference)
    return Adapter(name, reference, reference)


def _save_tokenizer(model: Path) -> None:
    """Replaces the tokenizer with one that llama.cpp can convert.

    It has no byte tokens, since llama.cpp answers an output of broken UTF-8 with an error."""
    generator = random.Random(0)
    words = ("".join(generator.choices(string.ascii_lowercase, k=5)) for _ in range(2000))
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=words,
        model_writer=file,
        model_type="bpe",
        vocab_size=VOCABULARY_SIZE,
        normalization_rule_name="identity",
        minloglevel=2,
        num_threads=1,
    )
    for name in ("tokenizer.json", "chat_template.jinja"):
        (model / name).unlink()
    (model / "tokenizer.model").write_bytes(file.getvalue())
    (model / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    AutoTokenizer.from_pretrained(model).save_pretrained(model)
