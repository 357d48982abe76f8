"""Measures one adapter's loss on an example, and compares its greedy answer with the example's."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from lorabay.client.batch import Server
from lorabay.client.batch.digests import Digests
from lorabay.client.evaluation.examples import Content, Example, Message
from lorabay.client.prompt_logprobs import (
    PROMPT_LOGPROBS_FIELDS,
    PROMPT_ONLY_FIELDS,
    read_prompt_logprobs,
)
from lorabay.utils.errors import UserError

# An answer may be this much longer than the example's, so that a wrong one can still be read.
_EXTRA_TOKENS = 32
# Lower runs sooner, and live requests have 0.
_PRIORITY = 1


@dataclass(frozen=True)
class Score:
    total_loss: float
    num_tokens: int
    answer: str | None
    is_match: bool | None
    """It is None if the example has no answer."""


class Scorer:
    """Scores examples with the adapter's own tokenizer and chat template, on the server."""

    def __init__(self, adapter: str, max_tokens: int | None) -> None:
        self.adapter = adapter
        self._max_tokens = max_tokens
        self._digests: Digests | None = None
        self._eos_token = ""
        self._max_model_len = 0

    async def prepare(self, server: Server) -> None:
        """Reads the tokenizer's settings, and so fails early if the adapter cannot be served."""
        response = await self._post(server, "/tokenize", prompt="a", return_eos_token=True)
        self._eos_token = response.get("eos_token") or ""
        self._max_model_len = response["max_model_len"]

    async def score(self, server: Server, example: Example) -> Score:
        """Tokenizes and masks the example as TRL's `SFTTrainer` does by default."""
        whole = example.whole
        if isinstance(whole, str) and not whole.endswith(self._eos_token):
            whole += self._eos_token
        token_ids = await self._tokenize(server, example, whole, is_prompt=False)
        prompt_ids = []
        if example.prompt:
            prompt_ids = await self._tokenize(server, example, example.prompt, is_prompt=True)
        # Tokens may merge across the boundary, so the completion starts where the two diverge.
        completion_start = _common_prefix_length(prompt_ids, token_ids)

        logprobs = await self._logprobs(server, token_ids)
        start = 0 if example.scores_prompt else completion_start
        scored = [logprob for logprob in logprobs[start:] if logprob is not None]
        if not scored:
            raise UserError("it has no token to score")
        if not example.prompt or example.expected is None:
            return Score(-sum(scored), len(scored), answer=None, is_match=None)

        max_tokens = self._max_tokens or len(token_ids) - completion_start + _EXTRA_TOKENS
        max_tokens = min(max_tokens, self._max_model_len - len(prompt_ids))
        answer = await self._answer(server, example, max_tokens)
        # A completion may spell out its end-of-sequence token, which no answer shows.
        expected = answer_text(example.expected).removesuffix(self._eos_token).rstrip()
        return Score(-sum(scored), len(scored), answer, answer == expected)

    async def _tokenize(
        self, server: Server, example: Example, content: Content, is_prompt: bool
    ) -> list[int]:
        fields: dict[str, Any] = {"prompt": content}
        if not isinstance(content, str):
            fields = {"messages": content, "add_generation_prompt": is_prompt}
        response = await self._post(server, "/tokenize", **fields, **example.template_fields)
        return list(response["tokens"])

    async def _logprobs(self, server: Server, token_ids: list[int]) -> list[float | None]:
        fields = {**PROMPT_LOGPROBS_FIELDS, **PROMPT_ONLY_FIELDS, "priority": _PRIORITY}
        response = await self._post(server, "/v1/completions", prompt=token_ids, **fields)
        return read_prompt_logprobs(response) or []

    async def _answer(self, server: Server, example: Example, max_tokens: int) -> str:
        fields = {"temperature": 0, "max_tokens": max_tokens, "priority": _PRIORITY}
        if isinstance(example.prompt, str):
            response = await self._post(server, "/v1/completions", prompt=example.prompt, **fields)
            return answer_text(response["choices"][0]["text"])
        fields |= example.template_fields
        response = await self._post(
            server, "/v1/chat/completions", messages=example.prompt, **fields
        )
        return answer_text(response["choices"][0]["message"])

    async def _post(self, server: Server, route: str, **fields: Any) -> dict[str, Any]:
        response = await server.post(route, {"model": self.adapter, **fields})
        if response.status != 200:
            raise UserError(response.error)
        self._digests = self._digests or response.digests
        if response.digests != self._digests:
            raise UserError("its weights changed during the evaluation")
        return dict(json.loads(response.text))


def answer_text(answer: str | Message) -> str:
    """Returns the text by which answers are compared, without the whitespace around it.

    A message's tool calls count, whatever the order of their arguments. Its reasoning does not."""
    if isinstance(answer, str):
        return answer.strip()
    content = answer.get("content") or ""
    if isinstance(content, list):
        content = "".join(part.get("text", "") for part in content)
    calls = [_tool_call_text(call["function"]) for call in answer.get("tool_calls") or []]
    return "\n".join([content.strip(), *calls]).strip()


def _common_prefix_length(first: list[int], second: list[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


def _tool_call_text(function: dict[str, Any]) -> str:
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        # A call that was cut off has no valid JSON.
        with suppress(ValueError):
            arguments = json.loads(arguments)
    return f"{function['name']}({json.dumps(arguments, sort_keys=True, ensure_ascii=False)})"
