"""Runs every kind of step once on a GPU, so that serving compiles and captures nothing."""

from array import array
from dataclasses import dataclass

from lorabay.ops import Backend
from lorabay.ops.patch import ActiveModules
from lorabay.pooling.task import Task
from lorabay.proto.shard_pb2 import LogprobsParams, PoolingParams, SamplingParams
from lorabay.shard.batch import RequestState, ScheduledTokens
from lorabay.shard.model_runner import ModelRunner
from lorabay.shard.pooler import PoolingState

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
# No adapter, one that takes the LoRA kernels' fast paths, and one that takes their slow paths.
_ADAPTERS = (None, ActiveModules(replaced_rows_mask=0, max_rank=1), ActiveModules())
# The LM head is outside the graphs, and each of these numbers of rows selects other kernels.
_DECODE_COUNTS = (1, 2, 17)
# A longer request runs the same kernels, and its sampling takes no more memory.
MAX_REQUEST_TOKENS = 4096


@dataclass(frozen=True, kw_only=True)
class WarmUp:
    """Runs dummy steps, whose tokens all land in block 0.

    The adapter pool must be empty, so that slot 0 changes nothing."""

    runner: ModelRunner
    backend: Backend
    generates: bool
    vocab_size: int
    max_num_batched_tokens: int
    max_num_tokens: int  # which may exceed the budget by one bidirectional span
    max_model_len: int

    def run(self) -> None:
        from lorabay.ops.gpu import GpuBackend  # imports Triton, which a CPU's shard lacks

        assert isinstance(self.backend, GpuBackend)
        # A capture frees the allocator's cached memory, so the steps that set its peak come later.
        self.backend.capture_graphs()

        budget = self.max_num_batched_tokens
        max_length = min(self.max_model_len, MAX_REQUEST_TOKENS)
        num_decodes = max(min(self.backend.max_logits_rows, budget - 2), 0)
        num_prompts, rest = divmod(self.max_num_tokens - num_decodes, max_length)
        full_step = [1] * num_decodes + [max_length] * num_prompts + ([rest] if rest else [])
        for adapter in _ADAPTERS:
            for count in _DECODE_COUNTS:
                self._step(adapter, [1] * min(count, budget), length=1)
            self._step(adapter, full_step, max_length)

    def _step(self, adapter: ActiveModules | None, chunk_sizes: list[int], length: int) -> None:
        """Runs the last chunk of some requests that have `length` tokens."""
        block_tables = [[0] * length] * self.runner.num_cache_groups
        scheduled = []
        for num_tokens in chunk_sizes:
            pooling = PoolingState(PoolingParams(end=length), Task(modes=("mean",)))
            request = RequestState(
                token_ids=array("q", [0]) * length,
                num_computed_tokens=length - num_tokens,
                block_tables=block_tables,
                vocab_size=self.vocab_size,
                sampling_params=_SAMPLING_PARAMS,
                logprobs_params=_LOGPROBS_PARAMS,
                adapter_slot=None if adapter is None else 0,
                active_modules=adapter or ActiveModules(),
                pooling=None if self.generates else pooling,
            )
            scheduled.append(ScheduledTokens(request, num_tokens))
        self.runner.execute(scheduled)()
