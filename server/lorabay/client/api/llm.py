"""Implements `lorabay.LLM`, a client that starts its own server."""

import os
from collections.abc import Mapping
from typing import Any, Self

from lorabay.client.api.client import Client
from lorabay.client.api.options import check_timeout
from lorabay.client.embedded import EmbeddedServer, to_arguments


class LLM(Client):
    """Starts a server, which stops with `close`, with the `with` block, or with this process.

    `timeout` is that of `Client`. The other keywords are the flags of `lorabay serve`, such as
    `dtype="float32"`."""

    def __init__(
        self, model: str | os.PathLike[str], *, timeout: float | None = None, **flags: Any
    ) -> None:
        check_timeout(timeout)  # before the server's start, which takes long
        arguments = [f"--model-id={os.fspath(model)}", *to_arguments(flags)]
        # At `info`, the server would log a line for each request.
        self._server = EmbeddedServer(arguments, log_level="warn")
        super().__init__(self._server.url, _client_key(flags), timeout=timeout)

    def close(self) -> None:
        """Returns once the server's processes and temporary files are gone."""
        self._server.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _client_key(flags: Mapping[str, Any]) -> str | None:
    """Returns the key with the most rights among those that the server is given."""
    candidates = [
        flags.get("admin_key"),
        os.environ.get("LORABAY_ADMIN_KEY"),
        flags.get("api_key"),
        os.environ.get("LORABAY_API_KEY"),
        os.environ.get("VLLM_API_KEY"),
    ]
    for keys in candidates:
        if keys:
            return keys if isinstance(keys, str) else str(keys[0])
    return None
