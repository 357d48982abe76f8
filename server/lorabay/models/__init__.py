"""Base models: each family is a description over the same layers."""

from loguru import logger

from lorabay.errors import abridge
from lorabay.models.builder import Builder
from lorabay.models.checkpoint import Checkpoint
from lorabay.models.protocol import Model
from lorabay.ops.matrix import Format
from lorabay.parallel import ALONE, Group


def load(checkpoint: Checkpoint, format: Format, group: Group = ALONE) -> Model:
    """One shard's slice."""
    tensors = checkpoint.tensors
    model = checkpoint.build(Builder(tensors, format, group))
    unused = [key for key in tensors.unread() if not model.sites.is_idle(key)]
    if unused and not group.rank:
        logger.warning(
            "The model's config.json has no place for {}, which transformers ignores too",
            abridge(unused),
        )
    return model
