"""`lorabay.Client`."""

import asyncio
import json
import os
from collections.abc import Mapping, Sequence
from numbers import Integral
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Unpack

from tqdm import tqdm

from lorabay.client import uploads
from lorabay.client.api.options import (
    ChatOptions,
    ClassifierOptions,
    EmbeddingOptions,
    SamplingOptions,
    ScoreOptions,
    check_keywords,
)
from lorabay.client.api.outputs import Classification, Embedding, Output, read_outputs
from lorabay.client.batch import Server
from lorabay.client.batch.errors import Interruption
from lorabay.client.http import call, connect, run
from lorabay.utils.errors import UserError

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import PreTrainedTokenizerBase

Prompt = str | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]
AdapterId = str | os.PathLike[str] | None

_OUTPUTS_AT_ONCE = 256
_MAX_RETRIES = 6
_SECONDS_BEFORE_PROGRESS = 2


class Client:
    """Calls a server that is running. Whatever it refuses raises `lorabay.Error`."""

    def __init__(self, url: str, api_key: str | None = None) -> None:
        self.url, self._key = url, api_key

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        adapter: AdapterId | Sequence[AdapterId] = None,
        **options: Unpack[SamplingOptions],
    ) -> list[Output]:
        """Continues texts or lists of token ids. Each prompt has `n` outputs in a row.

        `adapter` is one id, or one for each prompt. `None` is the base model."""
        check_keywords(options, SamplingOptions)
        scoring = {"logprobs": 0 if options.get("logprobs") else None}
        bodies = [{**options, **scoring, "prompt": each} for each in _listed(prompts, Integral)]
        return self._complete("/v1/completions", bodies, adapter)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        adapter: AdapterId | Sequence[AdapterId] = None,
        **options: Unpack[ChatOptions],
    ) -> list[Output]:
        """Answers one conversation or several, as `generate` continues prompts."""
        check_keywords(options, ChatOptions)
        bodies = [{**options, "messages": each} for each in _listed(messages, Mapping)]
        return self._complete("/v1/chat/completions", bodies, adapter)

    def embed(
        self,
        texts: Prompt | Sequence[Prompt],
        adapter: AdapterId | Sequence[AdapterId] = None,
        **options: Unpack[EmbeddingOptions],
    ) -> list[Embedding]:
        """One embedding for each text or list of token ids."""
        check_keywords(options, EmbeddingOptions)
        bodies = [{**options, "input": each} for each in _listed(texts, Integral)]
        return [
            Embedding(reply["data"][0]["embedding"], id, reply.get("adapter_version"))
            for reply, id in self._ask("/v1/embeddings", bodies, adapter)
        ]

    def classify(
        self,
        texts: Prompt | Sequence[Prompt],
        adapter: AdapterId | Sequence[AdapterId] = None,
        **options: Unpack[ClassifierOptions],
    ) -> list[Classification]:
        """One classification for each text or list of token ids."""
        check_keywords(options, ClassifierOptions)
        bodies = [{**options, "input": each} for each in _listed(texts, Integral)]
        return [
            Classification(
                **{
                    key: reply["data"][0].get(key)
                    for key in ("label", "probs", "tokens", "entities")
                },
                adapter=id,
                adapter_version=reply.get("adapter_version"),
            )
            for reply, id in self._ask("/classify", bodies, adapter)
        ]

    def score(
        self,
        query: str,
        documents: str | Sequence[str],
        adapter: AdapterId | Sequence[AdapterId] = None,
        **options: Unpack[ScoreOptions],
    ) -> list[float]:
        """Each document's relevance: a reranker's score, or the similarity of two embeddings."""
        check_keywords(options, ScoreOptions)
        bodies = [
            {**options, "text_1": query, "text_2": each} for each in _listed(documents, Integral)
        ]
        return [reply["data"][0]["score"] for reply, _ in self._ask("/score", bodies, adapter)]

    def push(
        self,
        name: str,
        adapter: "PeftModel | str | os.PathLike[str]",
        tokenizer: "PreTrainedTokenizerBase | None" = None,
    ) -> int:
        """Uploads a directory, or a PEFT model's active adapter, and returns its version.

        A model that has new tokens or its own chat template comes with its `tokenizer`."""
        if isinstance(adapter, str | os.PathLike):
            if tokenizer is not None:
                raise TypeError("a directory's tokenizer must be saved in it")
            return self._push_folder(name, Path(adapter))
        from lorabay.client.api.saving import save_adapter

        vocab_size = json.loads(call(self.url, "/info", key=self._key))["vocab_size"]
        with TemporaryDirectory() as temporary:
            folder = save_adapter(adapter, tokenizer, Path(temporary), vocab_size)
            return self._push_folder(name, folder)

    def versions(self, name: str) -> dict[str, Any]:
        """What `GET /adapters/NAME` answers."""
        return uploads.versions(self.url, name, self._key)

    def rollback(self, name: str, version: int | None = None) -> int:
        """Makes a version current and returns it: by default, the one that the current replaced."""
        return uploads.rollback(self.url, name, version, self._key)

    def delete(self, name: str) -> None:
        """Removes a name with its versions, or as `NAME@2` one that is not current."""
        uploads.delete(self.url, name, self._key)

    def _push_folder(self, name: str, folder: Path) -> int:
        stored = uploads.push(self.url, name, folder, self._key, _SECONDS_BEFORE_PROGRESS)
        return int(stored["version"])

    def _complete(
        self, route: str, bodies: list[dict[str, Any]], adapter: AdapterId | Sequence[AdapterId]
    ) -> list[Output]:
        replies = self._ask(route, [body | {"return_token_ids": True} for body in bodies], adapter)
        return [output for reply, id in replies for output in read_outputs(reply, id)]

    def _ask(
        self, route: str, bodies: list[dict[str, Any]], adapter: AdapterId | Sequence[AdapterId]
    ) -> list[tuple[dict[str, Any], str | None]]:
        """Each reply comes with its adapter's id."""
        is_one = adapter is None or isinstance(adapter, str | os.PathLike)
        adapters: Any = [adapter] * len(bodies) if is_one else adapter
        if len(adapters) != len(bodies):
            raise ValueError(f"there are {len(bodies)} prompts, but {len(adapters)} adapters")
        ids = [each and os.fspath(each) for each in adapters]
        for body, id in zip(bodies, ids, strict=True):
            body["model"] = "__base_model__" if id is None else id
        return list(zip(run(self._post_all(route, bodies)), ids, strict=True))

    async def _post_all(self, route: str, bodies: list[dict[str, Any]]) -> list[dict[str, Any]]:
        replies: dict[int, dict[str, Any]] = {}
        waiting = iter(enumerate(bodies))

        async def work(server: Server, progress: Any) -> None:
            for index, body in waiting:
                reply = await server.post(route, body)
                if reply.status != 200:
                    place = f"prompt {index}: " if len(bodies) > 1 else ""
                    raise UserError(place + reply.error)
                replies[index] = json.loads(reply.text)
                progress.update()

        async def show_time(progress: Any) -> None:
            while True:
                await asyncio.sleep(1)
                progress.update(0)

        samples = max(bodies[0].get("n") or 1, 1) if bodies else 1
        with tqdm(
            total=len(bodies), unit="prompt", miniters=0, delay=_SECONDS_BEFORE_PROGRESS
        ) as progress:
            async with connect(self.url, self._key) as session:
                server = Server(session, self.url, _MAX_RETRIES, lambda _: None, may_restart=False)
                count = min(len(bodies), max(_OUTPUTS_AT_ONCE // samples, 1))
                workers = [asyncio.create_task(work(server, progress)) for _ in range(count)]
                tasks = [*workers, asyncio.create_task(show_time(progress))]
                try:
                    await asyncio.gather(*workers)
                except Interruption as error:
                    raise UserError(error.cause) from None
                finally:
                    for task in tasks:
                        task.cancel()
                    await asyncio.gather(*tasks, return_exceptions=True)
        return [replies[index] for index in range(len(bodies))]


def _listed(given: Any, part: type) -> list[Any]:
    """One prompt is a text or a list of `part`. Either may come as a tensor or a column."""
    if isinstance(given, Mapping):
        raise TypeError("expected a list, not a mapping; of a tokenizer's output, give `input_ids`")
    if isinstance(given, str):
        return [given]
    items = list(given.tolist() if hasattr(given, "tolist") else given)
    return [items] if items and isinstance(items[0], part) else items
