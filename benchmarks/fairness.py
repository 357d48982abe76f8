"""Measures how much of its throughput one tenant keeps while another floods the server.

The other tenant sends one request at a time, and each needs the resource that is being flooded."""

import asyncio
import itertools
import json
import random
import shutil
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp
import psutil

from benchmarks.contenders import MB, Lorabay
from benchmarks.loads import Load
from benchmarks.models import TINY_LLAMA, Adapters, link_adapter
from benchmarks.report import Figures
from benchmarks.runner import Benchmark
from harness.adapters import edit_config
from harness.models import SMOL, SMOLVLM

_CHAT = "/v1/chat/completions"
_COMPLETIONS = "/v1/completions"
_OUTPUT_TOKENS = 32
_ADAPTERS = Adapters(2, ranks=[8])
_MS_ALONE = 3000
_MS_BEFORE_MEASURING = 2500  # this outlasts a cycle of the adapter pool
_MS_BESIDE = 6000


@dataclass
class Tenant:
    """Sends one tenant's requests."""

    lorabay: Lorabay
    session: aiohttp.ClientSession

    @property
    def adapters(self) -> list[Path]:
        return self.lorabay.setup.adapter_paths(_ADAPTERS)

    async def post(self, route: str, **body: Any) -> None:
        async with self.session.post(route, json=body) as response:
            assert response.status == 200, await response.text()
            await response.read()

    async def chat(self, content: Any = "", **fields: Any) -> None:
        content = content or f"Tell me about the number {random.randrange(10**6)}."
        body = {"messages": [{"role": "user", "content": content}], "temperature": 0}
        await self.post(_CHAT, **body, max_tokens=_OUTPUT_TOKENS, ignore_eos=True, **fields)

    async def upload(self, name: str, directory: Path) -> None:
        form = aiohttp.FormData()
        for file in directory.iterdir():
            form.add_field(file.name, file.read_bytes(), filename=file.name)
        async with self.session.put(f"/adapters/{name}", data=form) as response:
            assert response.ok, await response.text()

    def new_adapter(self, **config: Any) -> Path:
        directory = self.lorabay.directory / f"{random.getrandbits(64):x}"
        link_adapter(self.adapters[0], directory)
        edit_config(directory, lora_alpha=8 + random.random(), **config)
        return directory


Client = Callable[[Tenant], Awaitable[None]]


# The floods. Each of a flood's connections calls one of these again and again.


async def _long_output(tenant: Tenant) -> None:
    """Generates on an adapter that no other connection uses."""
    directory = tenant.new_adapter()
    length = tenant.lorabay.setup.size(4000, tiny=200)
    body = {"model": str(directory), "prompt": [1], "max_tokens": length, "ignore_eos": True}
    await tenant.post(_COMPLETIONS, **body)


async def _huge_chats(tenant: Tenant) -> None:
    messages = [{"role": "user", "content": "a b"}] * 46_000
    body = json.dumps({"messages": messages}).encode()
    headers = {"Content-Type": "application/json"}
    while True:
        async with tenant.session.post(_CHAT, data=body, headers=headers) as response:
            assert response.status == 400, await response.text()


async def _unread_response(tenant: Tenant) -> None:
    async with tenant.session.post("/tokenize", json={"inputs": "a " * 200_000}):
        await asyncio.Event().wait()


