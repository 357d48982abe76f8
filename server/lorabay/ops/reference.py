"""The ops in plain PyTorch: slow, and the oracle for the other back ends."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from lorabay.ops import Activation, Direct, Forward, Heads, Norm, Part, Program, Span, positions_of
from lorabay.ops.matrix import Format, Matrix
from lorabay.ops.patch import Patch

BLOCK_SIZE = 64


@dataclass
class ReferenceBackend:
    format: Format
    name: str = "reference"
    threads: int = 1
    head_rows: int = 64
    position_bytes: int = 0

    def kv_block_shape(self, heads: Heads) -> tuple[int, int]:
        return BLOCK_SIZE, BLOCK_SIZE * 2 * heads.num_kv_heads * heads.head_dim

    def capture(
        self,
        forward: Forward[Tensor],
        max_rows: int,
        arena: Tensor,
        table: Tensor,
        longest: int = 0,
    ) -> Program:
        return lambda spans: forward(_Step(spans, arena, table, self.format))

    def direct(self, max_rows: int, arena: Tensor, table: Tensor, longest: int = 0) -> Direct:
        return lambda spans: _Step(spans, arena, table, self.format)


@dataclass
class _Step:
    spans: Sequence[Span]
    arena: Tensor
    table: Tensor
    format: Format

    @property
    def dtype(self) -> torch.dtype:
        return self.format.dtype

    @property
    def _rows(self) -> int:
        return sum(len(span.tokens) for span in self.spans)

    def input(self, rows: Tensor) -> Tensor:
        return rows

    def embed(self, weight: Matrix, site: int, by_position: bool, scale: float) -> Tensor:
        out = []
        for span in self.spans:
            patch = self._patch(span, site, None) or Patch(weight.inputs)
            own_ids = [] if patch.row_ids is None else patch.row_ids.tolist()
            for position, token in enumerate(span.tokens, span.start):
                index = position if by_position else token
                if patch.rows is not None and index in own_ids:
                    y = patch.rows[own_ids.index(index)].float()
                else:
                    y = weight.dense(index, index + 1)[0].float()
                if patch.a is not None and patch.b is not None:
                    y = y + patch.scale * patch.b.float() @ patch.a[index].float()
                out.append(y if patch.gain is None else y * patch.gain)
        return torch.stack(out) * scale

    def add(self, residual: Tensor, hidden_states: Tensor | None) -> Tensor:
        if hidden_states is not None:
            residual += hidden_states
        return residual.to(self.dtype, copy=True)

    def add_norm(self, residual: Tensor, hidden_states: Tensor | None, norm: Norm) -> Tensor:
        self.add(residual, hidden_states)
        rows = [self._normalise(span, rows, norm) for span, rows in self._split(residual)]
        return torch.cat(rows).to(self.dtype)

    def norm_groups(self, x: Tensor, start: int, end: int, norm: Norm) -> None:
        for span, rows in self._split(x):
            groups = rows[:, start:end].unflatten(1, (-1, len(norm.weight)))
            groups.copy_(self._normalise(span, groups.float(), norm))

    def linear(
        self,
        x: Tensor,
        weight: Matrix,
        bias: Tensor | None,
        parts: Sequence[Part],
        width: int | None,
    ) -> Tensor:
        width = width or weight.outputs
        matrix = weight.dense().float()
        out = []
        for span, rows in self._split(x.float()):
            base = functional.pad(rows @ matrix.T, (0, width - weight.outputs))
            for site, start, end in parts:
                patch = self._patch(span, site, weight.inputs) or Patch(end - start)
                y = base[:, start : start + patch.outputs]
                if patch.row_ids is not None and patch.rows is not None:
                    y[:, patch.row_ids] = rows @ patch.rows.float().T
                if patch.a is not None and patch.b is not None:
                    shrunk = (rows @ patch.a.float().T * patch.scale).to(self.dtype)
                    y += shrunk.float() @ patch.b.float().T
                if patch.gain is not None:
                    y *= patch.gain
                if patch.bias is not None:
                    y += patch.bias
                elif bias is not None:
                    y += bias[start:end]
            out.append(base)
        return torch.cat(out)

    def activate(self, x: Tensor, function: Activation, gated: bool) -> Tensor:
        x, factors = x.float().chunk(2, dim=1) if gated else (x.float(), torch.ones(()))
        y = functional.silu(x) if function == "silu" else functional.gelu(x, approximate="tanh")
        return (y * factors).to(self.dtype)

    def attention(self, qkv: Tensor, heads: Heads, cache: Tensor) -> Tensor:
        tokens = cache.view(-1, 2, heads.num_kv_heads, heads.head_dim)
        out = []
        for span, rows in self._split(qkv.float()):
            positions = torch.arange(span.start + len(rows))
            slot_mapping = torch.tensor(span.blocks)[positions // BLOCK_SIZE] * BLOCK_SIZE
            slot_mapping += positions % BLOCK_SIZE
            new = positions[span.start :]
            counts = [heads.num_heads, heads.num_kv_heads, heads.num_kv_heads]
            q, k, v = torch.split(rows.view(len(rows), -1, heads.head_dim), counts, dim=1)
            if heads.rotary is not None:
                q, k = _rotate(q, heads.rotary[new]), _rotate(k, heads.rotary[new])
            tokens[slot_mapping[new]] = torch.stack([k, v], dim=1).to(self.dtype)
            stored = (
                tokens[slot_mapping]
                .float()
                .repeat_interleave(heads.num_heads // heads.num_kv_heads, dim=2)
            )
            keys, values = stored.permute(1, 2, 0, 3)
            scores = q.to(self.dtype).float().transpose(0, 1) @ keys.mT * heads.scale
            if heads.cap:
                self.cap(scores, heads.cap)
            age = new[:, None] - positions
            scores.masked_fill_((age < 0) | (age >= (heads.window or len(positions))), -torch.inf)
            out.append((scores.softmax(dim=-1) @ values).transpose(0, 1).flatten(1))
        return torch.cat(out).to(self.dtype)

    def scale(self, x: Tensor, factor: float) -> None:
        x.mul_(factor)

    def cap(self, x: Tensor, limit: float) -> None:
        x.div_(limit).tanh_().mul_(limit)

    def positions(self) -> Tensor:
        return positions_of(self.spans)

    def empty(self, columns: int) -> Tensor:
        return torch.empty(self._rows, columns)

    def eager(self, function: Callable[..., object], *activations: Tensor) -> None:
        function(*(x[: self._rows] for x in activations))

    def _normalise(self, span: Span, x: Tensor, norm: Norm) -> Tensor:
        patch = self._patch(span, norm.site, None) or Patch(len(norm.weight))
        gain = norm.weight if patch.gain is None else patch.gain
        if norm.kind == "rms":
            return functional.rms_norm(x, gain.shape, gain, norm.epsilon)
        shift = norm.bias if patch.bias is None else patch.bias
        return functional.layer_norm(x, gain.shape, gain, shift, norm.epsilon)

    def _split(self, x: Tensor) -> Iterator[tuple[Span, Tensor]]:
        counts = [len(span.tokens) for span in self.spans]
        return zip(self.spans, torch.split(x[: sum(counts)], counts), strict=True)

    def _patch(self, span: Span, site: int, inputs: int | None) -> Patch | None:
        if span.slot is None or not self.table[span.slot, site, 0]:
            return None
        return Patch.read(self.table[span.slot, site].tolist(), self.arena, self.format, inputs)


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles[:, None].chunk(2, dim=-1)
    low, high = x[..., : angles.shape[1]].chunk(2, dim=-1)
    rest = x[..., angles.shape[1] :]
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)
