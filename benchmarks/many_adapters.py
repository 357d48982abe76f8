"""2,000 adapters through a pool that holds about 50, and the memory meanwhile."""

import random
import shutil
from collections import Counter
from pathlib import Path

from benchmarks.shared import MB, RANKS, load, make_adapters, memory
from harness.adapters import edit_config
from harness.server import Server

COUNT, STAGE = 2000, 250
FLAGS = {
    "--device-memory": "2GB",
    "--adapter-memory-fraction": 0.325,
    "--adapter-host-memory": "1GB",
    "--adapter-disk-cache": "1GB",
    "--max-batch-total-tokens": 8192,
}


def run(model: Path, folder: Path, _rounds: int) -> None:
    originals, adapters = make_adapters(model, folder, len(RANKS)), []
    for index in range(COUNT):
        # Linked weights spare the disk. Each has its own alpha, and so is its own adapter.
        original, adapter = originals[index % len(RANKS)], folder / f"copy-{index}"
        adapter.mkdir()
        (adapter / "adapter_model.safetensors").hardlink_to(original / "adapter_model.safetensors")
        shutil.copy(original / "adapter_config.json", adapter)
        adapters.append(edit_config(adapter, lora_alpha=8 + index / COUNT))

    flags = [word for flag in FLAGS.items() for word in flag]
    with Server(model, "--adapter-dir", folder, *flags) as server:
        print("adapters  requests  tokens/s  memory MB  resident  host  disk")
        requests = 0
        for start in range(0, COUNT, STAGE):
            # Every new adapter is followed by one of the last 200, from whatever tier has it.
            mix = []
            for index in range(start, start + STAGE):
                mix += [adapters[index], adapters[random.randint(max(index - 200, 0), index)]]
            report = load(server, mix, len(mix), 16, prompt_tokens=64, output_tokens=8)
            requests += len(report.request)
            states = Counter(entry["state"] for entry in server.status()["adapters"])
            print(
                f"{start + STAGE:>8}{requests:>10}{report.tokens_per_second:>10.1f}"
                f"{memory(server) / MB:>11.0f}{states['resident']:>10}{states['host']:>6}"
                f"{states['disk']:>6}",
                flush=True,
            )
