"""Implements `lorabay.Client`."""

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
from lorabay.client.endpoint import Endpoint
from lorabay.client.http import call, connect, run
from lorabay.utils.errors import UserError

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import PreTrainedTokenizerBase

Prompt = str | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]
AdapterId = str | os.PathLike[str] | None

_MAX_CONCURRENT_SEQUENCES = 256
_MAX_RETRIES = 6
_SECONDS_BEFORE_PROGRESS = 2


class Client:
    """Calls a server that is running. Whatever it refuses raises `lorabay.Error`.

    With the admin's key, `tenant` names a tenant to act as."""

    def __init__(self, url: str, api_key: str | None = None, tenant: str | None = None) -> None:
        self._endpoint = Endpoint(url, api_key, tenant)

    @property
    def url(self) -> str:
        return self._endpoint.url

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        adapter: AdapterId | Sequence[AdapterId] = None,
        **options: Unpack[SamplingOptions],
    ) -> list[Output]:
        """Continues texts or lists of token ids. Each prompt gets `n` consecutive outputs.

        `adapter` is one id, or one for each prompt. `None` is the base model."""
        check_keywords(options, SamplingOptions)
        logprobs = {"logprobs": 0 if options.get("logprobs") else None}
        bodies = [
            {**options, **logprobs, "prompt": prompt} for prompt in _as_prompts(prompts, Integral)
        ]
        return self._complete("/v1/completions", bodies, adapter)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        adapter: AdapterId | Sequence[AdapterId] = None,
        **options: Unpack[ChatOptions],
    ) -> list[Output]:
        """Answers one conversation or several, as `generate` continues prompts."""
        check_keywords(options, ChatOptions)
        bodies = [{**options, "messages": chat} for chat in _as_prompts(messages, Mapping)]
        return self._complete("/v1/chat/completions", bodies, adapter)

    def embed(
        self,
        texts: Prompt | Sequence[Prompt],
        adapter: AdapterId | Sequence[AdapterId] = None,
        **options: Unpack[EmbeddingOptions],
    ) -> list[Embedding]:
        """Returns one embedding for each text or list of token ids."""
        check_keywords(options, EmbeddingOptions)
        bodies = [{**options, "input": text} for text in _as_prompts(texts, Integral)]
        return [
            Embedding(response["data"][0]["embedding"], adapter_id, response.get("adapter_version"))
            for response, adapter_id in self._request_all("/v1/embeddings", bodies, adapter)
        ]

    def classify(
        self,
        texts: Prompt | Sequence[Prompt],
        adapter: AdapterId | Sequence[AdapterId] = None,
        **options: Unpack[ClassifierOptions],
    ) -> list[Classification]:
        """Returns one classification for each text or list of token ids."""
        check_keywords(options, ClassifierOptions)
        bodies = [{**options, "input": text} for text in _as_prompts(texts, Integral)]
        classifications = []
        for response, adapter_id in self._request_all("/classify", bodies, adapter):
            result = response["data"][0]
            classification = Classification(
                label=result.get("label"),
                probs=result.get("probs"),
                tokens=result.get("tokens"),
                entities=result.get("entities"),
                adapter=adapter_id,
                adapter_version=response.get("adapter_version"),
            )
            classifications.append(classification)
        return classifications

    def score(
        self,
        query: str,
        documents: str | Sequence[str],
        adapter: AdapterId | Sequence[AdapterId] = None,
        **options: Unpack[ScoreOptions],
    ) -> list[float]:
        """Returns each document's relevance: a reranker's score, or the embeddings' similarity."""
        check_keywords(options, ScoreOptions)
        bodies = [
            {**options, "text_1": query, "text_2": text}
            for text in _as_prompts(documents, Integral)
        ]
        return [
            response["data"][0]["score"]
            for response, _ in self._request_all("/score", bodies, adapter)
        ]

    def push(
        self,
        name: str,
        adapter: "PeftModel | str | os.PathLike[str]",
        tokenizer: "PreTrainedTokenizerBase | None" = None,
    ) -> int:
        """Uploads a directory, a GGUF file or a PEFT model's adapter, and returns its version.

        Pass the `tokenizer` too if the model has new tokens or its own chat template."""
        if isinstance(adapter, str | os.PathLike):
            if tokenizer is not None:
                raise TypeError("a directory's tokenizer must be saved in it")
            return self._push_path(name, Path(adapter))
        from lorabay.client.api.saving import save_adapter

        vocab_size = json.loads(call(self._endpoint, "/info"))["vocab_size"]
        with TemporaryDirectory() as temporary:
            directory = save_adapter(adapter, tokenizer, Path(temporary), vocab_size)
            return self._push_path(name, directory)

    def versions(self, name: str) -> dict[str, Any]:
        """Returns a name's stored versions, as `GET /adapters/NAME` does."""
        return uploads.versions(self._endpoint, name)

    def rollback(self, name: str, version: int | None = None) -> int:
        """Makes a version current and returns it: by default, the one that the current replaced."""
        return uploads.rollback(self._endpoint, name, version)

    def delete(self, name: str) -> None:
        """Removes a name with its versions, or as `NAME@2` one that is not current."""
        uploads.delete(self._endpoint, name)

    def _push_path(self, name: str, path: Path) -> int:
        stored = uploads.push(self._endpoint, name, path, _SECONDS_BEFORE_PROGRESS)
        return int(stored["version"])

    def _complete(
        self, route: str, bodies: list[dict[str, Any]], adapter: AdapterId | Sequence[AdapterId]
    ) -> list[Output]:
        responses = self._request_all(
            route, [body | {"return_token_ids": True} for body in bodies], adapter
        )
        outputs: list[Output] = []
        for response, adapter_id in responses:
            outputs.extend(read_outputs(response, adapter_id))
        return outputs

    def _request_all(
        self, route: str, bodies: list[dict[str, Any]], adapter: AdapterId | Sequence[AdapterId]
    ) -> list[tuple[dict[str, Any], str | None]]:
        """Sends each body to its adapter, and returns each response with that adapter's id."""
        is_shared = adapter is None or isinstance(adapter, str | os.PathLike)
        adapters: Any = [adapter] * len(bodies) if is_shared else adapter
        if len(adapters) != len(bodies):
            raise ValueError(f"there are {len(bodies)} prompts, but {len(adapters)} adapters")
        ids = [entry and os.fspath(entry) for entry in adapters]
        for body, adapter_id in zip(bodies, ids, strict=True):
            body["model"] = "__base_model__" if adapter_id is None else adapter_id
        return list(zip(run(self._post_all(route, bodies)), ids, strict=True))

    async def _post_all(self, route: str, bodies: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Posts the bodies concurrently, and returns the responses in order."""
        responses: dict[int, dict[str, Any]] = {}
        waiting = iter(enumerate(bodies))

        async def send_waiting(server: Server, progress: Any) -> None:
            for index, body in waiting:
                response = await server.post(route, body)
                if response.status != 200:
                    prefix = f"prompt {index}: " if len(bodies) > 1 else ""
                    raise UserError(prefix + response.error)
                responses[index] = json.loads(response.text)
                progress.update()

        async def refresh_elapsed_time(progress: Any) -> None:
            while True:
                await asyncio.sleep(1)
                progress.update(0)

        num_samples = max(bodies[0].get("n") or 1, 1) if bodies else 1
        with tqdm(
            total=len(bodies), unit="prompt", miniters=0, delay=_SECONDS_BEFORE_PROGRESS
        ) as progress:
            async with connect(self._endpoint) as session:
                server = Server(session, self.url, _MAX_RETRIES, lambda _: None, may_restart=False)
                num_workers = min(len(bodies), max(_MAX_CONCURRENT_SEQUENCES // num_samples, 1))
                workers = [
                    asyncio.create_task(send_waiting(server, progress)) for _ in range(num_workers)
                ]
                tasks = [*workers, asyncio.create_task(refresh_elapsed_time(progress))]
                try:
                    await asyncio.gather(*workers)
                except Interruption as error:
                    raise UserError(error.cause) from None
                finally:
                    for task in tasks:
                        task.cancel()
                    await asyncio.gather(*tasks, return_exceptions=True)
        return [responses[index] for index in range(len(bodies))]


def _as_prompts(prompts: Any, item_type: type) -> list[Any]:
    """Turns one prompt or several into a list of prompts.

    One prompt is a text or a list of `item_type`. Lists may come as tensors or dataset columns."""
    if isinstance(prompts, Mapping):
        raise TypeError("expected a list, not a mapping; of a tokenizer's output, give `input_ids`")
    if isinstance(prompts, str):
        return [prompts]
    items = list(prompts.tolist() if hasattr(prompts, "tolist") else prompts)
    return [items] if items and isinstance(items[0], item_type) else items
