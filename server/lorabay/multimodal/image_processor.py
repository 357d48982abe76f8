"""The settings of an image processor: a base model's, or those that an adapter was trained with."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lorabay.utils.checks import Check, Verdicts, refuse
from lorabay.utils.errors import TaskError
from lorabay.utils.files import IMAGE_CONFIGS
from lorabay.utils.json_config import JsonConfig

_PREPROCESSOR_CONFIG, _PROCESSOR_CONFIG = IMAGE_CONFIGS
_COMMON_SETTINGS = (
    "do_normalize",
    "do_rescale",
    "do_resize",
    "image_mean",
    "image_std",
    "resample",
    "rescale_factor",
    "size",
)
# The processor's class turns these into `size`.
_SIZE_SHORTHANDS = ("default_to_square", "max_pixels", "min_pixels")
_HARMLESS = (
    # A decoded image is RGB already.
    "do_convert_rgb",
    # None of these processors crops, or pads to a size.
    "crop_size",
    "do_center_crop",
    "do_pad",
    "pad_size",
    # They choose where and in what form the same pixels are held.
    "data_format",
    "device",
    "disable_grouping",
    "input_data_format",
    "return_row_col_info",
    "return_tensors",
    # They concern videos or the enclosing processor, or only describe the class.
    "_valid_processor_keys",
    "feature_extractor_type",
    "image_seq_length",
    "processor_class",
    "video_sampling",
)
_TOKEN_COUNTS = ("image_seq_len", "image_seq_length")
# The top level of processor_config.json.
PROCESSOR = Verdicts(
    applied=("auto_map", "image_processor", *_TOKEN_COUNTS),
    harmless=("processor_class", "video_processor"),
    unsupported={"chat_template": []},
)
_MAX_EDGE = 4096
_LOW_DETAIL_EDGE = 512  # as in OpenAI's API


@dataclass(frozen=True)
class ProcessorFamily:
    """What lorabay knows of the image processors of one kind of tower."""

    class_names: tuple[str, ...]  # without the suffix that names a backend
    extra_settings: tuple[str, ...]
    fixed_settings: tuple[str, ...]  # an adapter must have the base model's
    # The most that an adapter may state in `size`, since a tiny image is enlarged to it.
    size_limits: Mapping[str, int] = field(default_factory=dict)
    harmless: tuple[str, ...] = ()
    unsupported: Mapping[str, list[Any]] = field(default_factory=dict)
    size_kwargs: tuple[str, ...] = ()  # what `mm_processor_kwargs` may change
    low_detail: Mapping[str, Any] = field(default_factory=dict)  # the limits of `"detail": "low"`

    @property
    def settings(self) -> tuple[str, ...]:
        return (*_COMMON_SETTINGS, *self.extra_settings)

    @property
    def has_pixel_bounds(self) -> bool:
        """Whether `size` holds the least and the most pixels, in place of an edge's length."""
        return "max_pixels" in self.size_kwargs

    @property
    def verdicts(self) -> Verdicts:
        return Verdicts(
            applied=(*self.settings, *_SIZE_SHORTHANDS, "auto_map", "image_processor_type"),
            harmless=[key for key in (*_HARMLESS, *self.harmless) if key not in self.settings],
            unsupported=self.unsupported,
        )


SMOLVLM = ProcessorFamily(
    class_names=("Idefics3ImageProcessor", "SmolVLMImageProcessor"),
    extra_settings=("do_image_splitting", "do_pad", "max_image_size"),
    fixed_settings=("do_resize", "max_image_size"),
    size_limits={"height": _MAX_EDGE, "width": _MAX_EDGE},
    size_kwargs=("size", "do_image_splitting"),
    low_detail={"size": {"longest_edge": _LOW_DETAIL_EDGE}, "do_image_splitting": False},
)
QWEN = ProcessorFamily(
    class_names=("Qwen2VLImageProcessor", "Qwen2_5_VLImageProcessor"),
    extra_settings=("merge_size", "patch_size", "temporal_patch_size"),
    fixed_settings=("merge_size", "patch_size", "temporal_patch_size"),
    size_limits={"shortest_edge": _MAX_EDGE**2},  # in spite of its name, a number of pixels
    size_kwargs=("min_pixels", "max_pixels", "size"),
    low_detail={"size": {"longest_edge": _LOW_DETAIL_EDGE**2}},
)
GEMMA_3 = ProcessorFamily(
    class_names=("Gemma3ImageProcessor",),
    extra_settings=(),
    fixed_settings=("do_resize", "size"),
    harmless=(
        "pan_and_scan_max_num_crops",
        "pan_and_scan_min_crop_size",
        "pan_and_scan_min_ratio_to_activate",
    ),
    unsupported={"do_pan_and_scan": [False]},
)


