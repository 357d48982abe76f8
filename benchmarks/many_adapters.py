"""2,000 adapters through a pool that holds about 50, and the memory meanwhile."""

import random
from collections import Counter

from benchmarks.shared import MB, Setup, load, make_adapters, memory, serve

COUNT, STAGE = 2000, 250
FLAGS = {
    "--device-memory": "2GB",
    "--adapter-memory-fraction": 0.325,
    "--adapter-host-memory": "1GB",
    "--adapter-disk-cache": "1GB",
    "--max-batch-total-tokens": 8192,
}


def run(setup: Setup) -> None:
    adapters = make_adapters(setup.model, setup.folder, COUNT)
    flags = [word for flag in FLAGS.items() for word in flag]
    with serve(setup.model, "--adapter-dir", setup.folder, *flags) as server:
        print("adapters  requests  tokens/s  memory MB  resident  host  disk")
        requests = 0
        for start in range(0, COUNT, STAGE):
            # Every new adapter is followed by one of the last 200, from whatever tier has it.
            mix = []
            for index in range(start, start + STAGE):
                mix += [adapters[index], adapters[random.randint(max(index - 200, 0), index)]]
            report = load(server, mix, 16, prompt_tokens=16, output_tokens=4)
            requests += len(report.request)
            states = Counter(entry["state"] for entry in server.status()["adapters"])
            print(
                f"{start + STAGE:>8}{requests:>10}{report.tokens_per_second:>10.1f}"
                f"{memory(server) / MB:>11.0f}{states['resident']:>10}{states['host']:>6}"
                f"{states['disk']:>6}",
                flush=True,
            )
