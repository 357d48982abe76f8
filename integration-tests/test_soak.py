"""Runs mixed traffic while adapters change and shards are killed. `make soak` runs 20 minutes."""

import json
import os
import random
import shutil
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import httpx
import psutil
import pytest
import torch

from harness.adapters import edit_tensors, make_adapter
from harness.reference import assert_same_output
from harness.server import route, wait_until
from harness.usage import COUNTS, usage_of, usage_rows

SECONDS = float(os.environ.get("SOAK_SECONDS", 24))
SECONDS_BETWEEN_KILLS = 120
ADAPTERS = 200
CLIENTS = 12
SAMPLES = min(round(8 * SECONDS), 500)
MIB = 2**20
# Pool, host and disk hold about 6, 20 and 40 of the adapters, and the KV cache half of the clients.
FLAGS = (
    *("--device-memory", "100MB", "--adapter-memory-fraction", 0.006),
    *("--adapter-host-memory", "2MB", "--adapter-disk-cache", "4MB"),
    *("--adapter-cycle-time-s", 0.1, "--max-batch-prefill-tokens", 64),
    *("--max-batch-total-tokens", 768, "--max-total-tokens", 512),
)
TENANTS = ("first", "second")  # Each name is also the key with which the tenant manages.
USERS = ("amy", "bo", "cai")
DIGITS = {"type": "array", "items": {"enum": [1, 2, 3]}, "minItems": 50}


def is_churned(index):
    """Returns whether this name is sometimes unloaded, or reloaded with its neighbour's weights."""
    return index % 4 == 3


def make_adapters(llama, root):
    configs = [{"r": 2}, {"r": 8}, {"r": 5, "use_dora": True}, {"r": 24}, {"r": 8}]
    templates = [
        make_adapter(llama, root / f"template-{n}", **config) for n, config in enumerate(configs)
    ]
    adapter_dirs = [shutil.copytree(templates[n % 5], root / str(n)) for n in range(ADAPTERS)]
    for adapter_dir in adapter_dirs:
        with edit_tensors(adapter_dir) as tensors:
            tensors |= {
                key: torch.randn_like(tensor) * 0.1
                for key, tensor in tensors.items()
                if "lora_B" in key
            }
    return adapter_dirs


class RotatingKeys:
    """Gives each tenant an inference key, and replaces those keys while they are in use."""

    def __init__(self, file):
        self._file = file
        self._generation = 0
        self._users = Counter()  # The open requests with each generation's keys.
        self._lock = threading.Lock()
        self._write(0)

    @contextmanager
    def current(self, tenant):
        with self._lock:
            generation = self._generation
            self._users[generation] += 1
        try:
            yield f"{TENANTS[tenant]}-{generation}"
        finally:
            with self._lock:
                self._users[generation] -= 1

    def rotate(self, server):
        def is_accepted(generation):
            return server.with_key(f"{TENANTS[0]}-{generation}").http.get("/info").is_success

        old = self._generation
        self._write(old, old + 1)
        wait_until(lambda: is_accepted(old + 1), "the new keys work", 0.1)
        with self._lock:
            self._generation += 1
        wait_until(lambda: not self._users[old], "no client has the old keys")
        self._write(old + 1)
        wait_until(lambda: not is_accepted(old), "the old keys are refused", 0.1)

    def _write(self, *generations):
        """Overwrites the file in place, so the server may find it half written."""
        entries = []
        for name in TENANTS:
            keys = [{"key": f"{name}-{number}", "scope": "inference"} for number in generations]
            entries.append({"name": name, "key": name, "keys": keys, "tokens_per_minute": 10**6})
        self._file.write_text(json.dumps(entries))


