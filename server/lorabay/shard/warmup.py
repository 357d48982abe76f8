"""Runs every kind of step once on a GPU, so that serving compiles and captures nothing."""

import gc
from array import array
from collections.abc import Callable

import torch

from lorabay.ops.patch import ActiveModules
from lorabay.proto.shard_pb2 import LogprobsParams, SamplingParams
from lorabay.shard.batch import RequestState, ScheduledTokens
from lorabay.shard.model_runner import ModelRunner

# Every option is set, so that the sampler takes all the memory that it ever will.
_SAMPLING_PARAMS = SamplingParams(
    temperature=1,
    top_k=2,
    top_p=0.9,
    typical_p=0.9,
    repetition_penalty=1.1,
    frequency_penalty=0.1,
    logit_bias=bytes(8),
    allowed_token_bitmask=b"\xff",
    stop_token_ids=[0],
    min_tokens=2**31,
)
_LOGPROBS_PARAMS = LogprobsParams(mode=LogprobsParams.PROCESSED, num_top_logprobs=2)
# Steps of other sizes fragment the allocator's memory, and the driver loads code as it goes.
MARGIN_BYTES = 512 << 20
# A longer request runs the same kernels, and its sampling takes no more memory.
MAX_REQUEST_TOKENS = 4096


def warm_up(
    runner: ModelRunner, vocab_size: int, max_num_batched_tokens: int, max_model_len: int
) -> None:
    """Runs dummy steps, whose tokens all land in block 0.

    The adapter pool must be empty, so that slot 0 changes nothing.
    """
    from lorabay.ops.gpu import GpuBackend  # imports Triton, which a CPU's shard lacks
    from lorabay.ops.gpu.graphs import capture_shapes

    max_length = min(max_model_len, MAX_REQUEST_TOKENS)

    def run(adapter: ActiveModules | None, chunk_sizes: list[int], length: int) -> None:
        """Runs the last chunk of some requests that have `length` tokens."""
        block_tables = [[0] * length] * runner.num_cache_groups
        scheduled = []
        for num_tokens in chunk_sizes:
            request = RequestState(
                token_ids=array("q", [0]) * length,
                num_computed_tokens=length - num_tokens,
                block_tables=block_tables,
                vocab_size=vocab_size,
                sampling_params=_SAMPLING_PARAMS,
                logprobs_params=_LOGPROBS_PARAMS,
                adapter_slot=None if adapter is None else 0,
                active_modules=adapter or ActiveModules(),
            )
            scheduled.append(ScheduledTokens(request, num_tokens))
        runner.execute(scheduled)()

    def prompt_sizes(num_tokens: int) -> list[int]:
        num_full, rest = divmod(num_tokens, max_length)
        return [max_length] * num_full + ([rest] if rest else [])

    # The largest graph comes first, so that the others fit in its memory.
    for shape in sorted(capture_shapes(max_num_batched_tokens), reverse=True):
        if shape.num_prefills:
            run(None, prompt_sizes(shape.num_tokens), min(shape.num_tokens, max_length))
        else:
            run(None, [1] * shape.num_tokens, 1)
    # A full step of prompts and decodes comes last, since a capture frees cached memory.
    num_decodes = max(min(GpuBackend.max_logits_rows, max_num_batched_tokens - 2), 0)
    full_step = [1] * num_decodes + prompt_sizes(max_num_batched_tokens - num_decodes)
    for adapter in (None, ActiveModules(replaced_rows_mask=0, max_rank=1), ActiveModules()):
        run(adapter, [1], 1)
        run(adapter, full_step, max_length)


def measure_peak_bytes(
    build_runner: Callable[[], object], device: torch.device, free_at_start: int | None
) -> int:
    """Measures what the weights and a warmed-up runner take of a GPU.

    What they take outside PyTorch's allocator shows only in the GPU's free memory. On a shared GPU
    that says nothing, so `free_at_start` is None.
    """
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    runner = build_runner()
    peak_bytes = torch.cuda.max_memory_reserved(device)
    non_torch_bytes = 0
    if free_at_start is not None:
        free, _ = torch.cuda.mem_get_info(device)
        non_torch_bytes = max(free_at_start - free - torch.cuda.memory_reserved(device), 0)
    del runner
    gc.collect()
    torch.cuda.empty_cache()
    return peak_bytes + non_torch_bytes + MARGIN_BYTES


def keep_margin(device: torch.device) -> None:
    """Makes the allocator reuse its cache before it takes what cuBLAS and NCCL may yet need."""
    free, total = torch.cuda.mem_get_info(device)
    limit = torch.cuda.memory_reserved(device) + max(free - MARGIN_BYTES // 2, 0)
    torch.cuda.set_per_process_memory_fraction(limit / total, device)
