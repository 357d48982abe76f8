"""Opens a base model's checkpoint, and loads the model from it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from loguru import logger

from lorabay.layers.target_modules import TargetModules
from lorabay.model_loader import custom_code
from lorabay.model_loader.checkpoint import Checkpoint
from lorabay.model_loader.config_defaults import ConfigDict, with_defaults
from lorabay.model_loader.model_config import ModelConfig
from lorabay.model_loader.repositories import Repository
from lorabay.model_loader.unused_weights import check_unused
from lorabay.model_loader.weights import MetaWeightLoader, WeightLoader
from lorabay.models.base import Model
from lorabay.models.builder import ModelBuilder
from lorabay.models.decoder import Decoder
from lorabay.models.pooling_heads import with_pooling_heads
from lorabay.models.registry import describe_model, select_impl
from lorabay.models.vision import with_vision
from lorabay.ops.matrix import WeightFormat
from lorabay.utils.distributed import SINGLE_SHARD, TensorParallelGroup
from lorabay.utils.errors import StartupError


def read_model_config(
    model_id: str, model_impl: str = "auto", quantize: str | None = None
) -> ModelConfig:
    """Fetches only a model's config.json, and refuses it if no implementation can serve it."""
    select = partial(select_impl, model_impl=model_impl, with_defaults=with_defaults)
    return ModelConfig(model_id, select, quantize=quantize)


def open_checkpoint(
    model_id: str,
    revision: str | None = None,
    repository: Repository | None = None,
    with_defaults: Callable[[ConfigDict], ConfigDict] = with_defaults,
    model_impl: str = "auto",
    quantize: str | None = None,
    headers_only: bool = False,
) -> Checkpoint:
    """Checks a model's config, and then fetches its other files."""
    select = partial(select_impl, model_impl=model_impl, with_defaults=with_defaults)
    return Checkpoint(model_id, select, revision, repository, quantize, headers_only)


def load_model(
    checkpoint: Checkpoint,
    format: WeightFormat,
    group: TensorParallelGroup = SINGLE_SHARD,
    takes_images: bool = True,
) -> Model:
    """One shard's slice."""
    tensors = checkpoint.tensors
    if not checkpoint.is_native:
        if group.size > 1:
            raise StartupError("--num-shard needs a native model, and transformers runs this one")
        from lorabay.models.transformers import model as transformers_model

        tensors.refuse_quantized()
        return transformers_model.load(
            checkpoint.hf_config, checkpoint.weight_files, tensors, format
        )
    in_integers = format.in_panels and format.dtype != torch.float32
    weights = WeightLoader(tensors, checkpoint.quantization, format.dtype, in_integers)
    builder = ModelBuilder(weights, format, group, checkpoint.generates)
    model = replace(
        describe_model(checkpoint.hf_config)(builder), weight_bytes=builder.matrix_bytes
    )
    exact = replace(weights, in_integers=False)  # for what PyTorch runs
    model = replace(model, target_modules=_with_pooling(model, checkpoint, exact))
    model = with_vision(model, checkpoint, exact, format, takes_images)
    check_unused(tensors.unread(), tensors, checkpoint.hf_config, model.target_modules)
    return model


def check_model(checkpoint: Checkpoint, dtype: torch.dtype) -> TargetModules | None:
    """Refuses what `load_model` would, as far as the tensors' names and shapes tell.

    Returns the sites of a native model. It reads no matrix, and loads no vision tower."""
    tensors = checkpoint.tensors
    if not checkpoint.is_native:
        from lorabay.models.transformers.loading import check_headers

        tensors.refuse_quantized()
        check_headers(checkpoint.hf_config, tensors)
        return None
    weights = MetaWeightLoader(tensors, checkpoint.quantization, dtype)
    format = WeightFormat(dtype, in_panels=False, device=torch.device("meta"))
    model = describe_model(checkpoint.hf_config)(
        ModelBuilder(weights, format, SINGLE_SHARD, checkpoint.generates)
    )
    target_modules = _with_pooling(model, checkpoint, weights)
    check_unused(tensors.unread(), tensors, checkpoint.hf_config, target_modules)
    return target_modules


def _with_pooling(model: Decoder, checkpoint: Checkpoint, weights: WeightLoader) -> TargetModules:
    """Adds the heads for embeddings and scores, unless those would not be the model's own.

    Without the heads no adapter can pool either."""
    target_modules = model.target_modules
    if checkpoint.pooling_refusal and not model.lm_head:
        raise StartupError(checkpoint.pooling_refusal)
    try:
        custom_code.check_pooling(checkpoint.config_dict)
    except StartupError as error:
        if not model.lm_head:
            raise
        return _only_generating(target_modules, str(error))
    target_modules = with_pooling_heads(
        target_modules, checkpoint.hf_config, checkpoint.directory, weights, model.pooler_name
    )
    if checkpoint.pooling_refusal:
        # An adapter with its own head or chain still pools, as it needs none of the missing files.
        return _only_generating(target_modules, checkpoint.pooling_refusal)
    return target_modules


def _only_generating(target_modules: TargetModules, reason: str) -> TargetModules:
    logger.warning("The model only generates: {}", reason)
    return replace(target_modules, task=target_modules.task.without_pooling(reason))
