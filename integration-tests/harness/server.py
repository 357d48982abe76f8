"""Runs the real launcher as a child process on loopback, and sends it requests."""

import copy
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from urllib.parse import quote

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

LORABAY = [sys.executable, "-m", "lorabay"]
TIMEOUT = 300
# Keeps the servers that commands start away from the user's real registry and weight cache.
_DATA_HOME = tempfile.TemporaryDirectory(prefix="test-data-")


def isolated_environment(**overrides):
    """Returns an environment without credentials or access to the Hub, S3 or instance metadata."""
    dropped = ("HF_", "AWS_", "HUGGING", "OTEL_", "OTLP_", "LOG_LEVEL")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
    return inherited | {
        "CUDA_VISIBLE_DEVICES": "",
        "XDG_DATA_HOME": _DATA_HOME.name,
        "LORABAY_WEIGHT_CACHE_DIR": f"{_DATA_HOME.name}/weights",
        "HF_HUB_OFFLINE": "1",
        "HF_ENDPOINT": "http://127.0.0.1:9",
        "HF_TOKEN_PATH": os.devnull,
        "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
        "S3_ENDPOINT_URL": overrides.get("AWS_ENDPOINT_URL", "http://127.0.0.1:9"),
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        **overrides,
    }


def lorabay(*arguments, env=None, cwd=None):
    """Runs a `lorabay` command to completion, and captures its output."""
    return subprocess.run(
        [*LORABAY, *map(str, arguments)],
        env=isolated_environment(**env or {}),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
    )


def wait_until(condition, what, interval=0.01):
    """Polls `condition` and returns its first true value. The timeout only catches hangs."""
    deadline = time.monotonic() + TIMEOUT
    while True:
        with suppress(FileNotFoundError):  # The condition may walk a directory being removed.
            if value := condition():
                return value
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(interval)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def concurrently(function, items, at_once=None):
    """Maps `function` over `items` in `at_once` threads, by default one for each item."""
    items = list(items)
    with ThreadPoolExecutor(at_once or len(items)) as pool:
        return list(pool.map(function, items))


def route(name):
    """Returns the URL path that manages the adapter of that name."""
    return f"/adapters/{quote(name, safe='')}"


def response_of_stream(events):
    """Collects the events of /generate_stream into the shape that `assert_same_output` takes."""
    return {"details": {"tokens": [event["token"] for event in events]}}


