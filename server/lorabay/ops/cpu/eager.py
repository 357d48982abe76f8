"""Runs single ops at once, for a forward pass that cannot be recorded."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lorabay import _native
from lorabay.ops import (
    Activation,
    AttentionConfig,
    LayerCache,
    OutputSlice,
    TokenChunk,
    count_tokens,
)
from lorabay.ops.cpu.arguments import ProgramFactory, optional_array, panels_of, record_attention
from lorabay.ops.matrix import Matrix
from lorabay.utils.memory import as_array


class EagerOps:
    """Implements `WeightOps` for one batch, by running each op at once as a one-op program."""

    def __init__(
        self,
        new_program: ProgramFactory,
        cpu: _native.Cpu,
        chunks: Sequence[TokenChunk],
    ) -> None:
        self._new_program = new_program
        self._cpu = cpu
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
            panels_of(weight),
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

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        out = torch.empty(self._num_tokens, x.shape[1] // (2 if gated else 1))
        program = self._new_program()
        program.activate(as_array(x.float()), activation, as_array(out))
        program.run(self._cpu, self._chunks)
        return out
