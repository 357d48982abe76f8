"""Tests the kernels that have a cache against the PyTorch reference over several steps."""

from dataclasses import replace

import pytest
import torch
from hypothesis import strategies as st

from harness.kernels import IS_INTERPRETED, SLOW_ON_TRITON, kernel_test
from harness.marks import slow
from lorabay.ops import AttentionConfig, LayerCache, LinearAttentionConfig, TokenChunk

chunk_lengths = st.sampled_from([1, 1, 3, 3, 62, 70])
MAX_STEP_TOKENS = 140


def run_steps(tester, forward, make_inputs, steps, max_model_len=320):
    """Compares each step, on a new random first input. Returns the tested backend's inputs."""

    def capture(backend):
        inputs = make_inputs(backend)
        return tester.capture(backend, forward, inputs, {}, MAX_STEP_TOKENS, max_model_len)

    run_backend, backend_inputs = capture(tester.backend)
    run_reference, reference_inputs = capture(tester.reference)
    for chunks in steps:
        x = tester.linear_output(*backend_inputs[0].shape)
        backend_inputs[0].copy_(x)
        reference_inputs[0].copy_(x)
        tester.assert_close(chunks, run_backend(chunks), run_reference(chunks))
    return backend_inputs


@SLOW_ON_TRITON
@kernel_test(
    st.lists(st.tuples(chunk_lengths, chunk_lengths), min_size=1, max_size=3),
    st.integers(1, 2),
    st.integers(1, 4),
    st.sampled_from([(2, 2), (10, 0), (10, 4), (64, 64), (80, 80)]),
    st.sampled_from([None, 1, 20, 67]),
    st.sampled_from([None, 0.8]),
    st.sampled_from([None, "sinks", "shared", "alibi"]),
    examples=[
        ([(66, 2), (1, 1), (1, 5)], 1, 19, (10, 10), None, None, "sinks"),
        ([(66, 2), (3, 1), (1, 1)], 1, 1, (10, 4), 2, None, None),  # a block leaves the window
        ([(130, 2), (1, 1), (1, 5)], 2, 2, (10, 0), None, None, "alibi"),
        ([(35, 1), (3, 1), (1, 1)], 1, 2, (512, 128), 33, 5.0, "shared"),
        ([(130, 1), (70, 1), (1, 1)], 2, 4, (128, 128), None, None, None),
    ],
    triton_cases=2,
)
def test_attention(tester, steps, num_kv_heads, group_size, dims, window, softcap, feature):
    """Runs two requests in chunks, over scattered blocks that hold garbage.

    The cache is the second of three groups, and the second request's rotary rows are shifted."""
    head_dim, rotary_dim = dims
    torch.manual_seed(head_dim)
    angles = torch.rand(400, rotary_dim // 2) * 6
    rotary = torch.cat([angles.cos(), angles.sin()], dim=1) if rotary_dim else None
    sinks = 2 + 2 * torch.randn(num_kv_heads * group_size) if feature == "sinks" else None
    config = AttentionConfig(
        num_kv_heads * group_size, num_kv_heads, head_dim, head_dim**-0.5, window, softcap, sinks
    )
    if feature == "alibi":
        slopes = tuple(0.5 ** (head + 1) for head in range(config.num_heads))
        config = replace(config, cap=None, alibi_slopes=slopes)
    qkv = tester.linear_output(MAX_STEP_TOKENS, (group_size + 2) * num_kv_heads * head_dim)
    blocks = torch.randperm(10).view(2, 5)
    queries = tester.linear_output(MAX_STEP_TOKENS, group_size * num_kv_heads * head_dim)

    def inputs(backend):
        cache = torch.full(
            (10, backend.kv_block_shape(config)[1]), torch.nan, dtype=tester.format.dtype
        )
        return qkv, queries, config, LayerCache(cache, 1, rotary)

    def forward(ops, qkv, queries, *others):
        out = ops.attention(ops.input(qkv), *others)
        return ops.attention(ops.input(queries.clone()), *others) if feature == "shared" else out

    def make_chunk(request, start, count):
        block_ids = blocks[request].tolist()
        unrelated = blocks[1 - request].tolist()
        block_size, _ = tester.backend.kv_block_shape(config)
        num_freed = max(start + 1 - window, 0) // block_size if window else 0
        tables = [unrelated[:1], unrelated[:num_freed] + block_ids[num_freed:], unrelated]
        return TokenChunk([0] * count, start, None, tables, rotary_shift=77 * request)

    run_steps(tester, forward, inputs, in_chunks(make_chunk, steps))


@pytest.mark.parametrize("window", [None, 40, 600])
def test_attention_across_partitions(tester, window):
    """A CPU's partitions have 512 positions. Chunks end before, at and after their edges."""
    if not tester.format.in_panels and IS_INTERPRETED:
        pytest.skip("the interpreter is too slow")
    torch.manual_seed(0)
    config = AttentionConfig(4, 2, 10, 0.6, window, None, torch.randn(4))

    def inputs(backend):
        cache = torch.full(
            (17, backend.kv_block_shape(config)[1]), torch.nan, dtype=tester.format.dtype
        )
        return tester.linear_output(MAX_STEP_TOKENS, 80), config, LayerCache(cache)

    def make_chunk(request, start, count):
        return TokenChunk([0] * count, start, None, [range(16, -1, -1)])

    steps = [[count] for count in (139, 139, 139, 94, 1, 1, 5, 139, 139, 139, 87, 4, 30, 1)]
    run_steps(
        tester,
        lambda ops, x, *rest: ops.attention(ops.input(x), *rest),
        inputs,
        in_chunks(make_chunk, steps),
        max_model_len=1100,
    )


@pytest.mark.parametrize(
    ("is_causal", "window"), [slow(True, None), (True, 9), (False, None), (False, 9)]
)
def test_bidirectional_attention(tester, is_causal, window):
    """The last span is short enough for a GPU to take its tokens one by one."""
    config = AttentionConfig(2, 1, 10, 0.3, window, is_causal=is_causal)
    spans = [(3, 70), (80, 84)]

    def inputs(backend):
        cache = torch.full(
            (2, backend.kv_block_shape(config)[1]), torch.nan, dtype=tester.format.dtype
        )
        return tester.linear_output(MAX_STEP_TOKENS, 40), config, LayerCache(cache)

    steps = [[TokenChunk([0] * 86, 0, None, [[1, 0]], bidirectional=spans)]]
    run_steps(tester, lambda ops, x, *rest: ops.attention(ops.input(x), *rest), inputs, steps)


@pytest.mark.parametrize("window", [1, 65, 600])
def test_an_encoders_window_reaches_across_blocks_and_partitions(tester, window):
    if not tester.format.in_panels and IS_INTERPRETED:
        pytest.skip("the interpreter is too slow")
    length = 645
    config = AttentionConfig(2, 2, 10, 0.3, window, is_causal=False)
    qkv = tester.linear_output(length, 60)
    chunks = [TokenChunk([0] * length, 0, None, [range(11)], bidirectional=[(0, length)])]

    def forward(ops, x, *rest):
        return ops.attention(ops.input(x), *rest)

    def run(backend):
        shape = (11, backend.kv_block_shape(config)[1])
        cache = LayerCache(torch.full(shape, torch.nan, dtype=tester.format.dtype))
        captured, _ = tester.capture(backend, forward, (qkv, config, cache), {}, length, length)
        return captured(chunks)

    tester.assert_close(chunks, run(tester.backend), run(tester.reference))


def in_chunks(make_chunk, steps):
    """Yields each step's chunks. A step lists the number of tokens for each request."""
    starts = [0] * len(steps[0])
    for counts in steps:
        yield [make_chunk(request, starts[request], count) for request, count in enumerate(counts)]
        starts = [start + count for start, count in zip(starts, counts, strict=True)]


def check_linear_attention(
    tester, recurrence, steps, num_k_heads, group_size, head_k_dim, head_v_dim, kernel_size
):
    """Runs requests in chunks, then a new one in the first one's block. Blocks hold garbage."""
    torch.manual_seed(head_k_dim)
    num_v_heads = num_k_heads * group_size
    width = num_k_heads * (2 * head_k_dim + group_size * head_v_dim)
    is_mamba = recurrence == "mamba2"
    config = LinearAttentionConfig(
        recurrence=recurrence,
        num_k_heads=num_k_heads,
        num_v_heads=num_v_heads,
        head_k_dim=head_k_dim,
        head_v_dim=head_v_dim,
        convolution=torch.randn(kernel_size, width) / kernel_size**0.5,
        convolution_bias=torch.randn(width) if is_mamba else None,
        decay_rates=torch.rand(num_v_heads),
        dt_bias=torch.randn(num_v_heads) - 2,
        skip=torch.randn(num_v_heads) if is_mamba else None,
    )
    gates = 2 * tester.linear_output(MAX_STEP_TOKENS, config.num_gates)
    gates[1, -num_v_heads] = -100  # no decay
    gates[2, -1] = 100  # full decay
    cache = LayerCache(torch.full((5, config.state_elements), torch.nan), 1)
    cache.blocks[0] = 7
    inputs = tester.linear_output(MAX_STEP_TOKENS, width), gates, config, cache

    def forward(ops, qkv, gates, *others):
        return ops.linear_attention(ops.input(qkv), ops.input(gates), *others)

    def make_chunk(request, start, count):
        return TokenChunk([0] * count, start, None, [[0] * 5, [0] * request + [3 - request]])

    batches = [*in_chunks(make_chunk, steps), [make_chunk(0, 0, 2)]]
    *_, cache = run_steps(tester, forward, lambda _: inputs, batches)
    assert (cache.blocks[0] == 7).all() and cache.blocks[4].isnan().all()


test_linear_attention = kernel_test(
    st.sampled_from(["gated_delta", "mamba2"]),
    st.lists(st.tuples(st.integers(1, 7), st.integers(1, 7)), min_size=1, max_size=3),
    st.integers(1, 2),
    st.integers(1, 3),
    st.sampled_from([1, 10, 16, 128]),
    st.sampled_from([3, 32, 35, 70]),
    st.integers(2, 6),
    examples=[
        # Three decodes are padded to four.
        ("gated_delta", [(17, 1, 2), (1, 1, 1), (2, 1, 1)], 1, 1, 50, 35, 4),
        ("gated_delta", [(3,)], 2, 2, 10, 3, 3),
        ("mamba2", [(4, 1), (1, 2)], 1, 2, 11, 19, 4),
    ],
    rust_cases=10,
    triton_cases=0,
)(check_linear_attention)


@pytest.mark.parametrize("tester", [("triton", torch.float32)], indirect=True, ids=["triton"])
def test_graph_capture_leaves_the_recurrent_state_unchanged(tester, monkeypatch):
    def capture(graphs, compute):
        compute()  # as on a GPU
        return compute

    if tester.format.device.type == "cpu":
        monkeypatch.setattr("lorabay.ops.gpu.graphs.GraphRunner._capture", capture)
    check_linear_attention(tester, "gated_delta", [(2,), (1,)], 1, 1, 4, 3, 2)
