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

import os
from typing import NoReturn

from transformers.utils import import_utils

# Otherwise transformers downloads kernels from the Hub, and runs them. Some models, such as
# GPT-Neo, look for flash attention there as they are imported, whatever the variable says.
os.environ.setdefault("USE_HUB_KERNELS", "NO")
import_utils.is_flash_attn_kernel_fallback_available = lambda fa_version: False

from transformers.integrations import hub_kernels  # noqa: E402 (it reads the variable)


def _refuse(name: str, **_: object) -> NoReturn:
    """Refuses a Hub kernel. RWKV asks for one on a GPU regardless, and falls back if that fails."""
    raise ImportError(f"kernel {name} is not fetched from the Hub")


hub_kernels.get_kernel = _refuse
