"""The kernels that remember earlier tokens, beside the PyTorch reference, over several steps."""

import pytest
import torch
from hypothesis import strategies as st

from harness.kernels import IS_INTERPRETED, generated
from lorabay.ops import AttentionConfig, GatedDeltaNetConfig, LayerCache, TokenChunk

chunks = st.sampled_from([1, 1, 3, 3, 62, 70])
ROWS = 140


def run_steps(bench, forward, inputs, steps, longest=320):
    """The first input is drawn anew for each step. Returns the back end's own copy of them all."""
    programs = [
        bench.program(backend, forward, inputs(backend), {}, ROWS, longest)
        for backend in bench.backends
    ]
    for spans in steps:
        x = bench.product(*programs[0][1][0].shape)
        for _, (own_x, *_) in programs:
            own_x.copy_(x)
        bench.assert_close(spans, *(program(spans) for program, _ in programs))
    return programs[0][1]


@generated(
    st.lists(st.tuples(chunks, chunks), min_size=1, max_size=3),
    st.integers(1, 2),
    st.integers(1, 4),
    st.sampled_from([(2, 2), (10, 0), (10, 4), (64, 64), (80, 80)]),
    st.sampled_from([None, 1, 20, 67]),
    st.sampled_from([None, 0.8]),
    st.sampled_from([None, "sinks", "shared"]),
    also=[
        ([(66, 2), (1, 1), (1, 5)], 1, 19, (10, 10), None, None, "sinks"),
        ([(66, 2), (3, 1), (1, 1)], 1, 1, (10, 4), 2, None, None),  # a block leaves the window
        ([(35, 1), (3, 1), (1, 1)], 1, 2, (512, 128), 33, 5.0, "shared"),
        ([(130, 1), (70, 1), (1, 1)], 2, 4, (128, 128), None, None, None),
    ],
    on_triton=2,
)
def test_attention(bench, steps, keys, group, size_and_rotated, window, cap, feature):
    """Two requests, in chunks, over scattered blocks that others have left garbage in.

    The cache is the second of three groups, and the second request's rotary rows are shifted."""
    size, rotated = size_and_rotated
    torch.manual_seed(size)
    angles = torch.rand(400, rotated // 2) * 6
    rotary = torch.cat([angles.cos(), angles.sin()], dim=1) if rotated else None
    sinks = 2 + 2 * torch.randn(keys * group) if feature == "sinks" else None
    heads = AttentionConfig(keys * group, keys, size, size**-0.5, window, cap, sinks)
    qkv, blocks = bench.product(ROWS, (group + 2) * keys * size), torch.randperm(10).view(2, 5)
    queries = bench.product(ROWS, group * keys * size)

    def inputs(backend):
        cache = torch.full((10, backend.kv_block_shape(heads)[1]), torch.nan, dtype=bench.dtype)
        return qkv, queries, heads, LayerCache(cache, 1, rotary)

    def forward(ops, qkv, queries, *others):
        out = ops.attention(ops.input(qkv), *others)
        return ops.attention(ops.input(queries.clone()), *others) if feature == "shared" else out

    def span(request, start, count):
        own, other = blocks[request].tolist(), blocks[1 - request].tolist()
        block_size, _ = bench.backends[0].kv_block_shape(heads)
        behind = max(start + 1 - window, 0) // block_size if window else 0
        tables = [other[:1], other[:behind] + own[behind:], other]
        return TokenChunk([0] * count, start, None, tables, rotary_shift=77 * request)

    run_steps(bench, forward, inputs, in_chunks(span, steps))


@pytest.mark.parametrize("window", [None, 40, 600])
def test_attention_over_a_context_that_threads_share(bench, window):
    """A CPU's partitions have 512 positions. Chunks end before, at and after their edges."""
    if not bench.format.in_panels and IS_INTERPRETED:
        pytest.skip("the interpreter is too slow")
    torch.manual_seed(0)
    heads = AttentionConfig(4, 2, 10, 0.6, window, None, torch.randn(4))

    def inputs(backend):
        cache = torch.full((17, backend.kv_block_shape(heads)[1]), torch.nan, dtype=bench.dtype)
        return bench.product(ROWS, 80), heads, LayerCache(cache)

    def span(request, start, count):
        return TokenChunk([0] * count, start, None, [range(16, -1, -1)])

    steps = [[count] for count in (139, 139, 139, 94, 1, 1, 5, 139, 139, 139, 87, 4, 30, 1)]
    run_steps(
        bench,
        lambda ops, x, *rest: ops.attention(ops.input(x), *rest),
        inputs,
        in_chunks(span, steps),
        longest=1100,
    )


@pytest.mark.parametrize(("is_causal", "window"), [(True, None), (True, 9), (False, None)])
def test_tokens_that_see_each_other(bench, is_causal, window):
    """The last run is short enough for a GPU to take its tokens one by one."""
    heads, runs = AttentionConfig(2, 1, 10, 0.3, window, is_causal=is_causal), [(3, 70), (80, 84)]

    def inputs(backend):
        cache = torch.full((2, backend.kv_block_shape(heads)[1]), torch.nan, dtype=bench.dtype)
        return bench.product(ROWS, 40), heads, LayerCache(cache)

    steps = [[TokenChunk([0] * 86, 0, None, [[1, 0]], bidirectional=runs)]]
    run_steps(bench, lambda ops, x, *rest: ops.attention(ops.input(x), *rest), inputs, steps)


def in_chunks(span, steps):
    """A step has a count for each request."""
    starts = [0] * len(steps[0])
    for counts in steps:
        yield [span(request, starts[request], count) for request, count in enumerate(counts)]
        starts = [start + count for start, count in zip(starts, counts, strict=True)]


def check_delta_rule(bench, steps, keys, group, key_size, value_size, taps):
    """Requests in chunks, and then a new one in the first one's block. All blocks have garbage."""
    torch.manual_seed(key_size)
    values, width = keys * group, keys * (2 * key_size + group * value_size)
    heads = GatedDeltaNetConfig(
        num_k_heads=keys,
        num_v_heads=values,
        head_k_dim=key_size,
        head_v_dim=value_size,
        convolution=torch.randn(taps, width) / taps**0.5,
        decay_rates=torch.rand(values),
        dt_bias=torch.randn(values) - 2,
    )
    ba = 2 * bench.product(ROWS, 2 * values)
    ba[1, values], ba[2, -1] = -100, 100  # no decay, and nothing left
    cache = LayerCache(torch.full((5, heads.state_elements), torch.nan), 1)
    cache.blocks[0] = 7
    inputs = bench.product(ROWS, width), ba, heads, cache

    def forward(ops, qkv, ba, *others):
        return ops.gated_delta_rule(ops.input(qkv), ops.input(ba), *others)

    def span(request, start, count):
        return TokenChunk([0] * count, start, None, [[0] * 5, [0] * request + [3 - request]])

    batches = [*in_chunks(span, steps), [span(0, 0, 2)]]
    *_, own = run_steps(bench, forward, lambda _: inputs, batches)
    assert (own.blocks[0] == 7).all() and own.blocks[4].isnan().all()


test_gated_delta_rule = generated(
    st.lists(st.tuples(st.integers(1, 7), st.integers(1, 7)), min_size=1, max_size=3),
    st.integers(1, 2),
    st.integers(1, 3),
    st.sampled_from([1, 10, 16, 128]),
    st.sampled_from([3, 32, 35, 70]),
    st.integers(2, 6),
    also=[
        ([(17, 1, 2), (1, 1, 1), (2, 1, 1)], 1, 1, 50, 35, 4),  # three decodes are padded to four
        ([(3,)], 2, 2, 10, 3, 3),
    ],
    on_rust=10,
    on_triton=0,
)(check_delta_rule)


@pytest.mark.parametrize("bench", [("triton", torch.float32)], indirect=True, ids=["triton"])
def test_capturing_a_graph_advances_no_state(bench, monkeypatch):
    def capture(graphs, compute):
        compute()  # as on a GPU
        return compute

    if bench.format.device.type == "cpu":
        monkeypatch.setattr("lorabay.ops.gpu.graphs.Graphs._capture", capture)
    check_delta_rule(bench, [(2,), (1,)], 1, 1, 4, 3, 2)