class Server:
    """A `lorabay serve` process with private temporary directories. Use it as a context manager."""

    def __init__(self, model, *flags, env=None, cwd=None, command=LORABAY, wait=True):
        self._temporary = tempfile.TemporaryDirectory(prefix="test-")
        self._log = Path(self._temporary.name, "log")
        self.scratch = Path(self._temporary.name, "tmp")
        self.scratch.mkdir()
        self.data_home = Path(self._temporary.name, "data")  # Holds the default registry.
        env = {"TMPDIR": str(self.scratch), "XDG_DATA_HOME": str(self.data_home), **(env or {})}
        flags = ("--model-id", model, *flags) if model else flags
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, "serve", "--port", "0", *map(str, flags)],
                env=isolated_environment(**env),
                cwd=cwd,
                stdout=log,
                stderr=log,
            )
        if wait:
            self.url = wait_until(self._ready_url, "the server is ready")
            limits = httpx.Limits(max_connections=None)
            self.http = httpx.Client(
                base_url=self.url, timeout=TIMEOUT, limits=limits, trust_env=False
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop(signal.SIGINT)  # SIGINT does not wait for open requests.
        self._temporary.cleanup()

    @cached_property
    def openai(self):
        import openai  # which the GPU bundle leaves out

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    @cached_property
    def anthropic(self):
        import anthropic  # which the GPU bundle leaves out

        return anthropic.Anthropic(base_url=self.url, api_key="none", max_retries=0)

    @property
    def log(self):
        return self._log.read_text()

    def shard(self):
        """Waits for a shard process, and returns the one of the lowest rank."""
        return wait_until(self.shards, "the shard runs")[0]

    def shards(self):
        """Returns the running shard processes, ordered by rank."""
        by_rank = {}
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.NoSuchProcess):
                command = child.cmdline()
                if "lorabay.shard" in command:
                    rank = int(command[command.index("--rank") + 1])
                    by_rank[rank] = child
        return [by_rank[rank] for rank in sorted(by_rank)]

    def sandboxes(self):
        """Returns the router's sandbox processes, which run grammars and chat templates."""
        children = psutil.Process(self.process.pid).children()
        return [child for child in children if "lorabay.worker" in child.cmdline()]

    def cap_memory_and_time(self):
        """Sets rlimits, so that runaway memory or CPU use fails the test and spares the machine."""
        # Most of this goes to the untouched stacks of new threads.
        for process in (psutil.Process(self.process.pid), self.shard()):
            size = process.memory_info().data + (768 << 20)
            process.rlimit(psutil.RLIMIT_DATA, (size, size))
            seconds = int(sum(process.cpu_times()[:2])) + 60
            process.rlimit(psutil.RLIMIT_CPU, (seconds, seconds))

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        return self.process.wait(TIMEOUT)

    def post(self, route, headers=None, **body):
        return self.http.post(route, json=body, headers=headers)

    def try_generate(self, inputs, adapter=None, **parameters):
        """Posts to /generate, and returns the HTTP response whatever its status."""
        return self.post("/generate", **_generate_body(inputs, adapter, parameters))

    def generate(self, inputs, adapter=None, **parameters):
        """Returns the body of /generate, without the draft token counts, which vary by run."""

        def without_draft_counts(fields):
            return {key: value for key, value in fields.items() if not key.startswith("skipped")}

        response = _assert_ok(self.try_generate(inputs, adapter, **parameters))
        return response.json(object_hook=without_draft_counts)

    @contextmanager
    def stream(self, inputs, adapter=None, **parameters):
        """Yields the events of /generate_stream. Leaving early cancels the request."""
        body = _generate_body(inputs, adapter, parameters)
        with self.http.stream("POST", "/generate_stream", json=body) as response:
            lines = _assert_ok(response).iter_lines()
            yield (json.loads(line[5:]) for line in lines if line.startswith("data:"))

    def complete(self, prompt, model=None, **body):
        body = {"model": model and str(model), "prompt": prompt, "temperature": 0} | body
        return _assert_ok(self.post("/v1/completions", **body)).json()

    def chat(self, messages, model=None, **body):
        body = {"model": model and str(model), "messages": messages, "temperature": 0} | body
        return _assert_ok(self.post("/v1/chat/completions", **body)).json()

    def pool(self, route, model=None, **body):
        """Posts to a pooling route: /v1/embeddings, /classify, /v1/rerank or /score."""
        return _assert_ok(self.post(route, model=model and str(model), **body)).json()

    def metrics(self):
        """Returns each metric's samples by name, as parsed by Prometheus's client library."""
        samples = defaultdict(list)
        for family in text_string_to_metric_families(_assert_ok(self.http.get("/metrics")).text):
            assert family.type in ("gauge", "counter", "histogram")
            for sample in family.samples:
                samples[sample.name].append(sample)
        return samples

    def metric(self, name, **labels):
        """Returns the value of the only sample that has these labels."""
        samples = self.metrics()[name]
        [sample] = [sample for sample in samples if labels.items() <= sample.labels.items()]
        return sample.value

    def is_healthy(self):
        status = self.http.get("/health").status_code
        assert status in (200, 503)
        return status == 200

    def load(self, name, path, **body):
        return self.post("/v1/load_lora_adapter", lora_name=name, lora_path=str(path), **body)

    def unload(self, name):
        return self.post("/v1/unload_lora_adapter", lora_name=name)

    def upload(self, name, directory, headers=None, **query):
        """Uploads every file under `directory` as a new version of `name`."""
        parts = {}
        for path in filter(Path.is_file, directory.rglob("*")):
            file_name = str(path.relative_to(directory))
            parts[file_name] = (file_name, path.read_bytes())
        return self.http.put(route(name), files=parts, headers=headers, params=query)

    def activate(self, name, version=None, **body):
        return self.post(f"{route(name)}/activate", version=version, **body)

    def versions(self, name):
        """Returns an uploaded adapter's current version, and the list of all its versions."""
        history = _assert_ok(self.http.get(route(name))).json()
        return history["current"], [entry["version"] for entry in history["versions"]]

    def with_key(self, key):
        """Returns a client of the same server that sends this API key."""
        view = copy.copy(self)
        view.http = copy.copy(self.http)
        view.http.headers = {"Authorization": f"Bearer {key}"}
        return view

    def status(self):
        return self.http.get("/adapters").json()

    def adapter(self, id):
        """Returns the adapter's entry in /adapters, or an empty dict."""
        return next((entry for entry in self.status()["adapters"] if entry["id"] == str(id)), {})

    def names(self):
        """Returns the adapter names in /v1/models, without the base model."""
        return [card["id"] for card in self.http.get("/v1/models").json()["data"][1:]]

    def _ready_url(self):
        assert self.process.poll() is None, f"the server did not start:\n{self.log}"
        ready = re.search(r"Ready at (http://\S+:\d+)\D", self.log)
        return ready[1] if ready else None


def _generate_body(inputs, adapter, parameters):
    defaults = {
        "adapter_id": adapter and str(adapter),
        "max_new_tokens": 8,
        "details": True,
        "ignore_eos_token": True,
    }
    return {"inputs": inputs, "parameters": defaults | parameters}


def _assert_ok(response):
    assert response.status_code == 200, response.read().decode()
    return response
