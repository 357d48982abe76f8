"""Mixed traffic, churn and killed shards. `make soak` runs it for 20 minutes."""

import json
import os
import random
import shutil
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import httpx
import psutil
import torch

from harness.adapters import edit_tensors, make_adapter
from harness.reference import assert_same_output
from harness.server import route, wait_until

SECONDS = float(os.environ.get("SOAK_SECONDS", 24))
SECONDS_BETWEEN_KILLS = 120
ADAPTERS, CLIENTS, SAMPLES = 200, 12, 500
MIB = 2**20
# Pool, host and disk hold about 6, 20 and 40 of the adapters, and the KV cache half of the clients.
FLAGS = (
    *("--device-memory", "100MB", "--adapter-memory-fraction", 0.006),
    *("--adapter-host-memory", "2MB", "--adapter-disk-cache", "4MB"),
    *("--adapter-cycle-time-s", 0.1, "--max-batch-prefill-tokens", 64),
    *("--max-batch-total-tokens", 768, "--max-total-tokens", 512),
)
TENANTS = ("first", "second")  # which are also their keys
DIGITS = {"type": "array", "items": {"enum": [1, 2, 3]}, "minItems": 50}


def is_churned(index):
    """Such a name is unloaded now and then, and swaps its own weights for its neighbour's."""
    return index % 4 == 3


def make_adapters(llama, root):
    forms = [{"r": 2}, {"r": 8}, {"r": 5, "use_dora": True}, {"r": 24}, {"r": 8}]
    templates = [make_adapter(llama, root / f"form-{n}", **form) for n, form in enumerate(forms)]
    folders = [shutil.copytree(templates[n % 5], root / str(n)) for n in range(ADAPTERS)]
    for folder in folders:
        with edit_tensors(folder) as tensors:
            tensors |= {k: torch.randn_like(t) * 0.1 for k, t in tensors.items() if "lora_B" in k}
    return folders


