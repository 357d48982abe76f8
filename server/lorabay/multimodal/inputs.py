"""An image among a request's tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lorabay.proto.shard_pb2 import Image


@dataclass(frozen=True)
class ImageInput:
    positions: NDArray[np.intp]  # of the tokens that stand for its features
    features: NDArray[np.float32]  # a row for each
    width: int  # as in `Image`

    @staticmethod
    def of(image: Image, tokens: Sequence[int]) -> "ImageInput":
        own = np.array(tokens[image.start : image.end])
        positions = image.start + np.flatnonzero(own == own[0])
        features = np.frombuffer(image.features, np.float32).reshape(len(positions), -1)
        return ImageInput(positions, features, image.width)

    @property
    def run(self) -> tuple[int, int]:
        return int(self.positions[0]), int(self.positions[-1]) + 1


def mrope_positions(images: Sequence[ImageInput], start: int, end: int) -> NDArray[np.intp]:
    """Each token's time, row and column, as in Qwen's models. For text all three are equal, and it
    goes on after an image from the highest of them."""
    own, shift = np.arange(start, end), 0
    positions = np.repeat(own[:, None], 3, axis=1)
    for image in images:
        (first, last), count = image.run, len(image.positions)
        index = own[is_within := (first <= own) & (own < last)] - first
        places = 0 * index, index // image.width, index % image.width
        positions[is_within] = first + shift + np.stack(places, axis=1)
        shift += max(image.width, count // image.width) - count
        positions[own >= last] = own[own >= last, None] + shift
    return positions


class ProcessedImage(NamedTuple):
    inputs: dict[str, Tensor]
    text: str  # as in `EncodedImage`
    num_tokens: int
    width: int
