"""The backend, adapter pool and limits that a model is bound to."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from lorabay.ops import Backend


@dataclass(frozen=True, kw_only=True)
class ExecutionContext:
    """What a model runs on, once the memory is divided."""

    backend: Backend
    pool_memory: Tensor
    adapter_table: Tensor
    num_blocks_by_group: Sequence[int]  # for each of the model's `cache_groups`
    max_num_tokens: int  # the tokens of a step
    max_model_len: int  # the tokens of a request