class Traffic:
    """Sends random requests. Each kind of request asserts the only outcome that it may have."""

    def __init__(self, server, sources, bad_adapters, keys):
        self.server = server
        self.sources = sources
        self.bad_adapters = bad_adapters
        self.tenants = [server.with_key(name) for name in TENANTS]
        self.pushed = {}  # Maps (tenant, version) to the index of the uploaded adapter.
        self.released = set()  # The (tenant, version) pairs that have ever been given traffic.
        self.keys = keys
        self.usage = defaultdict(Counter)  # The sums of the responses for each (tenant, version).
        self.done = threading.Event()
        self.counts = Counter()
        self.samples = []
        self._lock = threading.Lock()

    def run_client(self, seed):
        kinds = {self.unstreamed: 8, self.streamed: 3, self.merged: 1, self.chat: 1}
        kinds |= {self.cancelled: 2, self.abandoned: 1, self.bad: 2, self.uploaded: 3}
        self._repeat(kinds, random.Random(seed), pause=0)

    def run_operator(self):
        kinds = {self.update: 2, self.unload: 1, self.push: 2, self.rollback: 1, self.pause: 1}
        kinds |= {self.stage: 1, self.split: 2}
        self._repeat(kinds, random.Random(-1), pause=0.1)

    def run_key_rotation(self):
        self._repeat({self.rotate_keys: 1}, random.Random(-2), pause=0.1)

    def rotate_keys(self, _):
        self.keys.rotate(self.server)

    def unstreamed(self, rng):
        index = self._random_index(rng)
        self._generate(rng, [index], adapter=self._name(index))

    def merged(self, rng):
        members = rng.sample([0, 1, 4, 5], 2)
        self._generate(rng, members, merged_adapters={"ids": list(map(self._name, members))})

    def streamed(self, rng):
        request = self._random_request(rng)
        index = self._stable_index(rng)
        with self.server.stream(adapter=self._name(index), **request) as events:
            tokens = [event["token"] for event in events]
        self._record(rng, [index], request, {"details": {"tokens": tokens}})

    def chat(self, rng):
        messages = [{"role": "user", "content": self._random_request(rng)["inputs"]}]
        settings = {"n": 3, "temperature": 1, "max_tokens": 20, "stop": "e"}
        response = self.server.chat(messages, self._stable_name(rng), **settings)
        assert [bool(choice["finish_reason"]) for choice in response["choices"]] == [True] * 3

    def cancelled(self, rng):
        with self.server.stream("x", self._stable_name(rng), max_new_tokens=400) as events:
            assert all("token" in next(events) for _ in range(rng.randrange(10)))

    def abandoned(self, rng):
        body = {"prompt": "x", "model": self._stable_name(rng), "max_tokens": 400}
        timeout = httpx.Timeout(None, read=rng.uniform(0.001, 0.05))
        try:
            response = self.server.http.post("/v1/completions", json=body, timeout=timeout)
        except httpx.ReadTimeout:
            return
        assert response.is_success, response.text

    def bad(self, rng):
        server = self.server
        status, send = rng.choice(
            [
                (422, lambda: server.try_generate("~" * 600)),
                (422, lambda: server.try_generate("x", top_p=7)),
                (400, lambda: server.post("/v1/completions", prompt={})),
                (424, lambda: server.try_generate("x", f"nobody/{rng.getrandbits(40)}")),
                (424, lambda: server.try_generate("x", rng.choice(self.bad_adapters))),
            ]
        )
        response = send()
        assert response.status_code == status, response.text

    def uploaded(self, rng):
        tenant = rng.randrange(len(TENANTS))
        request = self._random_request(rng)
        user = rng.choice([None, *USERS])
        with self.keys.current(tenant) as key:
            body = self.server.with_key(key).generate(adapter="policy", user=user, **request)
        with self._lock:
            self.usage[TENANTS[tenant], body["adapter_version"]] += usage_of(body)
        assert (tenant, body["adapter_version"]) in self.released
        self._record(rng, [self.pushed[tenant, body["adapter_version"]]], request, body)

    def push(self, rng, tenant=None, activate=True):
        if tenant is None:
            tenant = rng.randrange(len(TENANTS))
        index = self._stable_index(rng)
        version = 1 + sum(owner == tenant for owner, _ in self.pushed)
        self.pushed[tenant, version] = index
        if activate:
            self.released.add((tenant, version))
        response = self.tenants[tenant].upload("policy", self.sources[index], activate=activate)
        assert response.json()["version"] == version
        return version

    def stage(self, rng):
        self.push(rng, activate=False)

    def split(self, rng):
        """Starts a canary and raises its share. Each user moves to it at most once, and stays."""
        tenant = rng.randrange(len(TENANTS))
        client = self.tenants[tenant]
        canary = self.push(rng, tenant, activate=False)
        self.released.add((tenant, canary))
        canary_users = set()
        for share in sorted([rng.random(), rng.random()]):
            current = client.activate("policy", canary, share=share).json()["current"]
            for user in USERS:
                response = client.post("/tokenize", model="policy", prompt="x", user=user)
                version = int(response.headers["x-adapter-version"])
                assert version == canary or (version == current and user not in canary_users)
                if version == canary:
                    canary_users.add(user)

    def rollback(self, rng):
        tenant = rng.randrange(len(TENANTS))
        version = rng.choice([number for owner, number in sorted(self.released) if owner == tenant])
        assert self.tenants[tenant].activate("policy", version).json()["split"] is None

    def pause(self, rng):
        tenant = rng.choice(self.tenants)
        assert tenant.post("/pause").is_success
        time.sleep(0.05)
        assert tenant.post("/resume").is_success

    def update(self, rng):
        index = self._churned_index(rng)
        source = self.sources[index - rng.randrange(2)]
        response = self.server.load(self._name(index), source, load_inplace=True)
        assert response.is_success, response.text

    def unload(self, rng):
        index = self._churned_index(rng)
        assert self.server.unload(self._name(index)).is_success
        time.sleep(0.05)
        assert self.server.load(self._name(index), self.sources[index]).is_success

    def _repeat(self, kinds, rng, pause):
        try:
            while not self.done.wait(pause):
                [kind] = rng.choices(list(kinds), list(kinds.values()))
                kind(rng)
                with self._lock:
                    self.counts[kind.__name__] += 1
        finally:
            self.done.set()

    def _generate(self, rng, indices, **selector):
        request = self._random_request(rng)
        response = self.server.try_generate(**selector, **request)
        if is_churned(indices[0]) and "No adapter found" in response.text:
            return
        assert response.is_success, response.text
        self._record(rng, indices, request, response.json(), response.headers["x-adapter-digest"])

    def _record(self, rng, indices, request, body, digest=None):
        assert len(body["details"]["tokens"]) == request["max_new_tokens"]
        with self._lock:
            # Reservoir sampling, so that the samples come from the whole run.
            self.counts["responses"] += 1
            slot = rng.randrange(self.counts["responses"])
            if slot < SAMPLES:
                self.samples.append((indices, request, body, digest))
                if len(self.samples) > SAMPLES:
                    del self.samples[slot]

    def _random_request(self, rng):
        prompt = "the lazy dog " * rng.randrange(40) + str(rng.randrange(100))
        request = {"inputs": prompt, "max_new_tokens": rng.randint(1, 60)}
        if rng.random() < 0.5:
            request |= {"do_sample": True, "seed": rng.getrandbits(32)}
        if rng.random() < 0.1:
            request |= {"response_format": {"type": "json_object", "schema": DIGITS}}
            request |= {"max_new_tokens": 20}
        return request

    def _random_index(self, rng):
        """Picks an adapter, so that a few are hot and all are used."""
        return rng.randrange(rng.choice([8, ADAPTERS]))

    def _stable_index(self, rng):
        """Returns an even index, which is never churned."""
        return self._random_index(rng) & ~1

    def _churned_index(self, rng):
        return self._random_index(rng) | 3

    def _stable_name(self, rng):
        index = self._random_index(rng)
        return None if is_churned(index) else self._name(index)

    def _name(self, index):
        return f"adapter-{index}"


