"""The transformers backend, which runs any causal model that has no native family.

`model.load` compares each way of running the module with one plain pass, in float32 (`probe.py`),
and takes the first that agrees:

- `batched.py`: requests share a pass. lorabay's ops do the attention, and the linear layers that
  see one row for each token.
- `per_request.py`: each request has its own pass and its own transformers cache. KV blocks then
  only account for that memory, each for its tokens and one recurrent state, and there is no prefix
  caching. `stepping.py` has the ways in which such a cache takes new tokens.

transformers' modelling code takes seconds to import, so a native model imports this package only
for its vision tower.
"""

from typing import NoReturn

from transformers.integrations import hub_kernels
from transformers.utils import import_utils


def _refuse_kernel(name: str, **_: object) -> NoReturn:
    raise ImportError(f"kernel {name} is not fetched from the Hub")


# Some models look for kernels on the Hub whatever USE_HUB_KERNELS says: GPT-Neo for flash attention
# as it is imported, and RWKV on a GPU. Both do without them if that fails.
import_utils.is_flash_attn_kernel_fallback_available = lambda fa_version: False
hub_kernels.get_kernel = _refuse_kernel