async def _slow_image(tenant: Tenant) -> None:
    """Names an image on a server that never answers."""

    async def read_and_ignore(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(asyncio.CancelledError):
            await reader.read()
        writer.close()

    server = await asyncio.start_server(read_and_ignore, "127.0.0.1", 0)
    image = {"url": f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/"}
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": image}]}]
    try:
        async with tenant.session.post(_CHAT, json={"messages": messages}) as response:
            assert "fetching it took over" in await response.text()
    finally:
        server.close()


async def _large_schema(tenant: Tenant) -> None:
    names = [f"{random.getrandbits(64):x}" for _ in range(200)]
    properties = {name: {"type": "string", "pattern": f"^{name}[a-z]+$"} for name in names}
    schema = {"type": "object", "properties": properties, "required": names}
    await tenant.post(_COMPLETIONS, prompt=[1], max_tokens=1, structured_outputs={"json": schema})


async def _pissa_upload(tenant: Tenant) -> None:
    await tenant.upload("pissa", tenant.new_adapter(init_lora_weights="pissa"))


async def _svd_merge(tenant: Tenant) -> None:
    await tenant.post(_COMPLETIONS, prompt=[1], max_tokens=1, **_new_merge(tenant, "svd"))


async def _upload_with_added_token(tenant: Tenant) -> None:
    directory = tenant.new_adapter()
    model = tenant.lorabay.model_path()
    shutil.copyfile(model / "tokenizer.json", directory / "tokenizer.json")
    config = json.loads((model / "tokenizer_config.json").read_text())
    added = {len(tenant.lorabay.setup.tokenizer): {"content": f"<{directory.name}>"}}
    config["added_tokens_decoder"] = config.get("added_tokens_decoder", {}) | added
    (directory / "tokenizer_config.json").write_text(json.dumps(config))
    await tenant.upload(directory.name, directory)


# The other tenant's requests. Each generates `_OUTPUT_TOKENS`.


async def _chat(tenant: Tenant) -> None:
    await tenant.chat(model=str(tenant.adapters[0]))


async def _tokenize_and_chat(tenant: Tenant) -> None:
    await tenant.post("/tokenize", prompt="Count these tokens. " * 2000)
    await _chat(tenant)


async def _chat_with_image(tenant: Tenant) -> None:
    from harness.vision import picture, png, user_message  # needs Pillow

    [message] = user_message(png(picture(random.randrange(10**6))), "Describe it.")
    await tenant.chat(message["content"])


async def _chat_with_schema(tenant: Tenant) -> None:
    name = f"{random.getrandbits(32):x}"
    schema = {"properties": {name: {"type": "string", "minLength": 2000}}, "required": [name]}
    await tenant.chat(structured_outputs={"json": schema | {"type": "object"}})


async def _upload_and_chat(tenant: Tenant) -> None:
    await tenant.upload("latest", tenant.new_adapter())
    await tenant.chat(model="latest")


async def _chat_with_merge(tenant: Tenant) -> None:
    await tenant.chat(**_new_merge(tenant, "linear"))


def _new_merge(tenant: Tenant, strategy: str) -> dict[str, Any]:
    ids = [str(path) for path in tenant.adapters[:2]]
    recipe = {"ids": ids, "weights": [random.random(), 1], "merge_strategy": strategy}
    return {"merged_adapters": recipe}


def beside_flood(lorabay: Lorabay, flood: Client, connections: int, request: Client) -> Figures:
    """Times the other tenant's requests alone, and then beside the flood."""
    return asyncio.run(_beside_flood(lorabay, flood, connections, request))


async def _beside_flood(
    lorabay: Lorabay, flood: Client, connections: int, request: Client
) -> Figures:
    def seconds(milliseconds: int) -> float:
        return lorabay.setup.size(milliseconds, tiny=100) / 1000

    async def repeat(tenant: Tenant) -> None:
        while True:
            await flood(tenant)

    router = lorabay.processes()[0]
    async with _connect(lorabay, "flooder") as flooder, _connect(lorabay, "other") as other:
        await request(other)
        _wait_until_idle(lorabay)
        alone = await _time_requests(partial(request, other), seconds(_MS_ALONE))
        memory_before = router.memory_info().rss
        floods = [asyncio.create_task(repeat(flooder)) for _ in range(connections)]
        await asyncio.sleep(seconds(_MS_BEFORE_MEASURING))
        beside = await _time_requests(partial(request, other), seconds(_MS_BESIDE))
        growth = router.memory_info().rss - memory_before
        for task in floods:
            task.cancel()
        for outcome in await asyncio.gather(*floods, return_exceptions=True):
            if isinstance(outcome, Exception):
                raise outcome
    speed_alone, speed_beside = (_OUTPUT_TOKENS * len(run) / sum(run) for run in (alone, beside))
    return {
        "% kept": 100 * speed_beside / speed_alone,
        "tokens/s alone": speed_alone,
        "tokens/s beside": speed_beside,
        "longest request s": max(beside),
        "router's growth MB": growth / MB,
    }


async def _time_requests(request: Callable[[], Awaitable[None]], seconds: float) -> list[float]:
    """Sends one request after another until the time is up, and returns how long each took."""
    times = [time.perf_counter()]
    while times[-1] - times[0] < seconds:
        await request()
        times.append(time.perf_counter())
    return [end - start for start, end in itertools.pairwise(times)]


@asynccontextmanager
async def _connect(lorabay: Lorabay, name: str) -> AsyncIterator[Tenant]:
    headers = {"Authorization": f"Bearer {name}"}
    async with aiohttp.ClientSession(lorabay.server.url, headers=headers) as session:
        yield Tenant(lorabay, session)


def _wait_until_idle(lorabay: Lorabay) -> None:
    """Waits for the work that an earlier flood has left, which would slow the solo run."""

    def cpu_seconds() -> float:
        total = 0.0
        for process in psutil.Process(lorabay.server.process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                total += sum(process.cpu_times()[:4])
        return total

    before = 0.0
    while (now := cpu_seconds()) - before > 0.03:
        before = now
        time.sleep(0.2)


def add_tenants(lorabay: Lorabay) -> None:
    directory = str(lorabay.setup.directory)
    tenants = [{"name": key, "key": key, "adapter_dir": directory} for key in ("flooder", "other")]
    file = lorabay.directory / "tenants.json"
    file.write_text(json.dumps(tenants))
    lorabay.flags += f" --tenants {file} --admin-key admin"
    lorabay.api_key = "admin"


def _floods(floods: dict[str, tuple[Client, int, Client]]) -> dict[str, Any]:
    # The colon puts each in a group of its own, so that none is compared with another.
    return {
        f"{name}:": partial(beside_flood, flood=flood, connections=connections, request=request)
        for name, (flood, connections, request) in floods.items()
    }


_TEXT_FLAGS = "--max-active-adapters 4 --max-reply-memory 256MiB"
_IMAGE_FLAGS = (
    '--allowed-media-domains 127.0.0.1 --mm-processor-kwargs {"size":{"longest_edge":512}}'
)
_ONE_TOKEN = Load(None, requests=1000, concurrency=1, prompt_tokens=4, output_tokens=1)

FAIRNESS_TABLE = [
    Benchmark(
        "fairness",
        SMOL,
        once=_floods(
            {
                "long outputs": (_long_output, 8, _chat),
                "huge chats": (_huge_chats, 4, _chat),
                "unread responses": (_unread_response, 11, _tokenize_and_chat),
                "new schemas": (_large_schema, 60, _chat_with_schema),
                "SVD merges": (_svd_merge, 2, _chat_with_merge),
                "added tokens": (_upload_with_added_token, 4, _upload_and_chat),
                "PiSSA uploads": (_pissa_upload, 2, _upload_and_chat),
            }
        ),
        contenders={"lorabay": Lorabay(_TEXT_FLAGS, prepare=add_tenants)},
    ),
    Benchmark(
        "fairness",
        SMOLVLM,
        once=_floods({"slow images": (_slow_image, 32, _chat_with_image)}),
        contenders={"lorabay": Lorabay(_IMAGE_FLAGS, prepare=add_tenants)},
    ),
    # On a tiny model, a request's time is nearly all the server's own overhead.
    Benchmark("overhead", TINY_LLAMA, {"one token": _ONE_TOKEN}),
]
