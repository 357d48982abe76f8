"""Loads a native decoder's vision tower, or says why the model takes no images."""

from typing import NamedTuple

from loguru import logger

from lorabay.model_loader.checkpoint import Checkpoint
from lorabay.model_loader.weights import WeightLoader
from lorabay.models.base import VisionTower
from lorabay.multimodal.towers import VISION_TOWERS
from lorabay.ops.matrix import WeightFormat
from lorabay.utils.errors import StartupError, TaskError
from lorabay.utils.files import IMAGE_CONFIGS


class Vision(NamedTuple):
    """Either a tower, or the reason why there is none."""

    tower: VisionTower | None = None
    refusal: str | None = None


def load_vision(
    checkpoint: Checkpoint,
    weights: WeightLoader,
    format: WeightFormat,
    first_module_index: int,
    takes_images: bool,
) -> Vision:
    """Loads the tower, if any. One that fails to load does not keep the model from serving text."""
    model_type = checkpoint.hf_config.model_type
    spec = VISION_TOWERS.get(model_type)
    if not spec:
        return Vision(refusal=f"lorabay has no vision tower for model_type {model_type!r}")
    if not takes_images:
        return Vision(refusal="--max-images is 0")
    if checkpoint.image_refusal:
        return Vision(refusal=checkpoint.image_refusal)
    if not any((checkpoint.directory / name).is_file() for name in IMAGE_CONFIGS):
        return Vision(refusal=f"the model has no {IMAGE_CONFIGS[0]}")

    from lorabay.models.transformers.vision_tower import TransformersVisionTower

    try:
        tower = TransformersVisionTower(spec, checkpoint, weights, format, first_module_index)
    except (StartupError, TaskError) as error:
        logger.warning("The model takes no images: {}", error)
        return Vision(refusal=str(error))
    return Vision(tower)
