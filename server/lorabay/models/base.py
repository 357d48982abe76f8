"""What a shard needs of a model, whatever implements it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

from torch import Tensor

from lorabay.layers.context import ExecutionContext
from lorabay.layers.kv_cache import KVCacheSpec, PerRequestCache
from lorabay.layers.target_modules import TargetModule, TargetModules
from lorabay.multimodal.image_processor import ImageProcessor
from lorabay.multimodal.inputs import ImageInput, ProcessedImage
from lorabay.ops import TokenChunk
from lorabay.ops.patch import Patch
from lorabay.proto.shard_pb2 import VisionInfo

if TYPE_CHECKING:
    from PIL.Image import Image

# Takes some of a step's tokens, by their numbers in it, and the slots of their adapters. Gives the
# logits that follow them, in float32. Each call may overwrite the last result.
ComputeLogits = Callable[[Sequence[int], Sequence[int | None]], Tensor]


@dataclass(slots=True)
class RequestChunk(TokenChunk):
    num_logits: int  # the head will be asked for none but that many of its last tokens
    cache: PerRequestCache
    images: Sequence[ImageInput] = ()  # all of its request's
    pair_start: int | None = None  # the position from which tokens are of the second type


class ForwardOutput(NamedTuple):
    compute_logits: ComputeLogits
    hidden_states: Tensor | None  # the last, of all tokens. The next pass may overwrite them


class BoundModel(Protocol):
    """A model with its caches."""

    max_logits_rows: int  # the most tokens in one call of the head

    def grow_vocabulary(self, vocab_size: int) -> None:
        """From now on the head gives at least that many logits."""

    def copy_block(self, group: int, source: int, target: int) -> None:
        """After the steps so far, and before the next."""

    def forward(self, chunks: Sequence[RequestChunk]) -> ForwardOutput: ...


class Model(Protocol):
    @property
    def target_modules(self) -> TargetModules: ...

    @property
    def context_length(self) -> int: ...

    @property
    def longrope_threshold(self) -> int | None:
        """LongRoPE's trained length. All spans of a longer sequence have it as `rotary_shift`."""

    @property
    def max_bidirectional_span(self) -> int:
        """The most tokens that see each other, and so must be in one step."""

    @property
    def cache_specs(self) -> Sequence[KVCacheSpec]:
        """One for each layer that has a cache."""

    @property
    def bytes_per_position(self) -> int:
        """What each token of the longest request costs, besides its cache."""

    def activation_bytes(self, rows: int, max_logits_rows: int) -> int:
        """An estimate, for a device on which they are not measured."""

    def bind(self, runtime: ExecutionContext) -> BoundModel: ...


class VisionTower(Protocol):
    """Encodes images into the features that replace their placeholder tokens' embeddings."""

    info: VisionInfo
    image_processor: ImageProcessor  # the base model's
    target_modules: list[TargetModule]
    levels: int  # of features; each further one is added after one more decoder layer
    max_bidirectional_span: int  # an image's tokens if they attend to each other, or else 0

    def process(self, image: "Image", image_processor: ImageProcessor) -> ProcessedImage:
        """Makes the tower's inputs, with the base model's image processor or an adapter's."""

    def encode(self, image: ProcessedImage, patches: Mapping[int, Patch]) -> Tensor:
        """Returns a row for each token, with its levels side by side. It is not thread-safe."""
