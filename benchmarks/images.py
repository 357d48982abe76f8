"""The time to the first token after a picture, and the gaps in another stream meanwhile."""

import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from benchmarks.shared import Setup, serve
from harness.models import SMOLVLM, real_model
from harness.vision import data_url, picture, png


def run(setup: Setup) -> None:
    with serve(real_model(SMOLVLM)) as server, ThreadPoolExecutor(1) as pool:

        def seconds(seed: int) -> float:
            image = {
                "type": "image_url",
                "image_url": {"url": data_url(png(picture(seed, 640, 480)))},
            }
            start = time.perf_counter()
            server.chat([{"role": "user", "content": [image]}], max_tokens=1)
            return time.perf_counter() - start

        print(f"first token: {seconds(0):.1f} s for a new picture, {seconds(0):.2f} s for the same")
        with server.stream("Once", max_new_tokens=8000) as events:

            def gap() -> float:
                start = time.perf_counter()
                next(events)
                return 1000 * (time.perf_counter() - start)

            alone, asked, beside = [gap() for _ in range(200)], pool.submit(seconds, 1), []
            while not asked.done():
                beside.append(gap())
    print(f"beside a stream: {asked.result():.1f} s")
    for name, gaps in (("alone", alone), ("meanwhile", beside)):
        longest = ", ".join(f"{gap:.0f}" for gap in sorted(gaps)[-3:])
        print(f"its gaps {name}: median {median(gaps):.0f} ms, longest {longest} ms")
