"""Applies `--mm-processor-kwargs`, a request's `mm_processor_kwargs` and OpenAI's `detail`.

All three only choose an image's size. They become settings of the `ImageProcessor`, which the keys
of the feature cache and the prefix cache cover.
"""

import json
from collections.abc import Mapping
from typing import Any

from lorabay.multimodal.image_processor import ImageProcessor
from lorabay.utils.errors import ImageError, StartupError, TaskError
from lorabay.utils.json_config import JsonConfig

_FLAG = "--mm-processor-kwargs"
_FIELD = "mm_processor_kwargs"
_SPLITTING = "do_image_splitting"
# Clients of vLLM send these along with the options for images. They concern only videos.
_VIDEO_KWARGS = (
    "do_sample_frames",
    "fps",
    "max_frames",
    "min_frames",
    "num_frames",
    "videos_kwargs",
)


class ImageProcessorResolver:
    """Combines the model's, the operator's, an adapter's and a request's settings."""

    def __init__(self, model_processor: ImageProcessor, flag: str | None, max_pixels: int) -> None:
        """`flag` is the JSON of `--mm-processor-kwargs`, and `max_pixels` `--max-image-pixels`."""
        self._model_processor = model_processor
        self._max_pixels = max_pixels
        try:
            changes = _read_kwargs(model_processor, _FLAG, flag)
        except TaskError as error:
            raise StartupError(str(error)) from error
        self._limits_adapters = bool(changes)
        self.server_processor = model_processor.with_settings(changes)

    def resolve(
        self,
        adapter_processor: ImageProcessor | None,
        request_kwargs: str | None,
        is_low_detail: bool,
        image_size: tuple[int, int],
    ) -> ImageProcessor:
        """Returns the processor for one image of a request, given its width and height."""
        allowed = self._for_adapter(adapter_processor)
        try:
            processor = allowed.with_settings(_read_kwargs(allowed, _FIELD, request_kwargs))
        except TaskError as error:
            raise ImageError(str(error)) from error
        if processor != allowed:
            _check_within(processor, allowed)
        if is_low_detail:
            processor = _limit(processor, processor.family.low_detail)
        if processor != allowed and processor.family.has_pixel_bounds:
            self._check_enlargement(processor, allowed, image_size)
        return processor

    def _for_adapter(self, processor: ImageProcessor | None) -> ImageProcessor:
        if processor is None or processor == self._model_processor:
            return self.server_processor
        if not self._limits_adapters:
            return processor
        return _limit(processor, self.server_processor.values)

    def _check_enlargement(
        self, processor: ImageProcessor, allowed: ImageProcessor, image_size: tuple[int, int]
    ) -> None:
        """Refuses a `min_pixels` that gives a larger image than a caller could have sent."""
        num_pixels = _resized_pixels(processor, image_size)
        limit = min(_longest_edge(allowed.values), self._max_pixels)
        if num_pixels > max(limit, _resized_pixels(allowed, image_size)):
            raise ImageError(
                f"min_pixels in {_FIELD} enlarges it to {num_pixels} pixels; the limit is {limit}"
            )


def _read_kwargs(processor: ImageProcessor, name: str, text: str | None) -> dict[str, Any]:
    """Returns the settings that the kwargs give, and refuses any key that would be ignored."""
    family = processor.family
    settings = processor.values
    kwargs = _flatten(JsonConfig(name, json.loads(text or "{}")))
    for key, value in kwargs.values.items():
        if key in family.size_kwargs or key in family.harmless or key in _VIDEO_KWARGS:
            continue
        is_unchanged = key in settings and value == settings[key]
        is_off = value in family.unsupported.get(key, [])
        if not (is_unchanged or is_off):
            known = ", ".join(family.size_kwargs) or "nothing"
            raise TaskError(f"{kwargs.refusal(key)}; for this model it can change {known}")

    changes: dict[str, Any] = {}
    if size := _read_size(processor, kwargs):
        if not settings["do_resize"]:
            raise TaskError(f"{name} cannot set a size, since the processor's do_resize is off")
        changes["size"] = settings["size"] | size if family.has_pixel_bounds else size
    if _SPLITTING in kwargs.values:
        changes[_SPLITTING] = kwargs.get(_SPLITTING, bool)
    return changes


def _flatten(kwargs: JsonConfig) -> JsonConfig:
    """Drops nulls, and moves the keys of `images_kwargs` to the top, as transformers does."""
    nested = kwargs.within("images_kwargs").values
    values: dict[str, Any] = {}
    for key, value in (*kwargs.values.items(), *nested.items()):
        if key in values:
            raise TaskError(f"{kwargs.name} sets {key[:80]} twice")
        if value is not None:
            values[key] = value
    values.pop("images_kwargs", None)
    return JsonConfig(kwargs.name, values)


def _read_size(processor: ImageProcessor, kwargs: JsonConfig) -> dict[str, int]:
    """Returns the keys of `size` that the kwargs set. Their shorthands take precedence."""
    family = processor.family
    if "size" not in family.size_kwargs:
        return {}
    shorthands = {"longest_edge": "max_pixels"}
    if family.has_pixel_bounds:
        shorthands["shortest_edge"] = "min_pixels"
    given = kwargs.within("size")
    for key, value in given.values.items():
        if key not in shorthands and value is not None:
            raise TaskError(f"{given.refusal(key)}; it takes {' and '.join(shorthands)}")
    size = {}
    for key, shorthand in shorthands.items():
        if value := kwargs.number(shorthand, minimum=1) or given.number(key, minimum=1):
            size[key] = value
    return size


def _check_within(processor: ImageProcessor, allowed: ImageProcessor) -> None:
    """Refuses a request's settings if they permit larger images than `allowed` does."""
    settings = processor.values
    limits = allowed.values
    if settings.get(_SPLITTING) and not limits[_SPLITTING]:
        raise ImageError(f"{_FIELD} cannot turn on {_SPLITTING}, which the server has off")
    requested = _longest_edge(settings)
    limit = _longest_edge(limits)
    if requested > limit:
        key = "max_pixels" if processor.family.has_pixel_bounds else "size.longest_edge"
        raise ImageError(f"{key} in {_FIELD} is {requested}, but the limit is {limit}")


def _limit(processor: ImageProcessor, limits: Mapping[str, Any]) -> ImageProcessor:
    """Lowers a processor's settings as far as needed to give no larger images than `limits`."""
    if "size" not in processor.family.size_kwargs:
        return processor
    edge = _longest_edge(limits)
    size = {key: min(value, edge) for key, value in processor.values["size"].items()}
    changes: dict[str, Any] = {"size": size, "do_resize": True}
    if _SPLITTING in limits and not limits[_SPLITTING]:
        changes[_SPLITTING] = False
    return processor.with_settings(changes)


def _longest_edge(settings: Mapping[str, Any]) -> int:
    """Returns the upper bound in `size`. For Qwen that is a number of pixels."""
    size: dict[str, int] = settings["size"]
    return size.get("longest_edge") or min(size.values())


def _resized_pixels(processor: ImageProcessor, image_size: tuple[int, int]) -> int:
    width, height = image_size
    resizer = processor.create()
    try:
        num_patches = resizer.get_number_of_image_patches(height, width)
    except ValueError as error:  # for a shape that is too narrow
        raise ImageError(f"the model's processor refuses it: {error}") from error
    return int(num_patches * resizer.patch_size**2)
