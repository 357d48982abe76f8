"""The vision tower and the image processor of each native family that takes images."""

from dataclasses import dataclass, field
from typing import Any

from lorabay.multimodal import image_processor


@dataclass(frozen=True)
class VisionTowerSpec:
    """How to take a tower and its processor out of transformers' multimodal model."""

    processor: str  # the name of transformers' class
    family: image_processor.ProcessorFamily
    modules: tuple[str, ...]  # the names of the tower and the connector
    inputs: tuple[str, ...] = ("pixel_values",)  # which of the processor's outputs they take
    options: dict[str, Any] = field(default_factory=dict)  # for each call of the image processor
    is_bidirectional: bool = False  # whether an image's tokens attend to each other in the decoder
    has_tiles: bool = False  # whether axis 1 of each input counts tiles, which are encoded apart


# SmolVLM's own processor writes the same prompt, and differs only for videos.
_SMOLVLM = VisionTowerSpec(
    processor="Idefics3Processor",
    family=image_processor.SMOLVLM,
    modules=("vision_model", "connector"),
    inputs=("pixel_values", "pixel_attention_mask"),
    options={"return_row_col_info": True},
    has_tiles=True,
)
_QWEN = VisionTowerSpec(
    processor="Qwen2VLProcessor",
    family=image_processor.QWEN,
    modules=("visual",),
    inputs=("pixel_values", "image_grid_thw"),
)
_GEMMA_3 = VisionTowerSpec(
    processor="Gemma3Processor",
    family=image_processor.GEMMA_3,
    modules=("vision_tower", "multi_modal_projector"),
    is_bidirectional=True,
)
VISION_TOWERS = {
    "gemma3": _GEMMA_3,
    "idefics3": _SMOLVLM,
    "qwen2_5_vl": _QWEN,
    "qwen2_vl": _QWEN,
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
    "qwen3_vl": _QWEN,
    "smolvlm": _SMOLVLM,
}
