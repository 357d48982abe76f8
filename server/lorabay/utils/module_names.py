"""What differs between the names that files give to one module or tensor.

transformers' tables of renamings take seconds to import. For these families they only move modules
between containers or rename a few, and a test holds `stem` to them."""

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
_TINKERS_ATTENTION = re.compile(r"\.attn\.(?=[qkvo]_proj$)")  # for gpt-oss
_UNSLOTHS_ROUTER = re.compile(r"\.router\.linear\b")  # likewise
_RENAMED = {
    ".block_sparse_moe.": ".mlp.",
    "vision_tower.vision_model.": "vision_tower.",
    "LayerNorm.gamma": "LayerNorm.weight",
    "LayerNorm.beta": "LayerNorm.bias",
}


def strip_wrappers(name: str) -> str:
    return _WRAPPERS.sub("", name)


def canonical_name(name: str) -> str:
    """The part that every class agrees on, such as `layers.0.mlp.up_proj`."""
    name = _TINKERS_ATTENTION.sub(".self_attn.", name)
    name = _UNSLOTHS_ROUTER.sub(".router", name)
    name = _CONTAINERS.sub("", strip_wrappers(name))
    for old, new in _RENAMED.items():
        name = name.replace(old, new)
    return name


class NameResolver:
    """Finds one of some names by any of its spellings."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = set(names)
        self._by_stem: dict[str, list[str]] = defaultdict(list)
        for name in self._names:
            self._by_stem[canonical_name(name)].append(name)

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def find(self, spelling: str) -> str:
        """`spelling` itself, unless it stands for exactly one of the names."""
        found = [] if spelling in self._names else self._by_stem.get(canonical_name(spelling), [])
        return found[0] if len(found) == 1 else spelling
