import os

import pytest

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

pytest.register_assert_rewrite("harness")
pytest_plugins = ["harness.fixtures"]
