"""Gives a native decoder its vision tower, or the reason why it takes no images."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from loguru import logger

from lorabay.errors import StartError, TaskError
from lorabay.files import IMAGE_CONFIGS
from lorabay.models.checkpoint import Checkpoint
from lorabay.models.decoder import Decoder
from lorabay.models.feeds import ImageFeatures
from lorabay.models.weights import Weights
from lorabay.ops.matrix import Format
from lorabay.tasks import image_processor


@dataclass(frozen=True)
class Kind:
    processor: str  # transformers' class
    family: image_processor.ProcessorFamily
    modules: tuple[str, ...]  # the tower and the connector
    inputs: tuple[str, ...] = ("pixel_values",)  # what they take of the processor's outputs
    options: dict[str, Any] = field(default_factory=dict)  # of the image processor
    is_bidirectional: bool = False


# SmolVLM's own processor writes the same, and differs only for videos.
_SMOLVLM = Kind(
    "Idefics3Processor",
    image_processor.SMOLVLM,
    ("vision_model", "connector"),
    ("pixel_values", "pixel_attention_mask"),
    {"return_row_col_info": True},
)
_QWEN = Kind(
    "Qwen2VLProcessor", image_processor.QWEN, ("visual",), ("pixel_values", "image_grid_thw")
)
_KINDS = {
    **dict.fromkeys(("idefics3", "smolvlm"), _SMOLVLM),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen3_5_moe"), _QWEN),
    "gemma3": Kind(
        "Gemma3Processor",
        image_processor.GEMMA_3,
        ("vision_tower", "multi_modal_projector"),
        is_bidirectional=True,
    ),
}


def with_vision(
    model: Decoder, checkpoint: Checkpoint, weights: Weights, format: Format, is_wanted: bool
) -> Decoder:
    """A tower that cannot be loaded keeps nobody from text."""
    sites, model_type = model.sites, checkpoint.config.model_type
    if not (kind := _KINDS.get(model_type)):
        reason = f"lorabay has no vision tower for model_type {model_type!r}"
    elif not is_wanted:
        reason = "--max-images is 0"
    elif checkpoint.image_refusal:
        reason = checkpoint.image_refusal
    elif not any((checkpoint.folder / name).is_file() for name in IMAGE_CONFIGS):
        reason = f"the model has no {IMAGE_CONFIGS[0]}"
    else:
        try:
            return _with_tower(model, kind, checkpoint, weights, format)
        except (StartError, TaskError) as error:
            logger.warning("The model takes no images: {}", reason := str(error))
    return replace(model, sites=replace(sites, task=sites.task.telling(image_refusal=reason)))


def _with_tower(
    model: Decoder, kind: Kind, checkpoint: Checkpoint, weights: Weights, format: Format
) -> Decoder:
    from lorabay.models.generic.tower import Tower

    sites, axes = model.sites, next((rotary.axes for rotary in model.rotaries), None)
    tower = Tower(kind, checkpoint, weights, format, first_site=len(sites))
    stems = tuple(f"{name}." for name in kind.modules)
    shape = tower.levels, sites.tokens.shape[1]
    task = replace(sites.task, image_processor=tower.image_processor)
    return replace(
        model,
        tower=tower,
        feed=partial(ImageFeatures, shape, kind.is_bidirectional, axes),
        sites=replace(sites, by_index=[*sites, *tower.sites], tower_modules=stems, task=task),
        weight_bytes=model.weight_bytes + tower.weight_bytes,
    )
