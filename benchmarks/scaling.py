"""Time and memory at ten times the prompt length, the queue depth and the adapter count."""

from statistics import median

from benchmarks.shared import MB, PROMPT, Setup, load, make_adapters, memory, warm
from harness.server import Server

OUTPUT = 8
# The tokens of a prompt, the requests that arrive at once, and the adapters that the server holds.
CASES = {
    "usual": (PROMPT, 16, 32),
    "10x prompt": (10 * PROMPT, 16, 32),
    "10x queue": (PROMPT, 160, 32),
    "10x adapters": (PROMPT, 16, 320),
}


def run(setup: Setup) -> None:
    adapters = make_adapters(setup.model, setup.folder, 320)
    print(f"{'':<14}{'seconds':>10}{'MB added':>10}")
    for name, (prompt, depth, count) in CASES.items():
        with Server(setup.model, "--adapter-dir", setup.folder) as server:
            before, seconds, added = memory(server), [], []
            warm(server, adapters[:count])
            requests = [adapters[index % count] for index in range(depth)]
            for _ in range(setup.rounds):
                report = load(server, requests, depth, prompt_tokens=prompt, output_tokens=OUTPUT)
                seconds.append(report.seconds)
                added.append(memory(server) - before)
        # Later rounds only add their prompts to the prefix cache.
        print(f"{name:<14}{median(seconds):>10.1f}{added[0] / MB:>10.0f}", flush=True)
