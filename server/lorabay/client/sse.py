"""Parses the server-sent events of OpenAI's streams."""

import json
from collections.abc import AsyncIterator
from typing import Any

import aiohttp

from lorabay.client.http import error_message
from lorabay.utils.errors import UserError


async def read_chunks(response: aiohttp.ClientResponse) -> AsyncIterator[dict[str, Any]]:
    """Yields each chunk as it arrives. An error event raises `UserError`."""
    async for line in _read_lines(response.content):
        data = line.removeprefix(b"data:").strip()
        if not line.startswith(b"data:") or data == b"[DONE]":
            continue
        text = data.decode(errors="replace")
        try:
            chunk = dict(json.loads(text))
        except (ValueError, TypeError):
            raise UserError(f"the stream has an invalid chunk: {text[:200]}") from None
        if chunk.get("error"):
            raise UserError(error_message(response.status, text))
        yield chunk


async def _read_lines(content: aiohttp.StreamReader) -> AsyncIterator[bytes]:
    """Yields whole lines. aiohttp's `readline` would refuse one with a long prompt's token ids."""
    parts: list[bytes] = []
    async for data in content.iter_any():
        *line_ends, rest = data.split(b"\n")
        for line_end in line_ends:
            yield b"".join([*parts, line_end])
            parts.clear()
        parts.append(rest)
