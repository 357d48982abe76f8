"""Lists the keywords of a client's methods, which are the fields of the routes that they call."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, Literal, TypedDict

from lorabay.utils.errors import UserError

_BOOLEAN_OPTIONS = ("logprobs", "prompt_logprobs")  # vLLM's are numbers of top logprobs
_REPLACEMENTS = {
    "merged_adapters": "adapter=MergedAdapters(...)",
    "lora_request": "adapter",
    "model": "adapter",
}


class CommonOptions(TypedDict, total=False):
    timeout: float | None
    """The most seconds that the whole call may take. `None` stands for the client's timeout."""
    priority: int
    add_special_tokens: bool
    truncate_prompt_tokens: int
    cache_salt: str
    api_token: str
    user: str


class SamplingOptions(CommonOptions, total=False):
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
    logprobs: bool
    prompt_logprobs: bool
    response_format: Mapping[str, Any]
    structured_outputs: Mapping[str, Any]


class ChatOptions(SamplingOptions, total=False):
    max_completion_tokens: int
    tools: Sequence[Mapping[str, Any]]
    tool_choice: str | Mapping[str, Any]
    parallel_tool_calls: bool
    reasoning_effort: str
    include_reasoning: bool
    prediction: Mapping[str, Any]
    add_generation_prompt: bool
    continue_final_message: bool
    documents: Sequence[Mapping[str, str]]
    chat_template_kwargs: Mapping[str, Any]
    mm_processor_kwargs: Mapping[str, Any]


class PoolingOptions(CommonOptions, total=False):
    truncation_side: Literal["left", "right"]
    prompt_name: str


class EmbeddingOptions(PoolingOptions, total=False):
    dimensions: int
    normalize: bool


class ClassifierOptions(PoolingOptions, total=False):
    use_activation: bool


class ScoreOptions(ClassifierOptions, total=False):
    instruction: str
    chat_template_kwargs: Mapping[str, Any]


def request_fields(options: Mapping[str, Any], options_type: type) -> dict[str, Any]:
    """Returns the options that go to the server. It checks only those that the server cannot."""
    # The server would ignore a misspelt option as an unknown field.
    if unknown := options.keys() - options_type.__annotations__.keys():
        name = min(unknown)
        advice = f"; use `{_REPLACEMENTS[name]}`" if name in _REPLACEMENTS else ""
        raise TypeError(f"unexpected keyword argument {name!r}{advice}")
    for name in _BOOLEAN_OPTIONS:
        if not isinstance(options.get(name, False), bool):
            raise TypeError(f"`{name}` must be True or False")
    n = options.get("n")
    if n is not None and not (isinstance(n, Real) and n % 1 == 0 and float(n) >= 1):
        raise UserError(f"`n` must be a whole number of at least 1, not {n!r}")
    return {name: value for name, value in options.items() if name != "timeout"}


def check_timeout(timeout: object) -> float | None:
    if timeout is None:
        return None
    if isinstance(timeout, bool) or not isinstance(timeout, Real):
        raise TypeError(f"`timeout` must be a number of seconds or None, not {timeout!r}")
    if not float(timeout) > 0:  # NaN fails this too.
        raise ValueError(f"`timeout` must be above 0 seconds, not {timeout!r}")
    return float(timeout)
