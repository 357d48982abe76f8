"""The backend, adapter pool and limits that a model is bound to."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from lorabay.ops import Backend


@dataclass(frozen=True, kw_only=True)
class ExecutionContext:
    """Holds the arguments of `Model.bind`, which are known once the memory plan is made."""

    backend: Backend
    pool_memory: Tensor  # the weights of the resident adapters
    adapter_table: Tensor  # by slot and target module: where a patch lies in `pool_memory`
    num_blocks_by_group: Sequence[int]  # for each of the model's `cache_groups`
    max_num_tokens: int  # in one step
    max_model_len: int  # the most tokens of one request
