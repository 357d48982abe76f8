"""Gives a native decoder its vision tower, or the reason why it takes no images."""

from dataclasses import replace
from functools import partial

from loguru import logger

from lorabay.model_loader.checkpoint import Checkpoint
from lorabay.model_loader.weights import WeightLoader
from lorabay.models.decoder import Decoder
from lorabay.models.input_embeddings import ImageEmbeddings
from lorabay.multimodal.towers import VISION_TOWERS, VisionTowerSpec
from lorabay.ops.matrix import WeightFormat
from lorabay.utils.errors import StartupError, TaskError
from lorabay.utils.files import IMAGE_CONFIGS


def with_vision(
    model: Decoder,
    checkpoint: Checkpoint,
    weights: WeightLoader,
    format: WeightFormat,
    is_wanted: bool,
) -> Decoder:
    """A tower that cannot be loaded keeps nobody from text."""
    target_modules, model_type = model.target_modules, checkpoint.hf_config.model_type
    if not (kind := VISION_TOWERS.get(model_type)):
        reason = f"lorabay has no vision tower for model_type {model_type!r}"
    elif not is_wanted:
        reason = "--max-images is 0"
    elif checkpoint.image_refusal:
        reason = checkpoint.image_refusal
    elif not any((checkpoint.directory / name).is_file() for name in IMAGE_CONFIGS):
        reason = f"the model has no {IMAGE_CONFIGS[0]}"
    else:
        try:
            return _with_tower(model, kind, checkpoint, weights, format)
        except (StartupError, TaskError) as error:
            logger.warning("The model takes no images: {}", reason := str(error))
    return replace(
        model,
        target_modules=replace(
            target_modules, task=target_modules.task.with_info(image_refusal=reason)
        ),
    )


def _with_tower(
    model: Decoder,
    kind: VisionTowerSpec,
    checkpoint: Checkpoint,
    weights: WeightLoader,
    format: WeightFormat,
) -> Decoder:
    from lorabay.models.transformers.vision_tower import TransformersVisionTower

    target_modules, axes = (
        model.target_modules,
        next((rotary.axes for rotary in model.rotaries), None),
    )
    tower = TransformersVisionTower(
        kind, checkpoint, weights, format, first_module_index=len(target_modules)
    )
    stems = tuple(f"{name}." for name in kind.modules)
    shape = tower.levels, target_modules.embed_tokens.shape[1]
    task = replace(target_modules.task, image_processor=tower.image_processor)
    return replace(
        model,
        tower=tower,
        input_embeddings=partial(ImageEmbeddings, shape, kind.is_bidirectional, axes),
        target_modules=replace(
            target_modules,
            by_index=[*target_modules, *tower.target_modules],
            tower_modules=stems,
            task=task,
        ),
        weight_bytes=model.weight_bytes + tower.weight_bytes,
    )
