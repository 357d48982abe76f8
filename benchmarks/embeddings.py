"""Texts a second with 32 adapters over HTTP, against sentence-transformers with none."""

import asyncio
import random
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle
from pathlib import Path
from statistics import median

from sentence_transformers import SentenceTransformer
from transformers import AutoModel

from benchmarks.shared import RANKS, Setup, in_turns, ratio, serve
from harness.adapters import adapt
from harness.models import MINILM, real_model
from lorabay.client.http import connect

ADAPTERS, TEXTS, AT_ONCE = 32, 512, 64
SHORTEST, LONGEST = 20, 200
PEER = "sentence-transformers"


def run(setup: Setup) -> None:
    model, folders = real_model(MINILM), [setup.folder / f"a{n}" for n in range(ADAPTERS)]
    for folder, r in zip(folders, cycle(RANKS)):
        adapt(AutoModel.from_pretrained(model), folder, 0.02, r=r, task_type="FEATURE_EXTRACTION")
    peer = SentenceTransformer(str(model), device="cpu")
    # Each of these is one token, and the tokenizer adds two.
    words = sorted(word for word in peer.tokenizer.vocab if word.isascii() and word.isalpha())
    lengths = (random.randint(SHORTEST, LONGEST) for _ in range(TEXTS))
    texts = [" ".join(random.choices(words, k=length - 2)) for length in lengths]

    def speed(embed: Callable[[], object]) -> float:
        start = time.perf_counter()
        embed()
        return TEXTS / (time.perf_counter() - start)

    with serve(model, "--adapter-dir", setup.folder) as server:
        contenders: dict[str, Callable[[], object]] = {
            PEER: lambda: peer.encode(texts),
            f"{ADAPTERS} adapters": lambda: asyncio.run(_embed(server.url, texts, folders)),
            "no adapter": lambda: asyncio.run(_embed(server.url, texts, [None])),
        }
        peer.encode(texts[:ADAPTERS])
        asyncio.run(_embed(server.url, texts[:ADAPTERS], folders))
        speeds = in_turns(
            setup.rounds, {name: partial(speed, each) for name, each in contenders.items()}
        )
    for name, figures in speeds.items():
        print(f"{name:<24}{median(figures):>8.1f} texts/s{ratio(figures, speeds[PEER]):>8.0%}")


async def _embed(url: str, texts: Sequence[str], adapters: Sequence[Path | None]) -> None:
    """One text in each request."""
    waiting = zip(texts, cycle(adapters))
    async with connect(url, None) as session:

        async def work() -> None:
            for text, adapter in waiting:
                body = {"model": str(adapter or ""), "input": text, "encoding_format": "base64"}
                async with session.post(f"{url}/v1/embeddings", json=body) as reply:
                    answer = await reply.json()
                assert SHORTEST <= answer["usage"]["prompt_tokens"] <= LONGEST

        await asyncio.gather(*(work() for _ in range(AT_ONCE)))
