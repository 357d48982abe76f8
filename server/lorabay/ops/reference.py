"""The ops in plain PyTorch: slow, and the oracle for the other back ends."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from lorabay.ops import Activation, Heads, Ops, Part, Program, Span
from lorabay.ops.panels import Panels
from lorabay.ops.patch import Patch

BLOCK_SIZE = 64


@dataclass
class ReferenceBackend:
    dtype: torch.dtype
    name: str = "reference"
    threads: int = 1

    def kv_block_shape(self, heads: Heads) -> tuple[int, int]:
        return BLOCK_SIZE, BLOCK_SIZE * 2 * heads.keys * heads.size

    def capture(
        self, forward: Callable[[Ops], Tensor], max_rows: int, arena: Tensor, table: Tensor
    ) -> Program:
        return lambda spans: forward(_Step(spans, arena, table, self.dtype))


@dataclass
class _Step:
    spans: Sequence[Span]
    arena: Tensor
    table: Tensor
    dtype: torch.dtype

    def embed(self, weight: Panels, site: int, by_position: bool) -> Tensor:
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
        return torch.stack(out)

    def add(self, total: Tensor, term: Tensor) -> Tensor:
        return total.add_(term)

    def norm(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, site: int
    ) -> Tensor:
        out = []
        for span, rows in self._split(x):
            patch = self._patch(span, site, None) or Patch(len(weight))
            gain = weight if patch.gain is None else patch.gain
            if bias is None:
                out.append(functional.rms_norm(rows, gain.shape, gain, epsilon))
            else:
                shift = bias if patch.bias is None else patch.bias
                out.append(functional.layer_norm(rows, gain.shape, gain, shift, epsilon))
        return torch.cat(out).to(self.dtype)

    def linear(
        self, x: Tensor, weight: Panels, bias: Tensor | None, parts: Sequence[Part], width: int
    ) -> Tensor:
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
        x, factors = x.chunk(2, dim=1) if gated else (x, torch.ones(()))
        y = functional.silu(x) if function == "silu" else functional.gelu(x, approximate="tanh")
        return (y * factors).to(self.dtype)

    def attention(self, qkv: Tensor, heads: Heads, cache: Tensor) -> Tensor:
        tokens = cache.view(-1, 2, heads.keys, heads.size)
        out = []
        for span, rows in self._split(qkv):
            positions = torch.arange(span.start + len(rows))
            places = torch.tensor(span.blocks)[positions // BLOCK_SIZE] * BLOCK_SIZE
            places += positions % BLOCK_SIZE
            new = positions[span.start :]
            counts = [heads.queries, heads.keys, heads.keys]
            q, k, v = torch.split(rows.view(len(rows), -1, heads.size), counts, dim=1)
            if heads.rotary is not None:
                q, k = _rotate(q, heads.rotary[new]), _rotate(k, heads.rotary[new])
            tokens[places[new]] = torch.stack([k, v], dim=1).to(self.dtype)
            keys, values = tokens[places].float().permute(1, 2, 0, 3)
            mixed = functional.scaled_dot_product_attention(
                q.to(self.dtype).float().transpose(0, 1),
                keys,
                values,
                attn_mask=positions <= new[:, None],
                scale=heads.scale,
                enable_gqa=True,
            )
            out.append(mixed.transpose(0, 1).flatten(1))
        return torch.cat(out).to(self.dtype)

    def _split(self, x: Tensor) -> Iterator[tuple[Span, Tensor]]:
        counts = [len(span.tokens) for span in self.spans]
        return zip(self.spans, torch.split(x[: sum(counts)], counts), strict=True)

    def _patch(self, span: Span, site: int, inputs: int | None) -> Patch | None:
        if span.slot is None or not self.table[span.slot, site, 0]:
            return None
        return Patch.read(self.table[span.slot, site].tolist(), self.arena, self.dtype, inputs)


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles[:, None].chunk(2, dim=-1)
    low, high = x.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