@dataclass(frozen=True)
class ImageProcessor:
    """An image processor's class and settings. Equal ones give the same pixels for every image."""

    family: ProcessorFamily
    implementation: Any  # transformers' class
    tokens_per_tile: int | None  # None if the image's size decides that
    settings: str = "{}"  # JSON with every one of the family's settings, in canonical form

    @property
    def values(self) -> dict[str, Any]:
        values: dict[str, Any] = json.loads(self.settings)
        return values

    def create(self) -> Any:
        """Returns transformers' own image processor."""
        return self.implementation(**self.values)

    def with_settings(self, changes: Mapping[str, Any]) -> "ImageProcessor":
        """Returns a copy with some settings replaced. They must be in canonical form."""
        return replace(self, settings=json.dumps({**self.values, **changes}, sort_keys=True))

    def with_files_of(self, directory: Path) -> "ImageProcessor":
        """Returns a copy with a directory's settings, which it reads as `AutoProcessor` does."""
        processor = JsonConfig.read(directory, _PROCESSOR_CONFIG)
        processor.check(PROCESSOR)
        _check_no_custom_code(processor)
        if self.tokens_per_tile is not None:
            for key in _TOKEN_COUNTS:
                processor.check_value(key, [self.tokens_per_tile])
        if "image_processor" in processor.values:
            config = processor.within("image_processor")
        elif (directory / _PREPROCESSOR_CONFIG).is_file():
            config = JsonConfig.read(directory, _PREPROCESSOR_CONFIG)
        else:
            return self
        config.check(self.family.verdicts)
        _check_no_custom_code(config)
        class_name = config.get("image_processor_type", str, self.family.class_names[0])
        if re.sub("(Fast|Pil)$", "", class_name) not in self.family.class_names:
            config.check_value("image_processor_type", self.family.class_names)
        settings = self._with_defaults(config)
        # `from_pretrained` also hands its arguments to the tokenizer, whose saved copy then wins.
        tokenizer = JsonConfig.read_tokenizer_config(directory)
        settings = self._with_defaults(JsonConfig(tokenizer.name, settings | tokenizer.values))
        return self.with_settings(settings)

    def for_adapter(self, directory: Path) -> "ImageProcessor":
        """Takes an adapter's settings, and refuses those that do not fit the base model's tower."""
        adapted = self.with_files_of(directory)
        base_settings = self.values
        settings = JsonConfig("its image processor", adapted.values)
        for key in self.family.fixed_settings:
            if settings.values[key] != base_settings[key]:
                needed = json.dumps(base_settings[key])
                raise TaskError(f"{settings.refusal(key)}, since the base model's is {needed}")
        size = settings.within("size")
        for key in size.values:
            size.get(key, int | float)  # which refuses what cannot be compared with a limit
        for key, limit in self.family.size_limits.items():
            if adapted != self and not size.get(key, int | float, 0) <= limit:
                raise TaskError(f"{size.refusal(key)}, since the limit is {limit}")
        return adapted

    def _with_defaults(self, config: JsonConfig) -> dict[str, Any]:
        """Has transformers fill in its defaults. It would take any other key as an attribute."""
        keys = (*self.family.settings, *_SIZE_SHORTHANDS)
        arguments = {key: config.values[key] for key in keys if key in config.values}
        try:
            completed = self.implementation(**arguments).to_dict()
        except Exception as error:  # a wrong value shows as nearly any kind of exception
            raise TaskError(f"transformers cannot use {config.name}: {error}") from error
        return {key: completed.get(key) for key in self.family.settings}


def _check_no_custom_code(config: JsonConfig) -> None:
    if config.values.get("auto_map"):
        message = f"{config.name} has an auto_map, so other code prepares its images"
        refuse(Check.CUSTOM_CODE, TaskError, message)
