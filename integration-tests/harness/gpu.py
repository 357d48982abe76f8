"""Puts a real server on the GPU, or on the same kernels in Triton's interpreter."""

import os

from harness.hooks import with_shard_hook


def on_triton(environment, is_interpreted):
    """Adds what a `Server` needs in its environment, since by default it sees no GPU."""
    if not is_interpreted:
        card = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
        return environment | {"CUDA_VISIBLE_DEVICES": card, "TRITON_INTERPRET": "0"}
    like_a_gpu = {"LORABAY_KERNELS": "triton", "LORABAY_STEPS_IN_FLIGHT": "2"}
    environment = environment | like_a_gpu | {"TRITON_INTERPRET": "1"}
    return with_shard_hook(environment, "harness.interpreter:patch_interpreter")


def assert_on_triton(server, is_interpreted):
    """Fails if the server has started on anything else, where every test would pass too."""
    info = server.http.get("/info").json()
    actual = (info["model_device_type"], info["kernels"])
    expected = ("cpu" if is_interpreted else "cuda", "triton")
    assert actual == expected, f"the server's device and kernels are {actual}, not {expected}"
