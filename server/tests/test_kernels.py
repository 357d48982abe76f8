"""Each CPU kernel beside the PyTorch reference, on every instruction set of this processor."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lorabay import _native
from lorabay.ops import Heads, Part, Span
from lorabay.ops.cpu import CpuBackend
from lorabay.ops.panels import Panels
from lorabay.ops.patch import FIELDS, Patch
from lorabay.ops.reference import ReferenceBackend

quick = settings(max_examples=25, derandomize=True, deadline=None, database=None)
sizes = st.integers(1, 150)
# Of each span: its length, and its adapter. Slot 2 changes nothing.
batches = st.lists(
    st.tuples(st.sampled_from([1, 1, 2, 7, 60]), st.sampled_from([None, 0, 1, 2])),
    min_size=1,
    max_size=5,
)
chunks = st.sampled_from([1, 3, 62, 70])


class Bench:
    def __init__(self, instruction_set, dtype):
        self.dtype = dtype
        self.backends = [CpuBackend(dtype, instruction_set), ReferenceBackend(dtype)]

    def random(self, *shape):
        return (torch.randn(shape) / shape[-1] ** 0.5).to(self.dtype)

    def panels(self, outputs, inputs):
        out = torch.zeros(Panels.shape(outputs, inputs, self.dtype), dtype=self.dtype)
        return Panels.pack(self.random(outputs, inputs), out)

    def full_patch(self, outputs, a, row_length, row_count):
        """Of rank 3, with every tensor that a patch can have."""
        ids = torch.randperm(row_count)[: row_count // 3 + 1].sort().values
        vectors = {"gain": 1 + torch.randn(outputs) / 4, "bias": torch.randn(outputs)}
        rows = {"row_ids": ids, "rows": self.random(len(ids), row_length)}
        return Patch(outputs, 0.7, a, self.random(outputs, 3), **vectors, **rows)

    def compare(self, forward, spans, patches=None):
        """`patches` is by slot and site."""
        arena = torch.zeros(4 << 20, dtype=torch.uint8)
        table, offset = torch.zeros(3, 3, FIELDS, dtype=torch.int64), 64
        for place, patch in (patches or {}).items():
            table[place] = torch.tensor(patch.write(arena, offset, self.dtype))
            offset += patch.size(self.dtype)
        rows = sum(len(span.tokens) for span in spans)
        self.assert_close(*(b.capture(forward, rows, arena, table)(spans) for b in self.backends))

    def assert_close(self, actual, expected):
        # In bfloat16, a sum that differs in its last bit can round to the neighbouring value.
        tolerance = 2e-5 if self.dtype == torch.float32 else 2**-6
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


@pytest.fixture(scope="module", params=_native.instruction_sets())
def instruction_set(request):
    return request.param


@pytest.fixture(scope="module", params=[torch.float32, torch.bfloat16], ids=str)
def bench(request, instruction_set):
    return Bench(instruction_set, request.param)


def spans_of(batch, vocabulary=1):
    torch.manual_seed(len(batch))
    spans = [Span(torch.randint(vocabulary, (n,)).tolist(), 0, slot, []) for n, slot in batch]
    return spans, sum(count for count, _ in batch)


@quick
@given(batches, sizes, st.lists(sizes, min_size=1, max_size=3), sizes, st.booleans())
def test_linear(bench, batch, inputs, widths, rank, has_bias):
    spans, rows = spans_of(batch)
    x, weight = torch.randn(rows, inputs).to(bench.dtype), bench.panels(sum(widths), inputs)
    bias = torch.randn(sum(widths)) if has_bias else None
    parts = [Part(i, sum(widths[:i]), sum(widths[: i + 1])) for i in range(len(widths))]
    patches = {
        (0, site): Patch(width, 2.0, bench.random(rank, inputs), bench.random(width, rank))
        for site, width in enumerate(widths)
    }
    patches[1, 0] = bench.full_patch(widths[0], bench.random(3, inputs), inputs, widths[0])
    bench.compare(lambda ops: ops.linear(x, weight, bias, parts, sum(widths)), spans, patches)


@quick
@given(batches, sizes, sizes, st.booleans())
def test_embed(bench, batch, vocabulary, width, by_position):
    count = 60 if by_position else vocabulary
    (spans, _), weight = spans_of(batch, vocabulary), bench.panels(count, width)
    patch = bench.full_patch(width, bench.random(count, 3), width, count)
    bench.compare(lambda ops: ops.embed(weight, 0, by_position), spans, {(0, 0): patch})


@quick
@given(batches, st.integers(4, 150), st.booleans())
def test_norm(bench, batch, width, has_bias):
    spans, rows = spans_of(batch)
    x, (weight, bias, gain, shift) = 3 + torch.randn(rows, width), torch.randn(4, width)
    bias, shift = (bias, shift) if has_bias else (None, None)
    patches = {(0, 0): Patch(width, gain=gain), (1, 0): Patch(width, bias=shift)}
    bench.compare(lambda ops: ops.norm(x, weight, bias, 1e-5, 0), spans, patches)


@quick
@given(batches, sizes, st.sampled_from(["silu", "gelu_tanh"]), st.booleans())
def test_activate(bench, batch, width, function, gated):
    spans, rows = spans_of(batch)
    x = torch.randn(rows, 2 * width) * torch.tensor([1, 40]).repeat(width)
    bench.compare(lambda ops: ops.activate(x, function, gated), spans)


@quick
@given(batches, sizes)
def test_add(bench, batch, width):
    spans, rows = spans_of(batch)
    total, term = torch.randn(2, rows, width)
    bench.compare(lambda ops: ops.add(total.clone(), term), spans)


@quick
@given(
    st.lists(st.tuples(chunks, chunks), min_size=1, max_size=4),
    st.integers(1, 3),
    st.integers(1, 4),
    st.sampled_from([2, 10, 64, 80]),
    st.booleans(),
)
def test_attention(bench, steps, keys, group, size, rotates):
    """Two requests, in chunks, over scattered blocks that others have left garbage in."""
    torch.manual_seed(size)
    angles = torch.rand(300, size // 2) * 6
    rotary = torch.cat([angles.cos(), angles.sin()], dim=1) if rotates else None
    heads = Heads(keys * group, keys, size, size**-0.5, rotary)
    qkv, blocks = torch.empty(140, (group + 2) * keys * size), torch.randperm(10).view(2, 5)

    def capture(backend):
        cache = torch.full((10, backend.kv_block_shape(heads)[1]), torch.nan, dtype=bench.dtype)
        no_adapters = torch.zeros(1, dtype=torch.uint8), torch.zeros(1, 1, FIELDS).long()
        return backend.capture(lambda ops: ops.attention(qkv, heads, cache), 140, *no_adapters)

    programs, starts = list(map(capture, bench.backends)), [0, 0]
    for counts in steps:
        qkv.normal_()
        spans = [Span([0] * counts[i], starts[i], None, blocks[i].tolist()) for i in range(2)]
        bench.assert_close(*(program(spans) for program in programs))
        starts = [start + count for start, count in zip(starts, counts, strict=True)]
