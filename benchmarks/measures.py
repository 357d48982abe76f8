"""Defines the workloads that measure a latency, memory, or the cost of an operation."""

import base64
import io
import json
import os
import random
import re
import signal
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from hashlib import sha256
from itertools import pairwise
from pathlib import Path
from statistics import median

from PIL import Image

from benchmarks.contenders import MB, Contender, Lorabay
from benchmarks.loads import Load, warm_up
from benchmarks.models import ADAPTER_WEIGHTS, Adapters, link_adapter
from benchmarks.report import Figures
from harness.adapters import edit_config
from harness.reference import load_peft
from harness.server import concurrently, wait_until
from lorabay import Client

_PROBE_FILE = "parallel-seconds"

# Startup and memory


def start_time(lorabay: Lorabay) -> Figures:
    """Reports the time from the server's launch until it was healthy."""
    return {"start s": lorabay.start_seconds, "weights MB": lorabay.weight_bytes / MB}


def weight_size(contender: Contender) -> Figures:
    """Reports lorabay's weights in memory, or the size of a peer's file."""
    return {"weights MB": contender.weight_bytes / MB}


def second_start(lorabay: Lorabay) -> Figures:
    """Times a start that finds the weight cache filled."""
    lorabay.restart()
    return start_time(lorabay) | {"first start s": lorabay.first_start_seconds}


def restart_and_idle(lorabay: Lorabay, idle_seconds: int) -> Figures:
    """Times a fresh start, and measures the CPU that the server then uses without requests."""
    lorabay.restart()
    lorabay.server.generate("Hello")
    idle_seconds = lorabay.setup.size(idle_seconds, tiny=1)
    before = _cpu_seconds(lorabay)
    time.sleep(idle_seconds)
    idle_share = (_cpu_seconds(lorabay) - before) / idle_seconds
    return start_time(lorabay) | {"idle % of a core": 100 * idle_share}


def memory(lorabay: Lorabay) -> Figures:
    """Measures all processes. Only the peak counts libraries, and shared pages more than once."""
    current = 0
    peak = 0
    for process in lorabay.processes():
        for region in process.memory_maps():
            current += region.anonymous if re.search(r"\.so(\.|$)", region.path) else region.pss
        status = Path(f"/proc/{process.pid}/status").read_text()
        peak += 1024 * int(status.split("VmHWM:")[1].split()[0])
    return {"memory MB": current / MB, "peak MB": peak / MB}


def peak_memory(lorabay: Lorabay, load: Load) -> Figures:
    """Runs a load on a fresh server, and measures how far its peak exceeds the idle memory."""
    assert load.adapters
    lorabay.restart()
    for process in lorabay.processes():
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets the peak
    idle = memory(lorabay)["peak MB"]
    # The load starts with the least recently used, so each must move if they exceed the pool.
    warm_up(lorabay, lorabay.setup.adapter_paths(load.adapters))
    figures = load(lorabay)
    added = memory(lorabay)["peak MB"] - idle
    return {"seconds": figures["seconds"], "peak MB added": added} | figures


