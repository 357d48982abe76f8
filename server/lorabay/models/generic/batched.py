"""transformers' module as a `Model` whose requests share a pass.

The back end's ops do its attention, and its aligned layers with each row's adapter. Experts and
their routers stay with PyTorch."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from lorabay.memory import Region
from lorabay.models.cache import PagedSpec
from lorabay.models.generic.adapted import Adapted, embedding_scale, matrix
from lorabay.models.generic.packing import CannotPack, packed_pass
from lorabay.models.generic.runner import EagerRunner, pass_bytes
from lorabay.models.paged import allocate_caches, copy_block
from lorabay.models.protocol import Chunk, Runner, Runtime
from lorabay.models.sites import Site, Sites
from lorabay.ops import Heads, Part, Span, WeightOps
from lorabay.ops.matrix import LANES, Format, Matrix, lay_out


@dataclass(frozen=True)
class Batched:
    module: Any
    sites: Sites
    context_length: int
    cache_specs: list[PagedSpec]
    weights: dict[int, Matrix]  # of the sites that the back end runs
    mixable: set[int]  # the others whose rows may each have another adapter
    position_bytes: int = 0
    short_context: int | None = None
    longest_unit: int = 0

    def activation_bytes(self, rows: int, head_rows: int) -> int:
        return pass_bytes(self.sites, rows, rows, head_rows)

    def bind(self, runtime: Runtime) -> Runner:
        return _Runner(self, runtime)


def take_weights(
    module: Any, sites: Sites, aligned: list[Site], format: Format
) -> tuple[Sites, dict[int, Matrix]]:
    """Moves them out of the module, into the back end's format."""
    layers = {site.index: module.get_submodule(site.name) for site in aligned}
    layers = {i: layer for i, layer in layers.items() if layer.weight.dtype == format.dtype}
    ends = {sites.tokens.index, sites.head.index}
    if sites.is_tied and not ends <= layers.keys():
        layers = {index: layer for index, layer in layers.items() if index not in ends}
    region, weights, by_index = Region(format.device), dict[int, Matrix](), list(sites)
    for index, layer in layers.items():
        twins = ends & weights.keys() if sites.is_tied and index in ends else set()
        weights[index] = weights[twins.pop()] if twins else lay_out([matrix(layer)], format, region)
        by_index[index] = replace(sites[index], weight=partial(_on_host, weights[index]))
        # Its dtype and shape may still be asked for. Any other use must not pass unnoticed.
        blank = layer.weight.new_full((), torch.nan).expand_as(layer.weight)
        layer.weight = nn.Parameter(blank, requires_grad=False)
    tokens, head = by_index[sites.tokens.index], by_index[sites.head.index]
    return replace(sites, by_index=by_index, tokens=tokens, head=head), weights


def _on_host(weight: Matrix) -> Tensor:
    return weight.dense().to("cpu", copy=True)


class _Runner(EagerRunner):
    _body: WeightOps[Tensor]  # of the pass that is running
    _head: WeightOps[Tensor]

    def __init__(self, model: Batched, runtime: Runtime) -> None:
        super().__init__(model.sites, runtime)
        self._model, self._table, backend = model, runtime.table, runtime.backend
        self._dtype, self._caches = (
            backend.format.dtype,
            allocate_caches(model.cache_specs, runtime),
        )
        self._body_ops = backend.direct(
            runtime.max_rows, runtime.arena, runtime.table, runtime.longest
        )
        self._head_ops = backend.direct(runtime.max_rows, runtime.arena, runtime.table)
        others = [site for site in model.sites if site.index not in model.weights]
        self._adapted = Adapted(model.module, others, runtime)
        apart = [site.index for site in others if site.index not in model.mixable]
        self._apart = torch.tensor(apart, dtype=torch.int64)
        for index, weight in model.weights.items():
            layer = model.module.get_submodule((site := model.sites[index]).name)
            if site.kind == "embedding":
                layer.forward = partial(self._embed, site, weight, embedding_scale(layer))
            else:
                bias = None if site.bias is None else site.bias.to(self._device)
                layer.forward = partial(self._linear, site, weight, bias)
        # PyTorch's threads would compete with the kernels', so it gets some only if it has much of
        # the work, as with experts.
        left = sum(p.numel() for p in model.module.parameters() if any(p.stride()))
        taken = sum(weight.outputs * weight.inputs for weight in model.weights.values())
        torch.set_num_threads(backend.threads if left > taken else 1)

    def copy_block(self, group: int, source: int, target: int) -> None:
        copy_block(self._caches, group, source, target)

    def _passes(self, chunks: Sequence[Chunk]) -> list[list[Chunk]]:
        """An adapter that changes a layer which is not aligned gets a pass of its own."""
        slots = sorted({chunk.slot for chunk in chunks if chunk.slot is not None})
        is_apart = self._table[slots, :, 0].cpu()[:, self._apart].any(dim=1).tolist()
        apart = {slot for slot, verdict in zip(slots, is_apart, strict=True) if verdict}
        passes: dict[int | None, list[Chunk]] = defaultdict(list)
        for chunk in chunks:
            passes[chunk.slot if chunk.slot in apart else None].append(chunk)
        return list(passes.values())

    def _run(self, chunks: Sequence[Chunk]) -> Tensor:
        wanted, spans, end = list[int](), list[Span](), 0
        for chunk in chunks:
            end += len(chunk.tokens)
            wanted += range(end - chunk.wanted, end)
            spans += [Span([0], 0, chunk.slot, [])] * chunk.wanted
        # A pass cannot end before the head, which gets one row if none is wanted.
        self._body, self._head = (
            self._body_ops(chunks),
            self._head_ops(spans or [Span([0], 0, None, [])]),
        )
        self._chunks, self._rows, self._head_rows = chunks, end, len(wanted) or 1
        layers = zip(self._model.cache_specs, self._caches, strict=True)

        def attend(qkv: Tensor, heads: Heads) -> Tensor:
            spec, cache = next(layers)
            if heads != spec.heads or len(qkv) != end:
                raise CannotPack("its attention is not what it was at the start")
            return self._body.attention(qkv, heads, cache)

        with self._adapted.by(chunks):
            return packed_pass(self._model.module, chunks, wanted or [0], attend)[: len(wanted)]

    def _embed(self, site: Site, weight: Matrix, scale: Any, ids: Tensor) -> Tensor:
        # A model may embed other ids than it was given, as Gemma 4 does for an image's.
        given = iter(ids.flatten().tolist())
        chunks = [replace(c, tokens=list(islice(given, len(c.tokens)))) for c in self._chunks]
        if any(new.tokens != old.tokens for new, old in zip(chunks, self._chunks, strict=True)):
            self._chunks, self._body = chunks, self._body_ops(chunks)
        y = self._body.embed(weight, site.index, False, 1.0, None).to(self._dtype)
        return y.view(*ids.shape, weight.inputs).mul_(scale)

    def _linear(self, site: Site, weight: Matrix, bias: Tensor | None, x: Tensor) -> Tensor:
        ops, count, width = self._body, self._rows, None
        if site is self._model.sites.head:
            ops, count = self._head, self._head_rows
            width = -(-self._width // LANES) * LANES if self._width > weight.outputs else None
        rows = x.reshape(count, weight.inputs).to(self._dtype).contiguous()
        y = ops.linear(rows, weight, bias, [Part(site.index, 0, weight.outputs)], width)
        return y.view(*x.shape[:-1], -1).to(x.dtype)
