"""The vision tower and the image processor of each native family that takes images."""

from dataclasses import dataclass, field
from typing import Any

from lorabay.multimodal import image_processor


@dataclass(frozen=True)
class VisionTowerSpec:
    processor: str  # transformers' class
    family: image_processor.ProcessorFamily
    modules: tuple[str, ...]  # the tower and the connector
    inputs: tuple[str, ...] = ("pixel_values",)  # what they take of the processor's outputs
    options: dict[str, Any] = field(default_factory=dict)  # of the image processor
    is_bidirectional: bool = False


# SmolVLM's own processor writes the same, and differs only for videos.
_SMOLVLM = VisionTowerSpec(
    "Idefics3Processor",
    image_processor.SMOLVLM,
    ("vision_model", "connector"),
    ("pixel_values", "pixel_attention_mask"),
    {"return_row_col_info": True},
)
_QWEN = VisionTowerSpec(
    "Qwen2VLProcessor", image_processor.QWEN, ("visual",), ("pixel_values", "image_grid_thw")
)
VISION_TOWERS = {
    **dict.fromkeys(("idefics3", "smolvlm"), _SMOLVLM),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen3_5_moe"), _QWEN),
    "gemma3": VisionTowerSpec(
        "Gemma3Processor",
        image_processor.GEMMA_3,
        ("vision_tower", "multi_modal_projector"),
        is_bidirectional=True,
    ),
}