def watch_and_kill(server, traffic):
    """Kills the shard at intervals. Returns RSS samples of the router and of each shard."""
    router = psutil.Process(server.process.pid)
    router_rss = []
    shard_rss = []
    kills = max(1, round(SECONDS / 2 / SECONDS_BETWEEN_KILLS))
    # The last shard runs for long, so that a slow leak shows.
    for generation, seconds in enumerate([SECONDS / 2 / kills] * kills + [SECONDS / 2]):
        if generation:
            old = server.shard()
            old.kill()
            wait_until(lambda old=old: server.shard() != old and server.is_healthy(), "it is back")
        shard = server.shard()
        end = time.monotonic() + seconds
        shard_rss.append([])
        while time.monotonic() < end and not traffic.done.wait(0.25):
            router_rss.append(router.memory_info().rss)
            shard_rss[-1].append(shard.memory_info().rss)
    return router_rss, shard_rss


def quarter_medians(sizes):
    """Returns the median in MiB of each quarter but the first, in which the caches fill."""
    quarter = len(sizes) // 4
    return [median(sizes[n * quarter : (n + 1) * quarter]) / MIB for n in (1, 2, 3)]


def solo_run(reference_server, adapter_dirs, indices, request, digest):
    """Repeats a sampled request on an idle server, with the weights that served it."""
    if len(indices) > 1:
        return reference_server.generate(
            merged_adapters={"ids": [str(adapter_dirs[n]) for n in indices]}, **request
        )
    [index] = indices
    for adapter_dir in adapter_dirs[index - is_churned(index) : index + 1]:
        response = reference_server.try_generate(adapter=adapter_dir, **request)
        if digest in (None, response.headers["x-adapter-digest"]):
            return response.json()
    raise AssertionError(f"adapter {index} answered with weights that it never had")


def open_files(server):
    """Counts the router's file descriptors, without those of its clients and idle sandboxes."""
    router = psutil.Process(server.process.pid)
    fd_dir = Path(f"/proc/{router.pid}/fd")
    sandbox_pids = [sandbox.pid for sandbox in server.sandboxes()]
    sandbox_pipes = {os.readlink(f"/proc/{pid}/fd/{fd}") for pid in sandbox_pids for fd in (0, 1)}

    def belongs_to_sandbox(fd):
        info = Path(f"/proc/{router.pid}/fdinfo/{fd.name}").read_text()
        is_pidfd = any(f"\nPid:\t{pid}\n" in info for pid in sandbox_pids)
        return is_pidfd or os.readlink(fd) in sandbox_pipes

    num_fds = sum(not belongs_to_sandbox(fd) for fd in fd_dir.iterdir())
    return num_fds - len(router.net_connections("tcp"))


