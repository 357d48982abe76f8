"""Runs single ops at once, for a forward pass that cannot be recorded."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lorabay import _native
from lorabay.ops import (
    Activation,
    AttentionConfig,
    FusedExperts,
    LayerCache,
    LinearAttentionConfig,
    OutputSlice,
    TokenChunk,
    count_tokens,
)
from lorabay.ops.cpu.arguments import (
    Panels,
    ProgramFactory,
    expert_widths,
    optional_array,
    panels_of,
    record_attention,
    record_experts,
    record_linear_attention,
)
from lorabay.ops.matrix import Matrix
from lorabay.utils.memory import as_array


class PanelCache:
    """Keeps each matrix's `panels_of`, which would be much of the time of a small op."""

    def __init__(self) -> None:
        self._by_id: dict[int, tuple[Matrix, list[Panels]]] = {}  # the matrix keeps its id in use

    def get(self, weight: Matrix) -> list[Panels]:
        if id(weight) not in self._by_id:
            self._by_id[id(weight)] = weight, panels_of(weight)
        return self._by_id[id(weight)][1]


class EagerOps:
    """Implements `WeightOps` for one batch, by running each op at once as a one-op program."""

    def __init__(
        self,
        new_program: ProgramFactory,
        cpu: _native.Cpu,
        panel_cache: PanelCache,
        chunks: Sequence[TokenChunk],
    ) -> None:
        self._new_program = new_program
        self._cpu = cpu
        self._panel_cache = panel_cache
        self._chunks = chunks
        self._num_tokens = count_tokens(chunks)

    def embed(
        self,
        weight: Matrix,
        module_index: int,
        by_position: bool,
        scale: float,
        aliases: Tensor | None,
    ) -> Tensor:
        out = torch.empty(self._num_tokens, weight.inputs)
        [panels] = panels_of(weight)
        program = self._new_program()
        program.embed(
            panels, by_position, optional_array(aliases), scale, module_index, as_array(out)
        )
        program.run(self._cpu, self._chunks)
        return out

    def linear(
        self,
        x: Tensor,
        weight: Matrix,
        bias: Tensor | None,
        slices: Sequence[OutputSlice],
        width: int | None,
    ) -> Tensor:
        if width:
            out = torch.zeros(self._num_tokens, width)
        else:
            out = torch.empty(self._num_tokens, weight.outputs)
        program = self._new_program()
        program.linear(
            as_array(x.float()),
            self._panel_cache.get(weight),
            optional_array(bias),
            slices,
            None,
            as_array(out),
        )
        program.run(self._cpu, self._chunks)
        return out

    def attention(self, qkv: Tensor, config: AttentionConfig, cache: LayerCache) -> Tensor:
        out = torch.empty(self._num_tokens, config.num_heads * config.head_dim)
        program = self._new_program()
        record_attention(program, as_array(qkv.float()), config, cache, as_array(out))
        program.run(self._cpu, self._chunks)
        return out

    def linear_attention(
        self, qkv: Tensor, gates: Tensor, config: LinearAttentionConfig, cache: LayerCache
    ) -> Tensor:
        out = torch.empty(self._num_tokens, config.num_v_heads * config.head_v_dim)
        program = self._new_program()
        record_linear_attention(
            program, as_array(qkv.float()), as_array(gates.float()), config, cache, as_array(out)
        )
        program.run(self._cpu, self._chunks)
        return out

    def experts(self, x: Tensor, router_logits: Tensor, experts: FusedExperts) -> Tensor:
        out = torch.empty(self._num_tokens, x.shape[1])
        num_copies = self._num_tokens * experts.top_k
        buffers = [as_array(torch.empty(num_copies, width)) for width in expert_widths(experts)]
        inputs = (as_array(x.float()), as_array(router_logits.float()))
        program = self._new_program()
        record_experts(program, inputs, experts, buffers, as_array(out))
        program.run(self._cpu, self._chunks)
        return out

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        out = torch.empty(self._num_tokens, x.shape[1] // (2 if gated else 1))
        program = self._new_program()
        program.activate(as_array(x.float()), activation, as_array(out))
        program.run(self._cpu, self._chunks)
        return out
