"""Base models: native families over the same layers, and any other through transformers."""

from loguru import logger

from lorabay.errors import StartError, abridge
from lorabay.models.builder import Builder
from lorabay.models.checkpoint import Checkpoint
from lorabay.models.protocol import Model
from lorabay.ops.matrix import Format
from lorabay.parallel import ALONE, Group


def load(checkpoint: Checkpoint, format: Format, group: Group = ALONE) -> Model:
    """One shard's slice."""
    tensors = checkpoint.tensors
    tensors.refuse_quantised()
    if not checkpoint.build:
        if group.size > 1:
            raise StartError("--num-shard needs a native model, and transformers runs this one")
        from lorabay.models.generic import model as generic

        return generic.load(checkpoint.config, checkpoint.weight_files, format)
    model = checkpoint.build(Builder(tensors, format, group))
    unused = [key for key in tensors.unread() if not model.sites.is_idle(key)]
    if unused and not group.rank:
        logger.warning(
            "The model's config.json has no place for {}, which transformers ignores too",
            abridge(unused),
        )
    return model