class Traffic:
    """Each kind of request asserts the one way in which it may end."""

    def __init__(self, server, sources, bad_adapters):
        self.server, self.sources, self.bad_adapters = server, sources, bad_adapters
        self.tenants = [server.with_key(name) for name in TENANTS]
        self.pushed = {}  # by tenant and version, the index of the adapter
        self.done = threading.Event()
        self.counts, self.samples, self._lock = Counter(), [], threading.Lock()

    def run_client(self, seed):
        kinds = {self.whole: 8, self.streamed: 3, self.merged: 1, self.chat: 1}
        kinds |= {self.cancelled: 2, self.abandoned: 1, self.bad: 2, self.uploaded: 3}
        self._repeat(kinds, random.Random(seed), pause=0)

    def run_operator(self):
        kinds = {self.update: 2, self.unload: 1, self.push: 2, self.rollback: 1, self.pause: 1}
        self._repeat(kinds, random.Random(-1), pause=0.1)

    def whole(self, rng):
        index = self._index(rng)
        self._generate(rng, [index], adapter=self._name(index))

    def merged(self, rng):
        members = rng.sample([0, 1, 4, 5], 2)
        self._generate(rng, members, merged_adapters={"ids": list(map(self._name, members))})

    def streamed(self, rng):
        job, index = self._job(rng), self._index(rng) & ~1
        with self.server.stream(adapter=self._name(index), **job) as events:
            tokens = [event["token"] for event in events]
        self._keep(rng, [index], job, {"details": {"tokens": tokens}})

    def chat(self, rng):
        messages = [{"role": "user", "content": self._job(rng)["inputs"]}]
        settings = {"n": 3, "temperature": 1, "max_tokens": 20, "stop": "e"}
        reply = self.server.chat(messages, self._stable_name(rng), **settings)
        assert [bool(choice["finish_reason"]) for choice in reply["choices"]] == [True] * 3

    def cancelled(self, rng):
        with self.server.stream("x", self._stable_name(rng), max_new_tokens=400) as events:
            assert all("token" in next(events) for _ in range(rng.randrange(10)))

    def abandoned(self, rng):
        body = {"prompt": "x", "model": self._stable_name(rng), "max_tokens": 400}
        patience = httpx.Timeout(None, read=rng.uniform(0.001, 0.05))
        try:
            response = self.server.http.post("/v1/completions", json=body, timeout=patience)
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
        assert (response := send()).status_code == status, response.text

    def uploaded(self, rng):
        tenant, job = rng.randrange(len(TENANTS)), self._job(rng)
        reply = self.tenants[tenant].generate(adapter="policy", **job)
        self._keep(rng, [self.pushed[tenant, reply["adapter_version"]]], job, reply)

    def push(self, rng, tenant=None):
        tenant, index = (
            rng.randrange(len(TENANTS)) if tenant is None else tenant,
            self._index(rng) & ~1,
        )
        version = 1 + sum(owner == tenant for owner, _ in self.pushed)
        self.pushed[tenant, version] = index
        assert (
            self.tenants[tenant].upload("policy", self.sources[index]).json()["version"] == version
        )

    def rollback(self, rng):
        tenant = rng.choice(self.tenants)
        assert tenant.activate("policy", rng.choice(tenant.versions("policy")[1])).is_success

    def pause(self, rng):
        tenant = rng.choice(self.tenants)
        assert tenant.post("/pause").is_success
        time.sleep(0.05)
        assert tenant.post("/resume").is_success

    def update(self, rng):
        index = self._index(rng) | 3
        source = self.sources[index - rng.randrange(2)]
        response = self.server.load(self._name(index), source, load_inplace=True)
        assert response.is_success, response.text

    def unload(self, rng):
        index = self._index(rng) | 3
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
        job = self._job(rng)
        response = self.server.try_generate(**selector, **job)
        if is_churned(indices[0]) and "No adapter found" in response.text:
            return
        assert response.is_success, response.text
        self._keep(rng, indices, job, response.json(), response.headers["x-adapter-digest"])

    def _keep(self, rng, indices, job, reply, digest=None):
        assert len(reply["details"]["tokens"]) == job["max_new_tokens"]
        with self._lock:
            # A reservoir, so that the samples come from the whole run.
            self.counts["replies"] += 1
            if (place := rng.randrange(self.counts["replies"])) < SAMPLES:
                self.samples.append((indices, job, reply, digest))
                if len(self.samples) > SAMPLES:
                    del self.samples[place]

    def _job(self, rng):
        prompt = "the lazy dog " * rng.randrange(40) + str(rng.randrange(100))
        job = {"inputs": prompt, "max_new_tokens": rng.randint(1, 60)}
        if rng.random() < 0.5:
            job |= {"do_sample": True, "seed": rng.getrandbits(32)}
        if rng.random() < 0.1:
            job |= {"response_format": {"type": "json_object", "schema": DIGITS}}
            job |= {"max_new_tokens": 20}
        return job

    def _index(self, rng):
        """A few are hot, and all are used."""
        return rng.randrange(rng.choice([8, ADAPTERS]))

    def _stable_name(self, rng):
        return None if is_churned(index := self._index(rng)) else self._name(index)

    def _name(self, index):
        return f"adapter-{index}"


def watch_and_kill(server, traffic):
    """The router's resident memory over the whole run, and the shard's over each of its lives."""
    router, of_router, of_shards = psutil.Process(server.process.pid), [], []
    kills = max(1, round(SECONDS / 2 / SECONDS_BETWEEN_KILLS))
    # The last life is long, so that a slow leak shows.
    for life, seconds in enumerate([SECONDS / 2 / kills] * kills + [SECONDS / 2]):
        if life:
            (old := server.shard()).kill()
            wait_until(lambda old=old: server.shard() != old and server.is_healthy(), "it is back")
        shard, end = server.shard(), time.monotonic() + seconds
        of_shards.append([])
        while time.monotonic() < end and not traffic.done.wait(0.25):
            of_router.append(router.memory_info().rss)
            of_shards[-1].append(shard.memory_info().rss)
    return of_router, of_shards


def levels(sizes):
    """The median of each quarter but the first, in which caches fill."""
    quarter = len(sizes) // 4
    return [median(sizes[n * quarter : (n + 1) * quarter]) / MIB for n in (1, 2, 3)]


