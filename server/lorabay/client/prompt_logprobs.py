"""Asks for the logprobs of a prompt's own tokens, and reads them from the response."""

from collections.abc import Mapping
from typing import Any

# This asks for each token's own logprob, without any top logprobs.
PROMPT_LOGPROBS_FIELDS = {"prompt_logprobs": 0}
# This generates nothing, which /v1/completions allows only with `echo`.
PROMPT_ONLY_FIELDS = {"max_tokens": 0, "echo": True}


def read_prompt_logprobs(response: Mapping[str, Any]) -> list[float | None] | None:
    """Returns a logprob for each prompt token, or `None` if the request did not ask for them.

    The first token's is `None`, since nothing predicts it."""
    entries = read_prompt_field(response, "prompt_logprobs")
    if entries is None:
        return None
    return [entry and next(iter(entry.values()))["logprob"] for entry in entries]


def read_prompt_field(response: Mapping[str, Any], name: str) -> Any:
    """Returns a field about the prompt. A chat has it beside its choices, a completion in them."""
    return response.get(name, response["choices"][0].get(name))
