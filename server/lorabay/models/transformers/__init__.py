"""Any other causal model, run by transformers' own module.

Its modelling code takes seconds to import, so nothing imports this package for a native model."""

import os
from typing import NoReturn

from transformers.utils import import_utils

# Otherwise transformers downloads kernels from the Hub, and runs them. Some models, such as
# GPT-Neo, look for flash attention there as they are imported, whatever the variable says.
os.environ.setdefault("USE_HUB_KERNELS", "NO")
import_utils.is_flash_attn_kernel_fallback_available = lambda fa_version: False

from transformers.integrations import hub_kernels  # noqa: E402 (it reads the variable)


def _refuse(name: str, **_: object) -> NoReturn:
    """RWKV asks for one on a GPU whatever the variable says, and does without if that fails."""
    raise ImportError(f"kernel {name} is not fetched from the Hub")


hub_kernels.get_kernel = _refuse
