"""Matches the different names that files give to one module or tensor.

For the native families, transformers' tables of renamings only move modules between containers or
rename a few. A test checks `canonical_name` against those tables."""

import re
from collections import defaultdict
from collections.abc import Iterable

# Constants that older releases of transformers saved, and that it now computes from the config.
LEGACY_BUFFERS = re.compile(
    r"\.rotary_emb\w*\.\w*inv_freq$|\.attn\.(masked_)?bias$|\.position_ids$"
)
# What torch.compile, FSDP and activation checkpointing put anywhere, and DDP at the start.
_WRAPPERS = re.compile(
    r"\b_(orig_mod|fsdp_wrapped_module|checkpoint_wrapped_module)\.|^(module\.)+"
)
# These depend on the class that was saved: with a head or without, with vision or without.
_CONTAINERS = re.compile(
    r"^((base_model|language_model|text_model|model|module|transformer|bert|roberta)\.)+"
)
_TINKER_ATTENTION = re.compile(r"\.attn\.(?=[qkvo]_proj$)")  # for gpt-oss
_ROUTER_LAYER = re.compile(r"\.router\.(linear|layer)\b")  # Unsloth's gpt-oss, and Granite's files
_RENAMED = {
    ".block_sparse_moe.input_linear.weight": ".mlp.experts.gate_up_proj",  # Granite's files
    ".block_sparse_moe.output_linear.weight": ".mlp.experts.down_proj",
    ".block_sparse_moe.": ".mlp.",
    "vision_tower.vision_model.": "vision_tower.",
    "LayerNorm.gamma": "LayerNorm.weight",
    "LayerNorm.beta": "LayerNorm.bias",
}


def strip_wrappers(name: str) -> str:
    """Removes the parts of a name that training wrappers add."""
    return _WRAPPERS.sub("", name)


def canonical_name(name: str) -> str:
    """Returns the part of a name that all model classes share, such as `layers.0.mlp.up_proj`."""
    name = _TINKER_ATTENTION.sub(".self_attn.", name)
    name = _ROUTER_LAYER.sub(".router", name)
    name = _CONTAINERS.sub("", strip_wrappers(name))
    for old, new in _RENAMED.items():
        name = name.replace(old, new)
    return name


class NameResolver:
    """Finds one of a set of names, given any name with the same canonical name."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = set(names)
        self._by_canonical_name: dict[str, list[str]] = defaultdict(list)
        for name in self._names:
            self._by_canonical_name[canonical_name(name)].append(name)

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def find(self, name: str) -> str:
        """Returns the one name that `name` stands for, or else `name` itself."""
        if name in self._names:
            return name
        matches = self._by_canonical_name.get(canonical_name(name), [])
        return matches[0] if len(matches) == 1 else name
