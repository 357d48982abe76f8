"""The transformers backend, which runs any decoder or encoder that has no native family.

`model.load` compares each way of running the module with one plain pass, in float32 (`probe.py`
and `batching_probe.py`), and takes the first that agrees:

- `batched.py`: the requests are packed into one sequence. The layers that hold state are replaced
  by ones that keep it in blocks: attention in `packed_pass.py` and `alibi.py`, and convolutions and
  Mamba's scans in `recurrent.py`.
- `per_request.py`: each request has its own pass and its own transformers cache, and the passes run
  in `lockstep.py`. KV blocks then only account for that memory, and there is no prefix caching.
  `stepping.py` has the ways in which such a cache takes new tokens. Encoders run in this way too.

In both, the backend holds the matrices (`weights.py`), and its ops run the linear layers and the
experts on the rows of all requests (`shared_layers.py`). PyTorch runs the rest, to which
`patching.py` applies adapters.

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
