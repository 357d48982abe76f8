"""Base models: native families over shared layers, and any other through transformers."""

import os

# Otherwise transformers downloads kernels from the Hub, and runs them. Even reading a config may
# import its support for those, so the variable is set before any module of this package runs.
os.environ.setdefault("USE_HUB_KERNELS", "NO")
