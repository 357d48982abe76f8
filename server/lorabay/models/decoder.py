"""A native model: the forward pass that all families share, and its binding to a backend.

A family builds a `Decoder` from shared layers, each of which owns its residual connections. The
pass is written against the `Ops` interface, so that a backend can record it once and replay it.
Activations are therefore opaque, and arithmetic that has no op goes through `ops.eager`.

The residual stream stays in float32.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lorabay.layers.attention import TokenMixer
from lorabay.layers.context import ExecutionContext
from lorabay.layers.decoder_layers import DecoderLayer
from lorabay.layers.embedding import Embedding
from lorabay.layers.kv_cache import AttentionSpec, RecurrentStateSpec, allocate_caches, copy_block
from lorabay.layers.linear import Linear
from lorabay.layers.mlp import FeedForward
from lorabay.layers.rotary import RotaryEmbedding
from lorabay.layers.target_modules import TargetModules
from lorabay.models.base import BoundModel, ForwardOutput, RequestChunk, VisionTower
from lorabay.models.input_embeddings import InputEmbeddings
from lorabay.ops import CapturedForward, ForwardFn, LayerCache, Norm, Ops, T, TokenChunk
from lorabay.ops.panels import LANES
from lorabay.pooling.task import PoolerSpec
from lorabay.utils.memory import TensorAllocator, copy_to_device


@dataclass(frozen=True, kw_only=True)
class Decoder:
    """A stack of layers. An encoder is one too, with bidirectional attention and no LM head."""

    embed_tokens: Embedding
    embed_positions: Embedding | None = None
    input_embeddings: Callable[[ExecutionContext, Sequence[LayerCache]], InputEmbeddings] = (
        lambda *_: InputEmbeddings()
    )
    layers: Sequence[DecoderLayer]
    norm: Norm
    lm_head: Linear | None
    pooler: PoolerSpec | None = None  # only an encoder has one
    tower: VisionTower | None = None
    target_modules: TargetModules
    context_length: int
    logit_scale: float = 1.0
    logit_cap: float | None = None
    weight_bytes: int = 0

    def forward(
        self, ops: Ops[T], caches: Sequence[LayerCache], input_embeddings: InputEmbeddings
    ) -> T:
        """Runs everything but the LM head, which only some tokens need."""
        residual = self.embed_tokens(ops)
        input_embeddings(ops, residual, 0)
        hidden_states = self.embed_positions(ops) if self.embed_positions else None
        for index, (layer, cache) in enumerate(zip(self.layers, caches, strict=True)):
            hidden_states = layer(ops, residual, hidden_states, cache)
            input_embeddings(ops, residual, index + 1)
        return ops.add_norm(residual, hidden_states, self.norm)

    def logits(self, ops: Ops[T], hidden_states: T, width: int) -> T:
        """Applies the LM head. `width` leaves room for the tokens that adapters add."""
        assert self.lm_head
        logits = self.lm_head(ops, hidden_states, width)
        if self.logit_scale != 1:
            ops.scale(logits, self.logit_scale)
        if self.logit_cap:
            ops.cap(logits, self.logit_cap)
        return logits

    @property
    def cache_specs(self) -> list[AttentionSpec | RecurrentStateSpec]:
        return [layer.attention.cache_spec for layer in self.layers]

    @property
    def rotaries(self) -> set[RotaryEmbedding]:
        specs = [spec for spec in self.cache_specs if isinstance(spec, AttentionSpec)]
        return {spec.rotary for spec in specs if spec.rotary}

    @property
    def longrope_threshold(self) -> int | None:
        return next((rotary.longrope_threshold for rotary in self.rotaries), None)

    @property
    def max_bidirectional_span(self) -> int:
        if self.pooler:
            return self.context_length
        return self.tower.max_bidirectional_span if self.tower else 0

    @property
    def bytes_per_position(self) -> int:
        return sum(rotary.bytes_per_position for rotary in self.rotaries)

    def activation_bytes(self, max_num_tokens: int, max_logits_rows: int) -> int:
        vocab_size, hidden_size = self.target_modules.embed_tokens.shape
        # Layers of the same width share their buffers.
        columns = sum({sublayer.columns for sublayer in self._sublayers})
        elements = max_num_tokens * (2 * columns + 4 * hidden_size)
        if self.lm_head:
            elements += max_logits_rows * vocab_size
        return elements * torch.float32.itemsize

    @property
    def _sublayers(self) -> list[TokenMixer | FeedForward]:
        return [sublayer for layer in self.layers for sublayer in (layer.attention, layer.mlp)]

    def bind(self, context: ExecutionContext) -> BoundModel:
        return _BoundDecoder(self, context)


class _BoundDecoder:
    """Replays two captured passes: the layers on all tokens, and the LM head on some of them."""

    def __init__(self, model: Decoder, context: ExecutionContext) -> None:
        self._model = model
        self._context = context
        backend = context.backend
        lm_head = model.target_modules.lm_head
        # The columns of the hidden states that this shard's slice of the LM head takes.
        self._head_columns = slice(None)
        if lm_head.split:
            self._head_columns = lm_head.split.runs(model.embed_tokens.group.rank)[0]
        self._head_input = TensorAllocator(backend.format.device).zeros(
            (backend.max_logits_rows, lm_head.inputs_per_shard), backend.format.activation_dtype
        )
        caches = allocate_caches(model.cache_specs, context)
        input_embeddings = model.input_embeddings(context, caches)
        self._caches = caches
        self._input_embeddings = input_embeddings
        self._run_layers = self._capture(
            lambda ops: model.forward(ops, caches, input_embeddings),
            context.max_num_tokens,
            context.max_model_len,
        )
        self._logits_width = 0
        self.max_logits_rows = backend.max_logits_rows
        self.grow_vocabulary(model.target_modules.vocab_size)

    def forward(self, chunks: Sequence[RequestChunk]) -> ForwardOutput:
        chunks = self._input_embeddings.prepare(chunks)
        return ForwardOutput(self._run_layers(chunks))

    def compute_logits(
        self, output: ForwardOutput, rows: Sequence[int], chunks: Sequence[RequestChunk]
    ) -> Tensor:
        assert output.hidden_states is not None
        hidden_states = output.hidden_states[:, self._head_columns]
        indices = copy_to_device(torch.tensor(rows), hidden_states.device)
        torch.index_select(hidden_states, 0, indices, out=self._head_input[: len(rows)])
        # The head's pass sees each row as a chunk of one token, of which only the adapter matters.
        active_modules = {chunk.slot: chunk.active_modules for chunk in chunks}
        by_slot = {
            slot: TokenChunk([0], 0, slot, [], active_modules=modules)
            for slot, modules in active_modules.items()
        }
        return self._run_head([by_slot[chunk.slot] for chunk in chunks])

    def grow_vocabulary(self, vocab_size: int) -> None:
        """Captures a wider LM head. It takes fewer rows at a time, so it needs no more memory."""
        model = self._model
        if vocab_size <= self._logits_width or not model.lm_head:
            return
        head_input = self._head_input
        width = -(-vocab_size // LANES) * LANES
        max_elements = len(head_input) * model.target_modules.vocab_size
        self._logits_width = width
        self.max_logits_rows = max(max_elements // vocab_size, 1)
        self._run_head = self._capture(
            lambda ops: model.logits(ops, ops.input(head_input), width), self.max_logits_rows
        )

    def copy_block(self, group: int, source: int, target: int) -> None:
        copy_block(self._caches, group, source, target)

    def _capture(
        self, forward: ForwardFn[Any], max_rows: int, max_model_len: int = 0
    ) -> CapturedForward:
        context = self._context
        return context.backend.capture(
            forward, max_rows, context.pool_memory, context.adapter_table, max_model_len
        )
