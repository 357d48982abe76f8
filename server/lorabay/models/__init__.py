"""Base models: native families over the same layers, and any other through transformers."""

import re
from dataclasses import replace

import torch
from loguru import logger

from lorabay.errors import StartError, abridge
from lorabay.models.builder import Builder
from lorabay.models.checkpoint import Checkpoint
from lorabay.models.heads import with_heads
from lorabay.models.protocol import Model
from lorabay.models.vision import with_vision
from lorabay.models.weights import Weights
from lorabay.ops.matrix import Format
from lorabay.parallel import ALONE, Group

# What a format saves to quantise activations and the KV cache, or only repeats.
_NEEDLESS = re.compile(
    r"\.((input|output|activation|[qkv]|kv)_(global_)?(scale|zero_point)|weight_(shape|zero_point))$"
)


def load(
    checkpoint: Checkpoint, format: Format, group: Group = ALONE, takes_images: bool = True
) -> Model:
    """One shard's slice."""
    tensors = checkpoint.tensors
    if not checkpoint.build:
        if group.size > 1:
            raise StartError("--num-shard needs a native model, and transformers runs this one")
        from lorabay.models.generic import model as generic

        tensors.refuse_quantised()
        return generic.load(checkpoint.config, checkpoint.weight_files, format)
    in_integers = format.in_panels and format.dtype != torch.float32
    weights = Weights(tensors, checkpoint.quantization, format.dtype, in_integers)
    builder = Builder(weights, format, group, checkpoint.generates)
    model = replace(checkpoint.build(builder), weight_bytes=builder.matrix_bytes)
    exact = replace(weights, in_integers=False)  # for what PyTorch runs
    sites = with_heads(model.sites, checkpoint.config, checkpoint.folder, exact, model.pooler_name)
    model = with_vision(replace(model, sites=sites), checkpoint, exact, format, takes_images)
    unread = (key for key in tensors.unread() if not _NEEDLESS.search(key))
    if (unused := [key for key in unread if not model.sites.is_idle(key)]) and not group.rank:
        logger.warning(
            "The model's config.json has no place for {}, which transformers ignores too",
            abridge(unused),
        )
    return model
