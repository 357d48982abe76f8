"""Implements `lorabay.Client`."""

import json
import os
from collections.abc import Sequence
from datetime import date
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from lorabay.client import evaluation, uploads, usage
from lorabay.client.api.inference import InferenceClient
from lorabay.client.api.merging import MergedAdapters
from lorabay.client.api.requests import BASE_MODEL, as_adapters
from lorabay.client.concurrency import SECONDS_BEFORE_PROGRESS
from lorabay.client.endpoint import Endpoint
from lorabay.client.http import call

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import PreTrainedTokenizerBase

AdapterId = str | os.PathLike[str] | None


class Client(InferenceClient):
    """Calls a server that is running. Whatever it refuses raises `lorabay.Error`.

    With the admin's key, `tenant` names a tenant to act as. `timeout` is the most seconds that a
    call may take, unless the call has a `timeout` of its own."""

    def __init__(
        self,
        url: str,
        api_key: str | None = None,
        tenant: str | None = None,
        *,
        timeout: float | None = None,
    ) -> None:
        super().__init__(Endpoint(url, api_key, tenant), timeout)

    @property
    def url(self) -> str:
        return self._endpoint.url

    def push(
        self,
        name: str,
        adapter: "PeftModel | str | os.PathLike[str]",
        tokenizer: "PreTrainedTokenizerBase | None" = None,
        *,
        stage: bool = False,
    ) -> int:
        """Uploads a directory, a GGUF file or a PEFT model's adapter, and returns its version.

        Pass the `tokenizer` too if the model has new tokens or its own chat template. With
        `stage`, the version takes no traffic until it is promoted."""
        endpoint = self._begin_call()
        if isinstance(adapter, str | os.PathLike):
            if tokenizer is not None:
                raise TypeError("a directory's tokenizer must be saved in it")
            return _push_path(endpoint, name, Path(adapter), stage)
        from lorabay.client.api.saving import save_adapter

        vocab_size = json.loads(call(endpoint, "/info"))["vocab_size"]
        with TemporaryDirectory() as temporary:
            directory = save_adapter(adapter, tokenizer, Path(temporary), vocab_size)
            return _push_path(endpoint, name, directory, stage)

    def versions(self, name: str) -> dict[str, Any]:
        """Returns a name's stored versions, as `GET /adapters/NAME` does."""
        return uploads.versions(self._begin_call(), name)

    def pull(self, adapter: str, directory: str | os.PathLike[str]) -> int:
        """Downloads `NAME@2`, or a name's current version, and returns its number."""
        from lorabay.client import downloads

        return downloads.pull(self._begin_call(), adapter, Path(directory), SECONDS_BEFORE_PROGRESS)

    def evaluate(
        self,
        adapters: AdapterId | Sequence[AdapterId],
        data: str | os.PathLike[str],
        max_tokens: int | None = None,
    ) -> dict[str, Any]:
        """Compares adapters on a JSON Lines file, as `lorabay adapters eval --json` does."""
        ids = []
        for adapter in as_adapters(adapters, count=1):
            if isinstance(adapter, MergedAdapters):
                raise TypeError("`evaluate` takes ids; `save` the merge, and push its directory")
            ids.append(BASE_MODEL if adapter is None else adapter)
        return evaluation.evaluate(self._begin_call(), ids, Path(data), max_tokens)

    def promote(self, name: str, version: int, share: float | None = None) -> None:
        """Gives a version all traffic, or with `share` that part and the current one the rest."""
        uploads.promote(self._begin_call(), name, version, share)

    def rollback(self, name: str, version: int | None = None) -> int:
        """Gives a version all traffic, and returns it.

        By default, that ends a split, or else returns to the version that was replaced."""
        return uploads.rollback(self._begin_call(), name, version)

    def delete(self, name: str) -> None:
        """Removes a name with its versions, or as `NAME@2` one that takes no traffic."""
        uploads.delete(self._begin_call(), name)

    def usage(
        self, start: date | str | None = None, end: date | str | None = None
    ) -> list[dict[str, Any]]:
        """Returns the rows of `GET /usage` for the days from `start` to `end`, both included."""
        return usage.fetch(self._begin_call(), start, end)


def _push_path(endpoint: Endpoint, name: str, path: Path, stage: bool) -> int:
    stored = uploads.push(endpoint, name, path, SECONDS_BEFORE_PROGRESS, stage)
    return int(stored["version"])
