"""Runs every kind of step once on a GPU, so that serving compiles and captures nothing."""

import gc
from collections.abc import Callable

import torch

from lorabay.ops.patch import ActiveModules
from lorabay.proto.shard_pb2 import LogprobsParams, SamplingParams
from lorabay.shard.batch import RequestState
from lorabay.shard.model_runner import ModelRunner

# Every option, so that the sampler takes all the memory that it ever will.
_COSTLIEST = SamplingParams(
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
_SCORED = LogprobsParams(mode=LogprobsParams.PROCESSED, num_top_logprobs=2)
# Steps of other sizes fragment the allocator's memory, and the driver loads code as it goes.
MARGIN = 512 << 20
# A longer request runs the same kernels, and its sampling takes no more memory.
LONGEST = 4096


def warm_up(
    engine: ModelRunner, vocab_size: int, max_num_batched_tokens: int, longest: int
) -> None:
    """The pool must be empty, so that slot 0 changes nothing. Every token lands in block 0."""
    from lorabay.ops.gpu import GpuBackend  # and so Triton, which a CPU's shard lacks
    from lorabay.ops.gpu.graphs import capture_shapes

    longest = min(longest, LONGEST)

    def run(reach: ActiveModules | None, counts: list[int], length: int) -> None:
        blocks = [[0] * length] * engine.group_count
        options = reach and 0, vocab_size, _COSTLIEST, _SCORED
        work = [(RequestState([0] * length, length - n, blocks, *options), n) for n in counts]
        for row, _ in work:
            row.active_modules = reach or row.active_modules
        engine.compute(work)()

    def prompts(tokens: int) -> list[int]:
        whole, rest = divmod(tokens, longest)
        return [longest] * whole + [rest] * (rest > 0)

    # The largest graph first, so that the others fit in its memory.
    for shape in sorted(capture_shapes(max_num_batched_tokens), reverse=True):
        if shape.prompts:
            run(None, prompts(shape.rows), min(shape.rows, longest))
        else:
            run(None, [1] * shape.rows, 1)
    # Last, since a capture frees cached memory: a full step of prompts, with decodes among them.
    decodes = max(min(GpuBackend.max_logits_rows, max_num_batched_tokens - 2), 0)
    for reach in (None, ActiveModules(replaced_rows_mask=0, max_rank=1), ActiveModules()):
        run(reach, [1], 1)
        run(reach, [1] * decodes + prompts(max_num_batched_tokens - decodes), longest)


def peak_bytes(trial: Callable[[], object], device: torch.device, free_at_start: int | None) -> int:
    """What the weights and a warm engine take of a GPU.

    What they take outside PyTorch's allocator shows only in the card's free memory. On a shared
    card that says nothing, so there is no `free_at_start`.
    """
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    engine = trial()
    peak, outside = torch.cuda.max_memory_reserved(device), 0
    if free_at_start is not None:
        taken = free_at_start - torch.cuda.mem_get_info(device)[0]
        outside = max(taken - torch.cuda.memory_reserved(device), 0)
    del engine
    gc.collect()
    torch.cuda.empty_cache()
    return peak + outside + MARGIN


def keep_margin(device: torch.device) -> None:
    """Makes the allocator reuse its cache before it takes what cuBLAS and NCCL may yet need."""
    free, whole = torch.cuda.mem_get_info(device)
    limit = torch.cuda.memory_reserved(device) + max(free - MARGIN // 2, 0)
    torch.cuda.set_per_process_memory_fraction(limit / whole, device)
