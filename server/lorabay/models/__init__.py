"""Base models: native families over the same layers, and any other through transformers."""

from dataclasses import replace

import torch
from loguru import logger

from lorabay.errors import StartError
from lorabay.models import custom_code
from lorabay.models.builder import Builder
from lorabay.models.checkpoint import Checkpoint
from lorabay.models.decoder import Decoder
from lorabay.models.heads import with_heads
from lorabay.models.protocol import Model
from lorabay.models.sites import Sites
from lorabay.models.unused_weights import check_unused
from lorabay.models.vision import with_vision
from lorabay.models.weights import UnreadWeights, Weights
from lorabay.ops.matrix import Format
from lorabay.parallel import ALONE, Group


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
        return generic.load(checkpoint.config, checkpoint.weight_files, tensors, format)
    in_integers = format.in_panels and format.dtype != torch.float32
    weights = Weights(tensors, checkpoint.quantization, format.dtype, in_integers)
    builder = Builder(weights, format, group, checkpoint.generates)
    model = replace(checkpoint.build(builder), weight_bytes=builder.matrix_bytes)
    exact = replace(weights, in_integers=False)  # for what PyTorch runs
    model = replace(model, sites=_with_pooling(model, checkpoint, exact))
    model = with_vision(model, checkpoint, exact, format, takes_images)
    check_unused(tensors.unread(), tensors, checkpoint.config, model.sites)
    return model


def check(checkpoint: Checkpoint, dtype: torch.dtype) -> Sites | None:
    """Refuses what `load` would, as far as the tensors' names and shapes tell.

    Returns the sites of a native model. It reads no matrix, and loads no vision tower."""
    tensors = checkpoint.tensors
    if not checkpoint.build:
        from lorabay.models.generic.loading import check_headers

        tensors.refuse_quantised()
        check_headers(checkpoint.config, tensors)
        return None
    weights = UnreadWeights(tensors, checkpoint.quantization, dtype)
    format = Format(dtype, in_panels=False, device=torch.device("meta"))
    model = checkpoint.build(Builder(weights, format, ALONE, checkpoint.generates))
    sites = _with_pooling(model, checkpoint, weights)
    check_unused(tensors.unread(), tensors, checkpoint.config, sites)
    return sites


def _with_pooling(model: Decoder, checkpoint: Checkpoint, weights: Weights) -> Sites:
    """Adds the heads for embeddings and scores, unless those would not be the model's own.

    Without the heads no adapter can pool either."""
    sites = model.sites
    if checkpoint.pooling_refusal and not model.lm_head:
        raise StartError(checkpoint.pooling_refusal)
    try:
        custom_code.check_pooling(checkpoint.fields)
    except StartError as error:
        if not model.lm_head:
            raise
        return _only_generating(sites, str(error))
    sites = with_heads(sites, checkpoint.config, checkpoint.folder, weights, model.pooler_name)
    if checkpoint.pooling_refusal:
        # An adapter with its own head or chain still pools, as it needs none of the missing files.
        return _only_generating(sites, checkpoint.pooling_refusal)
    return sites


def _only_generating(sites: Sites, reason: str) -> Sites:
    logger.warning("The model only generates: {}", reason)
    return replace(sites, task=sites.task.refusing(reason))
