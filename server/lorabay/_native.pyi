from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from lorabay.ops import (
    Activation,
    AttentionConfig,
    FusedExperts,
    LinearAttentionConfig,
    Norm,
    TokenChunk,
)
from lorabay.ops.cpu.arguments import Panels
from lorabay.shard.sampling.host import _SampleRequest

_Array = NDArray[Any]
_ResidualAdd = tuple[_Array, _Array | None]

def serve(python: str, arguments: Sequence[str]) -> int: ...
def check_vocabulary(base: bytes, adapter: bytes) -> str | None: ...
def try_grammar(grammar: bytes) -> str: ...
def render_chat(task: bytes) -> str: ...
def merge_strategies() -> list[str]: ...
def validate_merge(
    count: int,
    weights: Sequence[float],
    strategy: str,
    density: float | None,
    majority_sign_method: str,
) -> dict[str, Any]: ...
def pack_base_matrix(weights: _Array, dtype: str, out: _Array) -> None: ...
def blake3_digest(bytes: _Array) -> bytes: ...
def adapter_matrix_scale(weights: _Array, dtype: str) -> float: ...
def pack_adapter_matrix(
    weights: _Array, dtype: str, scale: float, in_panels: bool, out: _Array
) -> None: ...
def quantize(
    weights: _Array, dtype: str, bits: int, threads: int, codes: _Array, scales: _Array
) -> None: ...
def instruction_sets() -> list[str]: ...
def kv_block_shape(head_dim: int, is_fixed_point: bool) -> tuple[int, int]: ...

class Cpu:
    threads: int
    parallel_seconds: float
    def __init__(
        self, instruction_set: str, threads: int | None = None, rank: int = 0, shards: int = 1
    ) -> None: ...
    def sample(
        self, logits: _Array, requests: Sequence[_SampleRequest]
    ) -> list[tuple[int, float, int, list[tuple[int, float]], bytes] | None]: ...
    def stream(self, memory: _Array) -> None: ...
    def spin(self, rounds: int) -> int: ...

class Program:
    def __init__(
        self, is_fixed_point: bool, pool_memory: _Array, adapter_table: _Array
    ) -> None: ...
    def embed(
        self,
        weight: Panels,
        by_position: bool,
        aliases: _Array | None,
        scale: float,
        module_index: int,
        out: _Array,
    ) -> None: ...
    def add(self, x: _ResidualAdd, out: _Array) -> None: ...
    def scale(self, x: _Array, factor: float) -> None: ...
    def cap(self, x: _Array, limit: float) -> None: ...
    def select(self, x: _Array, columns: _Array, out: _Array) -> None: ...
    def norm_groups(
        self, x: _Array, columns: tuple[int, int], norm: Norm, weight: _Array, bias: _Array | None
    ) -> None: ...
    def norm(
        self, x: _ResidualAdd, norm: Norm, weight: _Array, bias: _Array | None, out: _Array
    ) -> None: ...
    def linear(
        self,
        x: _Array,
        weight: Sequence[Panels],
        bias: _Array | None,
        slices: Sequence[tuple[int, int, int]],
        activate: tuple[Activation, _Array] | None,
        out: _Array,
    ) -> None: ...
    def activate(self, x: _Array, activation: Activation, out: _Array) -> None: ...
    def gate(self, x: _Array, gates: _Array, activation: Activation) -> None: ...
    def attention(
        self,
        qkv: _Array,
        config: AttentionConfig,
        sinks_and_rotary: Sequence[_Array | None],
        cache: tuple[_Array, int],
        stores: bool,
        out: _Array | None,
    ) -> None: ...
    def linear_attention(
        self,
        config: LinearAttentionConfig,
        cache_group: int,
        arrays: Sequence[_Array],
        optional_arrays: Sequence[_Array | None],
    ) -> None: ...
    def experts(
        self,
        inputs: Sequence[_Array],
        experts: FusedExperts,
        weights: Sequence[Sequence[Panels]],
        vectors: Sequence[_Array | None],
        intermediates: Sequence[_Array],
        out: _Array,
    ) -> None: ...
    def place(self, cpu: Cpu) -> None: ...
    def run(self, cpu: Cpu, chunks: Sequence[TokenChunk]) -> None: ...
