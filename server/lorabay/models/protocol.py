"""What a shard needs of a model, whatever implements it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from lorabay.models.cache import CacheSpec, PrivateCache
from lorabay.models.images import PlacedImage
from lorabay.models.sites import Sites
from lorabay.ops import Backend, Span

# Takes some of a step's tokens, by their numbers in it, and the slots of their adapters. Gives the
# logits that follow them, in float32. Each call may overwrite the last result.
Head = Callable[[Sequence[int], Sequence[int | None]], Tensor]


@dataclass(slots=True)
class Chunk(Span):
    wanted: int  # the head will be asked for none but that many of its last tokens
    cache: PrivateCache
    images: Sequence[PlacedImage] = ()  # all of its request's
    pair_start: int | None = None  # the position from which tokens are of the second type


class Pass(NamedTuple):
    head: Head
    hidden_states: Tensor | None  # the last, of all tokens. The next pass may overwrite them


@dataclass(frozen=True, kw_only=True)
class Runtime:
    """What a model runs on, once the memory is divided."""

    backend: Backend
    arena: Tensor
    table: Tensor
    block_counts: Sequence[int]  # for each of the model's `cache_groups`
    max_rows: int  # the tokens of a step
    longest: int  # the tokens of a request


class Runner(Protocol):
    """A model with its caches."""

    head_rows: int  # the most tokens in one call of the head

    def widen(self, vocabulary_size: int) -> None:
        """From now on the head gives at least that many logits."""

    def copy_block(self, group: int, source: int, target: int) -> None:
        """After the steps so far, and before the next."""

    def forward(self, chunks: Sequence[Chunk]) -> Pass: ...


class Model(Protocol):
    @property
    def sites(self) -> Sites: ...

    @property
    def context_length(self) -> int: ...

    @property
    def short_context(self) -> int | None:
        """LongRoPE's trained length. All spans of a longer sequence have it as `rotary_shift`."""

    @property
    def longest_unit(self) -> int:
        """The most tokens that see each other, and so must be in one step."""

    @property
    def cache_specs(self) -> Sequence[CacheSpec]:
        """One for each layer that has a cache."""

    @property
    def position_bytes(self) -> int:
        """What each token of the longest request costs, besides its cache."""

    def activation_bytes(self, rows: int, head_rows: int) -> int:
        """An estimate, for a device on which they are not measured."""

    def bind(self, runtime: Runtime) -> Runner: ...
