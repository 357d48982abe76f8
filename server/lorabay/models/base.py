"""The interface between a shard and a model, whether that is native or run by transformers.

A `Model` has the weights, the target modules and a cache specification for each layer. Once memory
has been divided, `bind` gives it caches. The result is a `BoundModel`, which has a forward pass
and an LM head.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

from torch import Tensor

from lorabay.layers.context import ExecutionContext
from lorabay.layers.kv_cache import KVCacheSpec, PerRequestCache
from lorabay.layers.target_modules import TargetModule, TargetModules
from lorabay.multimodal.image_processor import ImageProcessor
from lorabay.multimodal.inputs import ImageInput, ProcessedImage
from lorabay.ops import Backend, TokenChunk
from lorabay.proto.shard_pb2 import VisionInfo

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(slots=True)
class RequestChunk(TokenChunk):
    """The tokens of one request in a step. A model reads it, and writes only to its `cache`."""

    num_logits: int  # logits may be asked for after this many of its last tokens
    cache: PerRequestCache
    images: Sequence[ImageInput] = ()  # all images of the request
    pair_start: int | None = None  # the position from which tokens have the second token type


class ForwardOutput(NamedTuple):
    """The result of a forward pass, which has a row for each token of each chunk."""

    # The last layer's, if any are read. Unread tokens have none. The next pass overwrites them.
    hidden_states: Tensor | None
    # By row, from a model whose forward pass cannot stop before its LM head.
    logits: Mapping[int, Tensor] = {}
    # Why a request cannot continue, by the index of its chunk.
    errors: Mapping[int, str] = {}


class BoundModel(Protocol):
    """A model with its caches, ready to run steps."""

    max_logits_rows: int  # the most rows in one call of `compute_logits`

    def forward(self, chunks: Sequence[RequestChunk]) -> ForwardOutput:
        """Runs the model on a step's tokens, and adds them to the caches."""

    def compute_logits(
        self, output: ForwardOutput, rows: Sequence[int], chunks: Sequence[RequestChunk]
    ) -> Tensor:
        """Returns the float32 logits after some rows. `chunks` has the chunk of each row.

        Each call may overwrite the last result.
        """

    def grow_vocabulary(self, vocab_size: int) -> None:
        """Makes the logits at least this wide, for an adapter that adds tokens."""

    def copy_block(self, group: int, source: int, target: int) -> None:
        """Copies a cache block, after the steps launched so far and before the next."""


class Model(Protocol):
    """A loaded model that has no caches yet."""

    @property
    def target_modules(self) -> TargetModules: ...

    @property
    def weight_bytes(self) -> int: ...

    @property
    def context_length(self) -> int: ...

    @property
    def longrope_threshold(self) -> int | None:
        """LongRoPE's trained length. All chunks of a longer request have it as `rotary_shift`."""

    @property
    def max_bidirectional_span(self) -> int:
        """The most tokens that attend to each other, and so must be in one step."""

    @property
    def cache_specs(self) -> Sequence[KVCacheSpec]:
        """The specification of each layer that has a cache."""

    @property
    def bytes_per_position(self) -> int:
        """The memory that each position of the longest request takes outside the KV cache."""

    def activation_bytes(self, max_num_tokens: int, max_logits_rows: int) -> int:
        """Estimates the memory of a step's activations, for when it is not measured."""

    def bind(self, context: ExecutionContext) -> BoundModel:
        """Allocates the caches, and prepares the forward pass for the backend."""


@dataclass(frozen=True)
class TowerAdapter:
    """A packed adapter that changes the vision tower."""

    memory: Tensor  # its bytes, in host memory
    entries: Tensor  # [target modules, TABLE_FIELDS]: its row of an adapter table over `memory`


class VisionTower(Protocol):
    """Encodes images into the features that replace their placeholder tokens' embeddings."""

    info: VisionInfo
    image_processor: ImageProcessor  # the base model's
    target_modules: list[TargetModule]
    module_prefixes: tuple[str, ...]  # how the canonical names of those modules begin
    weight_bytes: int
    levels: int  # of features: level 0 replaces the embeddings, and level n is added after layer n
    max_bidirectional_span: int  # an image's tokens if they attend to each other, or else 0

    def process(self, image: "Image", image_processor: ImageProcessor) -> ProcessedImage:
        """Makes the tower's inputs, with the base model's image processor or an adapter's."""

    def encode(
        self, image: ProcessedImage, adapter: TowerAdapter | None, backend: Backend
    ) -> Tensor:
        """Returns a row for each token, with its levels side by side. It is not thread-safe."""
