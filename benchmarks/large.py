"""The memory that a model of Llama 3 8B's shapes takes in `int4`, with 8 adapters."""

import time

from transformers import LlamaConfig

from benchmarks.checkpoints import large_adapters, large_model
from benchmarks.shared import MB, Setup, memory, peak_memory, serve, speed

_SIZES = {"vocab_size": 128256, "intermediate_size": 14336, "max_position_embeddings": 8192}
CONFIG = LlamaConfig.from_dict(_SIZES, num_key_value_heads=8)


def run(setup: Setup) -> None:
    folder, model = setup.folder, large_model(CONFIG, setup.model, setup.folder / "model")
    adapters = large_adapters(CONFIG, folder)
    start = time.perf_counter()
    with serve(model, "--quantize", "int4", "--adapter-dir", folder) as server:
        seconds, info = time.perf_counter() - start, server.http.get("/info").json()
        print(f"ready after {seconds:.0f} s, with {info['weight_bytes'] / MB:.0f} MB of weights")
        print(f"peak while loading: {peak_memory(server) / MB:.0f} MB")
        print(f"{speed(server, adapters, len(adapters)):.1f} tokens/s")
        print(f"peak: {peak_memory(server) / MB:.0f} MB, and now {memory(server) / MB:.0f} MB")
