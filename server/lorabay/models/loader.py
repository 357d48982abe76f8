"""Opens a base model's checkpoint, and loads the model from it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from lorabay.layers.target_modules import TargetModules
from lorabay.model_loader.checkpoint import Checkpoint
from lorabay.model_loader.model_config import ModelConfig
from lorabay.model_loader.repositories import Repository
from lorabay.model_loader.unused_weights import check_unused
from lorabay.model_loader.weight_cache import WeightCache
from lorabay.model_loader.weights import MetaWeightLoader, WeightLoader
from lorabay.models.base import Model, VisionTower
from lorabay.models.builder import ModelBuilder
from lorabay.models.decoder import Decoder
from lorabay.models.input_embeddings import ImageEmbeddings
from lorabay.models.pooling_heads import PoolingBody, PoolingHeads, load_pooling_heads
from lorabay.models.registry import family_of, select_impl
from lorabay.models.vision import Vision, load_vision
from lorabay.ops.matrix import WeightFormat
from lorabay.utils.distributed import SINGLE_SHARD, TensorParallelGroup
from lorabay.utils.errors import StartupError


def read_model_config(
    model_id: str, model_impl: str = "auto", quantize: str | None = None
) -> ModelConfig:
    """Fetches only a model's config.json, and refuses it if no implementation can serve it."""
    select = partial(select_impl, model_impl=model_impl)
    return ModelConfig(model_id, select, quantize=quantize)


def open_checkpoint(
    model_id: str,
    revision: str | None = None,
    repository: Repository | None = None,
    *,
    model_impl: str = "auto",
    quantize: str | None = None,
    headers_only: bool = False,
) -> Checkpoint:
    """Checks a model's config, and then fetches its other files."""
    select = partial(select_impl, model_impl=model_impl)
    return Checkpoint(model_id, select, revision, repository, quantize, headers_only)


def load_model(
    checkpoint: Checkpoint,
    format: WeightFormat,
    group: TensorParallelGroup = SINGLE_SHARD,
    takes_images: bool = True,
    cache: WeightCache | None = None,
) -> Model:
    """Loads this shard's slice of the model."""
    if checkpoint.is_native:
        return _load_native(checkpoint, format, group, takes_images, cache)
    if group.size > 1:
        raise StartupError("--num-shard needs a native model, and transformers runs this one")
    from lorabay.models.transformers import model as transformers_model

    return transformers_model.load(checkpoint, format, cache)


def check_model(checkpoint: Checkpoint, dtype: torch.dtype) -> TargetModules | None:
    """Refuses what `load_model` would, as far as the tensors' names and shapes tell.

    Returns the target modules of a native model. It reads no matrix, and loads no vision tower.
    """
    tensors = checkpoint.tensors
    weights = MetaWeightLoader(tensors, checkpoint.quantization, dtype)
    if not checkpoint.is_native:
        from lorabay.models.transformers.loading import check_headers

        check_headers(checkpoint, weights)
        return None
    format = WeightFormat(dtype, in_panels=False, device=torch.device("meta"))
    builder = ModelBuilder(weights, format, SINGLE_SHARD, checkpoint.generates)
    decoder = family_of(checkpoint.hf_config).build(builder)
    heads = load_pooling_heads(_pooling_body(decoder), checkpoint, weights)
    target_modules = _all_target_modules(decoder, heads, Vision())
    check_unused(tensors.unread(), tensors, checkpoint.hf_config, target_modules)
    return target_modules


def _load_native(
    checkpoint: Checkpoint,
    format: WeightFormat,
    group: TensorParallelGroup,
    takes_images: bool,
    cache: WeightCache | None,
) -> Decoder:
    """Loads the family's decoder, the pooling heads and the vision tower, and joins them."""
    tensors = checkpoint.tensors
    weights = WeightLoader(tensors, checkpoint.quantization, format.dtype, format.is_fixed_point)
    builder = ModelBuilder(weights, format, group, checkpoint.generates, cache)
    decoder = family_of(checkpoint.hf_config).build(builder)
    if cache:
        cache.log_hits()

    # PyTorch runs the heads and the tower, and has no integer matmul for them.
    float_weights = replace(weights, in_integers=False)
    heads = load_pooling_heads(_pooling_body(decoder), checkpoint, float_weights)
    first_tower_index = len(decoder.target_modules) + len(heads.modules)
    vision = load_vision(checkpoint, float_weights, format, first_tower_index, takes_images)

    target_modules = _all_target_modules(decoder, heads, vision)
    check_unused(tensors.unread(), tensors, checkpoint.hf_config, target_modules)
    tower = vision.tower
    return replace(
        decoder,
        target_modules=target_modules,
        tower=tower,
        input_embeddings=_image_embeddings(decoder, tower) if tower else decoder.input_embeddings,
        weight_bytes=builder.matrix_bytes + (tower.weight_bytes if tower else 0),
    )


def _pooling_body(decoder: Decoder) -> PoolingBody:
    target_modules = decoder.target_modules
    hidden_size = target_modules.embed_tokens.shape[1]
    return PoolingBody(target_modules, hidden_size, decoder.lm_head is not None, decoder.pooler)


def _all_target_modules(decoder: Decoder, heads: PoolingHeads, vision: Vision) -> TargetModules:
    """Lists the decoder's modules, then the heads, then the tower's."""
    tower = vision.tower
    task = heads.task
    if tower:
        task = replace(task, image_processor=tower.image_processor)
    elif vision.refusal:
        task = task.with_info(image_refusal=vision.refusal)
    tower_modules = tower.target_modules if tower else []
    target_modules = heads.added_to(decoder.target_modules)
    return replace(
        target_modules,
        by_index=[*target_modules, *tower_modules],
        task=task,
        tower_modules=tower.module_prefixes if tower else (),
    )


def _image_embeddings(decoder: Decoder, tower: VisionTower) -> Callable[..., ImageEmbeddings]:
    return partial(
        ImageEmbeddings,
        levels=tower.levels,
        hidden_size=decoder.target_modules.embed_tokens.shape[1],
        is_bidirectional=tower.info.is_bidirectional,
        mrope_axes=next((rotary.axes for rotary in decoder.rotaries), None),
    )
