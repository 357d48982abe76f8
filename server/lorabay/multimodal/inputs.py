"""An image as the vision tower's input, and as features among a request's tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lorabay.proto.shard_pb2 import Image


class ProcessedImage(NamedTuple):
    """What an image processor makes of an image."""

    inputs: dict[str, Tensor]  # the vision tower's
    text: str  # what replaces the placeholder in the prompt
    num_tokens: int
    width: int  # the tokens in one row of the image, or 0 without M-RoPE


@dataclass(frozen=True)
class ImageInput:
    """An encoded image in a request."""

    positions: NDArray[np.intp]  # of the tokens that stand for its features
    features: NDArray[np.float32]  # a row for each of those tokens
    width: int  # the tokens in one row of the image, or 0 without M-RoPE

    @staticmethod
    def from_proto(image: Image, token_ids: Sequence[int]) -> "ImageInput":
        # The span begins with the image token, and may have separators within it.
        span = np.array(token_ids[image.start : image.end])
        positions = image.start + np.flatnonzero(span == span[0])
        features = np.frombuffer(image.features, np.float32).reshape(len(positions), -1)
        return ImageInput(positions, features, image.width)

    @property
    def span(self) -> tuple[int, int]:
        """The position of its first token, and the one after its last."""
        return int(self.positions[0]), int(self.positions[-1]) + 1


def mrope_positions(images: Sequence[ImageInput], start: int, end: int) -> NDArray[np.intp]:
    """Returns the time, row and column of each token from `start` to `end`, as in Qwen's models.

    For text all three are equal, and after an image they continue from the highest of them.
    """
    positions = np.arange(start, end)
    coordinates = np.repeat(positions[:, None], 3, axis=1)
    shift = 0
    for image in images:
        image_start, image_end = image.span
        is_within = (image_start <= positions) & (positions < image_end)
        index = positions[is_within] - image_start
        grid = np.stack([0 * index, index // image.width, index % image.width], axis=1)
        coordinates[is_within] = image_start + shift + grid

        num_tokens = len(image.positions)
        shift += max(image.width, num_tokens // image.width) - num_tokens
        is_after = positions >= image_end
        coordinates[is_after] = positions[is_after, None] + shift
    return coordinates
