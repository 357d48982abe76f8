"""Lists the keywords of a client's methods, which are the fields of the routes that they call."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict


class SamplingOptions(TypedDict, total=False):
    max_tokens: int
    n: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    typical_p: float
    seed: int | None
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    logit_bias: Mapping[int, float]
    allowed_token_ids: Sequence[int]
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    include_stop_str_in_output: bool
    ignore_eos: bool
    min_tokens: int
    skip_special_tokens: bool
    add_special_tokens: bool
    truncate_prompt_tokens: int
    logprobs: bool
    response_format: Mapping[str, Any]
    structured_outputs: Mapping[str, Any]
    cache_salt: str
    api_token: str
    user: str


class ChatOptions(SamplingOptions, total=False):
    tools: Sequence[Mapping[str, Any]]
    tool_choice: str | Mapping[str, Any]
    parallel_tool_calls: bool
    reasoning_effort: str
    add_generation_prompt: bool
    continue_final_message: bool
    documents: Sequence[Mapping[str, str]]
    chat_template_kwargs: Mapping[str, Any]
    mm_processor_kwargs: Mapping[str, Any]


class PoolingOptions(TypedDict, total=False):
    truncate_prompt_tokens: int
    truncation_side: Literal["left", "right"]
    add_special_tokens: bool
    prompt_name: str
    cache_salt: str
    api_token: str
    user: str


class EmbeddingOptions(PoolingOptions, total=False):
    dimensions: int
    normalize: bool


class ClassifierOptions(PoolingOptions, total=False):
    use_activation: bool


class ScoreOptions(ClassifierOptions, total=False):
    instruction: str
    chat_template_kwargs: Mapping[str, Any]


def check_keywords(options: Mapping[str, Any], options_type: type) -> None:
    """Refuses a misspelt option, which the server would ignore as an unknown field."""
    if unknown := options.keys() - options_type.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    if not isinstance(options.get("logprobs", False), bool):
        raise TypeError("`logprobs` must be True or False")