def adapter_churn(lorabay: Lorabay, load: Load, first: int, recent: int) -> Figures:
    """Requests new adapters from `first` on, each followed by one of the `recent` before it."""
    assert load.adapters
    adapters = lorabay.setup.adapter_paths(load.adapters)
    order = []
    for index in range(first, first + lorabay.setup.size(load.requests // 2, tiny=6)):
        earlier = random.randint(max(index - recent, 0), index)
        order += [adapters[index % len(adapters)], adapters[earlier % len(adapters)]]
    figures = load.run(lorabay, load.make_requests(lorabay.setup, order))
    return figures | memory(lorabay) | Counter(lorabay.adapter_states().values())


# Time to first token


def prefix_cache(lorabay: Lorabay, adapters: Adapters, prefix_tokens: int) -> Figures:
    """Times the first token after a new prefix, and then after the same prefix."""
    setup = lorabay.setup
    [adapter] = setup.adapter_paths(adapters)
    warm_up(lorabay, [adapter])
    prefix = setup.random_tokens(prefix_tokens)
    new = _first_token_seconds(lorabay, adapter, prefix + setup.random_tokens(16))
    hits = partial(lorabay.server.metric, "lorabay_prefix_cache_hit_tokens_total")
    hits_before = hits()
    repeated = _first_token_seconds(lorabay, adapter, prefix + setup.random_tokens(16))
    cached = hits() - hits_before
    return {"repeated ms": 1000 * repeated, "new ms": 1000 * new, "cached tokens": cached}


def host_to_pool(lorabay: Lorabay, adapters: Adapters, prompt_tokens: int) -> Figures:
    """Times the first token with the adapter in host memory, and then in the full pool."""
    setup = lorabay.setup
    paths = setup.adapter_paths(adapters)
    warm_up(lorabay, paths)
    states = lorabay.adapter_states()
    evicted = [path for path in paths if states[path] == "host"][:9]
    assert evicted, "every adapter is in the pool"
    prompt_tokens = setup.size(prompt_tokens, tiny=16)
    cold = []
    warm = []
    for adapter in evicted:
        cold.append(_first_token_seconds(lorabay, adapter, setup.random_tokens(prompt_tokens)))
        warm.append(_first_token_seconds(lorabay, adapter, setup.random_tokens(prompt_tokens)))
    return {"from host ms": 1000 * median(cold), "in pool ms": 1000 * median(warm)}


def cold_load(lorabay: Lorabay, adapters: Adapters) -> Figures:
    """Measures what a load from disk costs its request, and another request's stream."""
    [original] = lorabay.setup.adapter_paths(adapters)
    warm_up(lorabay, [None])
    adapter = _uncached_copy(original)
    cold = _first_token_seconds(lorabay, adapter)
    warm = _first_token_seconds(lorabay, adapter)
    start = time.perf_counter()
    (original / ADAPTER_WEIGHTS).read_bytes()
    read = time.perf_counter() - start
    same_file = link_adapter(original, original.with_name(uuid.uuid4().hex))
    from_page_cache = _first_token_seconds(lorabay, same_file)
    load = partial(_first_token_seconds, lorabay, _uncached_copy(original))
    return {
        "cold less warm s": cold - warm,
        "cached load / read": (from_page_cache - warm) / read,
        "file MB": (adapter / ADAPTER_WEIGHTS).stat().st_size / MB,
        "resident MB": lorabay.server.adapter(adapter)["bytes"] / MB,
        **_beside_a_stream(lorabay, load),
    }


def use_registry(lorabay: Lorabay) -> None:
    lorabay.flags += f" --adapter-registry {lorabay.directory / 'registry'}"


def push(lorabay: Lorabay, adapters: Adapters, is_live_model: bool, pushes: int) -> Figures:
    """Times from the start of `Client.push` to the first token of the new version."""
    [adapter] = lorabay.setup.adapter_paths(adapters)
    source = load_peft(lorabay.setup.model_path(), adapter) if is_live_model else adapter
    client = Client(lorabay.server.url)

    def push_and_generate() -> float:
        start = time.perf_counter()
        version = client.push("policy", source)
        [output] = client.generate("Hello", "policy", max_tokens=1)
        assert output.adapter_version == version
        return time.perf_counter() - start

    push_and_generate()
    pushes = lorabay.setup.size(pushes, tiny=1)
    alone = [push_and_generate() for _ in range(pushes)]
    beside = [_beside_a_stream(lorabay, push_and_generate) for _ in range(pushes)]
    return {
        "alone s": median(alone),
        "beside a stream s": median(run["beside a stream s"] for run in beside),
        "median gap ms": median(run["median gap ms"] for run in beside),
        "longest gap ms": max(run["longest gap ms"] for run in beside),
    }


def image_first_token(contender: Contender, width: int, height: int) -> Figures:
    """Times the first token after a new image."""
    seconds = _image_seconds(contender, width, height, seed=random.getrandbits(32))
    return {"images/min": 60 / seconds, "seconds": seconds}


def image(lorabay: Lorabay, width: int, height: int) -> Figures:
    """Times the first token after a new image, a repeated one, and a new one beside a stream."""
    first_token_seconds = partial(_image_seconds, lorabay, width, height)
    new = first_token_seconds(0)
    repeated = first_token_seconds(0)
    alone = _beside_a_stream(lorabay, lambda: 0.0, min_tokens=200)
    beside = _beside_a_stream(lorabay, partial(first_token_seconds, 1), max_tokens=8000)
    return {"new s": new, "repeated s": repeated, "gap alone ms": alone["median gap ms"]} | beside


def judges(lorabay: Lorabay, load: Load, question_tokens: int, as_aloras: bool) -> Figures:
    """Asks each adapter a different question about one new conversation, which is the prompt."""
    assert load.adapters
    setup = lorabay.setup
    questions = {}
    for index, original in enumerate(setup.adapter_paths(load.adapters)):
        question = random.Random(index).sample(range(len(setup.tokenizer)), question_tokens)
        adapter = lorabay.directory / f"judge-{index}-{as_aloras}"
        if not adapter.exists():
            link_adapter(original, adapter)
            edit_config(adapter, alora_invocation_tokens=question if as_aloras else None)
        questions[adapter] = question
    warm_up(lorabay, list(questions))
    conversation = setup.random_tokens(setup.size(load.prompt_tokens, tiny=200))

    def ask(adapter: Path) -> int:
        prompt = conversation + questions[adapter]
        options = {"max_tokens": load.output_tokens, "ignore_eos": True}
        usage = lorabay.server.complete(prompt, adapter, **options)["usage"]
        return int(usage["prompt_tokens_details"]["cached_tokens"])

    start = time.perf_counter()
    cached_tokens = sum(concurrently(ask, questions, load.concurrency))
    return {"seconds": time.perf_counter() - start, "cached tokens": cached_tokens}


# The cost of idle names


def write_catalog(lorabay: Lorabay, adapters: Adapters, names: int) -> None:
    """Gives one adapter many names at startup."""
    [adapter] = lorabay.setup.adapter_paths(adapters)
    indices = range(lorabay.setup.size(names, tiny=20))
    catalog = lorabay.directory / "catalog.json"
    catalog.write_text(json.dumps({f"n{index}": str(adapter) for index in indices}))
    lorabay.flags += f" --adapter-catalog {catalog}"


def write_unloaded_names(lorabay: Lorabay, adapters: Adapters, names: int) -> None:
    """Fills a registry with names that were unloaded, beside one that is served."""
    write_catalog(lorabay, adapters, names=1)
    use_registry(lorabay)
    registry = lorabay.directory / "registry"
    registry.mkdir()
    for name in map(str, range(lorabay.setup.size(names, tiny=20))):
        record = {"format_version": 1, "name": name, "path": None, "version": 1}
        (registry / f"{sha256(name.encode()).hexdigest()}.json").write_text(json.dumps(record))


def _wait_for_catalog(lorabay: Lorabay) -> None:
    """Waits for the loads that follow the server's start, which may take minutes."""
    while "Preloaded" not in lorabay.server.log:
        assert lorabay.server.is_healthy()
        time.sleep(0.25)


def router_step(lorabay: Lorabay, steps: int) -> Figures:
    """Measures the router's CPU time for each step of one long request."""
    _wait_for_catalog(lorabay)
    steps = lorabay.setup.size(steps, tiny=200)
    router = lorabay.processes()[0]
    before = sum(router.cpu_times()[:2])
    lorabay.server.generate("a fox", "n0", max_new_tokens=steps, details=False)
    seconds = sum(router.cpu_times()[:2]) - before
    return {"step µs": 1e6 * seconds / steps, "names in memory": len(lorabay.adapter_states())}


def crash_recovery(lorabay: Lorabay) -> Figures:
    """Kills the shard, and times until a request is served and until every name is back."""
    _wait_for_catalog(lorabay)
    server = lorabay.server
    host_bytes = partial(server.metric, "lorabay_tier_used_bytes", tier="host")
    bytes_before = host_bytes()

    def is_restored() -> bool:
        time.sleep(0.25)  # frequent scrapes would slow the recovery down
        return bool(host_bytes() >= bytes_before)

    start = time.perf_counter()
    lorabay.shard().kill()
    wait_until(lambda: not server.is_healthy(), "the crash is noticed")
    server.generate("a fox", "n0", max_new_tokens=1)
    served = time.perf_counter() - start
    wait_until(is_restored, "every name is back")
    return {"served again s": served, "all restored s": time.perf_counter() - start}


def request_latency(lorabay: Lorabay, listing_clients: int) -> Figures:
    """Times short requests while some clients keep listing /v1/models."""
    done = threading.Event()

    def keep_listing() -> None:
        while not done.wait(0.05):
            lorabay.server.names()

    def request_seconds() -> float:
        start = time.perf_counter()
        lorabay.server.generate("a fox", "n0")
        return time.perf_counter() - start

    with ThreadPoolExecutor(listing_clients + 1) as pool:
        clients = [pool.submit(keep_listing) for _ in range(listing_clients)]
        try:
            seconds = median(request_seconds() for _ in range(lorabay.setup.size(100, tiny=5)))
        finally:
            done.set()
    for client in clients:
        client.result()
    return {"request ms": 1000 * seconds}


# The part of a step that more cores would not shorten


def install_probe(lorabay: Lorabay) -> None:
    lorabay.add_shard_hook("benchmarks.serial_probe:install", lorabay.directory / _PROBE_FILE)


def serial_share(lorabay: Lorabay, load: Load) -> Figures:
    """Runs a load, and measures the share of its time in which the shard ran no parallel job."""
    file = lorabay.directory / _PROBE_FILE

    def parallel_seconds() -> float:
        file.write_text("")
        lorabay.shard().send_signal(signal.SIGUSR1)
        return float(wait_until(file.read_text, "the shard reports its counter"))

    requests = load.make_requests(lorabay.setup)
    warm_up(lorabay, [request.adapter for request in requests])
    before = parallel_seconds()
    figures = load.run(lorabay, requests)
    parallel_share = (parallel_seconds() - before) / figures["seconds"]
    return figures | {"% on one thread": 100 * (1 - parallel_share)}


def _first_token_seconds(
    lorabay: Lorabay, adapter: Path, prompt: str | list[int] = "Hello"
) -> float:
    start = time.perf_counter()
    lorabay.server.complete(prompt, adapter, max_tokens=1)
    return time.perf_counter() - start


def _image_seconds(contender: Contender, width: int, height: int, seed: int) -> float:
    pixels = Image.frombytes("RGB", (6, 5), random.Random(seed).randbytes(6 * 5 * 3))
    file = io.BytesIO()
    pixels.resize((width, height)).save(file, "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}]
    start = time.perf_counter()
    contender.first_chat_token([{"role": "user", "content": content}])
    return time.perf_counter() - start


def _beside_a_stream(
    lorabay: Lorabay, timed: Callable[[], float], min_tokens: int = 100, max_tokens: int = 4000
) -> Figures:
    """Calls a function that returns its seconds, and measures the gaps in a stream meanwhile."""
    stream = lorabay.server.stream("Hello", max_new_tokens=lorabay.setup.size(max_tokens, 8000))
    with ThreadPoolExecutor(1) as pool, stream as events:
        next(events)
        arrivals = [time.perf_counter()]
        seconds = pool.submit(timed)
        for _ in events:
            arrivals.append(time.perf_counter())
            if seconds.done() and len(arrivals) >= min_tokens:
                break
    gaps = [1000 * (later - earlier) for earlier, later in pairwise(arrivals)]
    return {
        "beside a stream s": seconds.result(),
        "median gap ms": median(gaps),
        "longest gap ms": max(gaps),
    }


def _uncached_copy(adapter: Path) -> Path:
    """Returns a new adapter id whose weights are not in the page cache."""
    copy = link_adapter(adapter, adapter.with_name(uuid.uuid4().hex))
    with (copy / ADAPTER_WEIGHTS).open("rb") as weights:
        os.fsync(weights.fileno())
        os.posix_fadvise(weights.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return copy


def _cpu_seconds(lorabay: Lorabay) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in lorabay.processes())