def assert_usage_is_exact(server, expected):
    """Compares the tenants' usage with their responses, which do not report cache hits."""
    billed_usage = defaultdict(Counter)
    for row in usage_rows(server):
        if row["tenant"]:
            counts = {count: row[count] for count in COUNTS if count != "cached_tokens"}
            billed_usage[row["tenant"], row["version"]].update(counts)
    assert billed_usage == expected
    total = sum(expected.values(), Counter())
    print(f"The usage of the tenants' {total['requests']} requests equals their responses")


def assert_everything_is_freed(server, empty, num_open_files):
    assert all(server.unload(name).is_success for name in server.names())
    assert all(server.with_key(key).http.delete(route("policy")).is_success for key in TENANTS)
    wait_until(lambda: not list(server.data_home.rglob("adapter_*")), "the uploads are gone")
    wait_until(lambda: server.status() == empty, "every tier is empty")
    wait_until(lambda: not list(server.scratch.rglob("*.packed")), "the disk cache is empty")
    for gauge in ("kv_cache_usage_perc", "num_requests_running", "num_requests_waiting"):
        assert server.metric(f"vllm:{gauge}") == 0
    assert len(list(server.scratch.glob("lorabay-*"))) == 1
    assert len(server.shards()) == 1
    assert len(server.sandboxes()) <= 4  # Two for grammars, and two for chat templates.
    wait_until(lambda: open_files(server) <= num_open_files, "no file is left open")


@pytest.mark.slow
def test_soak(launch, server, llama, hub, adapter, tmp_path):
    adapter_dirs = make_adapters(llama, tmp_path)
    sources = [
        hub.publish(f"soak/{index}", adapter_dir) if index % 10 == 9 else adapter_dir
        for index, adapter_dir in enumerate(adapter_dirs)
    ]
    truncated = adapter("truncated")
    too_large = adapter("too-large", r=128)
    os.truncate(truncated / "adapter_model.safetensors", 5000)
    tenants = tmp_path / "tenants.json"
    keys = RotatingKeys(tenants)
    soaked = launch(llama, *FLAGS, "--tenants", tenants, "--admin-key", "admin").with_key("admin")
    traffic = Traffic(soaked, sources, [truncated, too_large], keys)
    empty = soaked.status()
    for tenant in range(len(TENANTS)):
        traffic.push(random.Random(tenant), tenant)
    num_open_files = wait_until(lambda: open_files(soaked), "no file closes during the count")
    for index, source in enumerate(sources):
        assert soaked.load(f"adapter-{index}", source).is_success

    with ThreadPoolExecutor(CLIENTS + 2) as pool:
        clients = [pool.submit(traffic.run_client, seed) for seed in range(CLIENTS)]
        clients.append(pool.submit(traffic.run_operator))
        clients.append(pool.submit(traffic.run_key_rotation))
        try:
            router_rss, shard_rss = watch_and_kill(soaked, traffic)
        finally:
            traffic.done.set()
    for client in clients:
        client.result()

    kills = len(shard_rss) - 1
    counts = traffic.counts
    del counts["responses"]
    print(f"\n{SECONDS:.0f} s, {ADAPTERS} adapters, {CLIENTS} clients, {kills} shards killed")
    print(f"{counts.total()} requests ended: {dict(counts.most_common())}")
    print(f"{soaked.metric('lorabay_generated_tokens_total'):.0f} tokens")
    for tier in ("pool", "host", "disk"):
        evictions = soaked.metric("lorabay_adapter_evictions_total", tier=tier)
        print(f"{evictions:.0f} evictions from the {tier} tier")
        assert evictions > 0
    memory = {"router": quarter_medians(router_rss)}
    memory |= {
        f"shard {generation + 1}": quarter_medians(sizes)
        for generation, sizes in enumerate(shard_rss)
    }
    for name, sizes in memory.items():
        print(f"MiB in the {name}, by quarter:", *(f"{size:.1f}" for size in sizes))

    assert soaked.metric("lorabay_shard_restarts_total") == kills
    assert traffic.samples and counts["split"] and counts["rotate_keys"]
    assert_usage_is_exact(soaked, traffic.usage)
    for indices, request, body, digest in traffic.samples:
        assert_same_output(body, solo_run(server, adapter_dirs, indices, request, digest))
    print(f"{len(traffic.samples)} sampled responses equal their solo runs")
    assert_everything_is_freed(soaked, empty, num_open_files)
    print("Every byte and block is free")
    assert all(sizes[-1] < sizes[0] + 8 for sizes in memory.values()), "memory grows"