def solo_run(calm, folders, indices, job, digest):
    if len(indices) > 1:
        return calm.generate(merged_adapters={"ids": [str(folders[n]) for n in indices]}, **job)
    [index] = indices
    for folder in folders[index - is_churned(index) : index + 1]:
        response = calm.try_generate(adapter=folder, **job)
        if digest in (None, response.headers["x-adapter-digest"]):
            return response.json()
    raise AssertionError(f"adapter {index} answered with weights that it never had")


def open_files(server):
    """Of the router, besides its clients' connections."""
    router = psutil.Process(server.process.pid)
    return router.num_fds() - len(router.net_connections("tcp"))


def assert_everything_is_back(server, empty, files):
    assert all(server.unload(name).is_success for name in server.names())
    assert all(server.with_key(key).http.delete(route("policy")).is_success for key in TENANTS)
    wait_until(lambda: not list(server.data_home.rglob("adapter_*")), "the uploads are gone")
    wait_until(lambda: server.status() == empty, "every tier is empty")
    wait_until(lambda: not list(server.scratch.rglob("*.packed")), "the disk cache is empty")
    for gauge in ("kv_cache_usage_perc", "num_requests_running", "num_requests_waiting"):
        assert server.metric(f"vllm:{gauge}") == 0
    assert len(list(server.scratch.glob("lorabay-*"))) == 1 and len(server.shards()) == 1
    wait_until(lambda: open_files(server) <= files, "no file is left open")


def test_soak(launch, server, llama, hub, adapter, tmp_path):
    folders = make_adapters(llama, tmp_path)
    sources = [
        hub.publish(f"soak/{index}", folder) if index % 10 == 9 else folder
        for index, folder in enumerate(folders)
    ]
    truncated, too_large = adapter("truncated"), adapter("too-large", r=128)
    os.truncate(truncated / "adapter_model.safetensors", 5000)
    (tenants := tmp_path / "tenants.json").write_text(
        json.dumps([{"name": n, "key": n} for n in TENANTS])
    )
    soaked = launch(llama, *FLAGS, "--tenants", tenants, "--admin-key", "admin").with_key("admin")
    traffic, empty = Traffic(soaked, sources, [truncated, too_large]), soaked.status()
    for tenant in range(len(TENANTS)):
        traffic.push(random.Random(tenant), tenant)
    files = open_files(soaked)
    for index, source in enumerate(sources):
        assert soaked.load(f"adapter-{index}", source).is_success

    with ThreadPoolExecutor(CLIENTS + 1) as pool:
        clients = [pool.submit(traffic.run_client, seed) for seed in range(CLIENTS)]
        clients.append(pool.submit(traffic.run_operator))
        try:
            of_router, of_shards = watch_and_kill(soaked, traffic)
        finally:
            traffic.done.set()
    for client in clients:
        client.result()

    kills, counts = len(of_shards) - 1, traffic.counts
    del counts["replies"]
    print(f"\n{SECONDS:.0f} s, {ADAPTERS} adapters, {CLIENTS} clients, {kills} shards killed")
    print(f"{counts.total()} requests ended: {dict(counts.most_common())}")
    print(f"{soaked.metric('lorabay_generated_tokens_total'):.0f} tokens")
    for tier in ("pool", "host", "disk"):
        evictions = soaked.metric("lorabay_adapter_evictions_total", tier=tier)
        print(f"{evictions:.0f} evictions from the {tier} tier")
        assert evictions > 0
    memory = {"router": levels(of_router)}
    memory |= {f"shard {life + 1}": levels(sizes) for life, sizes in enumerate(of_shards)}
    for name, sizes in memory.items():
        print(f"MiB in the {name}, by quarter:", *(f"{size:.1f}" for size in sizes))

    assert soaked.metric("lorabay_shard_restarts_total") == kills and traffic.samples
    for indices, job, reply, digest in traffic.samples:
        assert_same_output(reply, solo_run(server, folders, indices, job, digest))
    print(f"{len(traffic.samples)} sampled replies equal their solo runs")
    assert_everything_is_back(soaked, empty, files)
    print("Every byte and block is back")
    assert all(sizes[-1] < sizes[0] + 8 for sizes in memory.values()), "memory grows"
