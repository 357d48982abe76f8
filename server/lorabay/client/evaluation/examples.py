"""Reads a JSON Lines file of examples in the dataset formats of TRL's `SFTTrainer`."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lorabay.client.json_lines import non_empty_lines
from lorabay.utils.errors import UserError

Message = dict[str, Any]
# An example's parts are all texts, or all conversations.
Content = str | list[Message]

_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_MEDIA_COLUMNS = ("image", "images", "video", "videos", "audio", "audios")


@dataclass(frozen=True)
class Example:
    line: int
    whole: Content
    """The text or conversation that is scored."""
    prompt: Content | None
    """What the adapter is asked, if the example has an answer to compare with."""
    expected: str | Message | None
    scores_prompt: bool
    """Whether the loss covers the prompt too. In TRL it does, unless the example has a `prompt`."""
    template_fields: dict[str, Any]
    """The `tools` and `chat_template_kwargs` that the chat template gets."""


def read_examples(path: Path) -> list[Example]:
    examples = []
    for number, text in non_empty_lines(path):
        try:
            examples.append(_parse(number, json.loads(text.decode())))
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise UserError(f"{path}, line {number}: not valid JSON: {cause}") from None
        except UserError as error:
            raise UserError(f"{path}, line {number}: {error}") from None
    if not examples:
        raise UserError(f"{path} has no examples")
    return examples


def _parse(line: int, row: Any) -> Example:
    if not isinstance(row, dict):
        raise UserError("expected one JSON object on each line")
    # `datasets` writes null for the columns that a row lacks.
    row = {column: value for column, value in row.items() if value is not None}
    if media := [column for column in _MEDIA_COLUMNS if row.get(column)]:
        raise UserError(f"it has `{media[0]}`, and only text can be evaluated")
    if "prompt" in row and "completion" in row:
        return _prompt_and_completion(line, row)
    for column in ("messages", "conversations"):
        if column in row:
            messages = _conversation(row, column)
            has_answer = len(messages) > 1 and messages[-1]["role"] == "assistant"
            return Example(
                line,
                whole=messages,
                prompt=messages[:-1] if has_answer else None,
                expected=messages[-1] if has_answer else None,
                scores_prompt=True,
                template_fields=_template_fields(row),
            )
    if isinstance(row.get("text"), str):
        return Example(line, row["text"], None, None, scores_prompt=True, template_fields={})
    found = ", ".join(f"`{column}`" for column in row) or "no columns"
    raise UserError(f"expected `messages`, `prompt` and `completion`, or `text`, but found {found}")


def _prompt_and_completion(line: int, row: dict[str, Any]) -> Example:
    prompt = row["prompt"]
    completion = row["completion"]
    if isinstance(prompt, str) and isinstance(completion, str):
        whole = prompt + completion
        return Example(line, whole, prompt, completion, scores_prompt=False, template_fields={})
    if isinstance(prompt, str) or isinstance(completion, str):
        raise UserError("`prompt` and `completion` must both be texts, or both lists of messages")
    messages = _conversation(row, "prompt")
    replies = _conversation(row, "completion")
    return Example(
        line,
        whole=messages + replies,
        prompt=messages,
        expected=replies[0],
        scores_prompt=False,
        template_fields=_template_fields(row),
    )


def _conversation(row: dict[str, Any], column: str) -> list[Message]:
    """Reads a list of messages. As in TRL, ShareGPT's keys are renamed, but not its roles."""
    entries = row[column]
    if not (entries and isinstance(entries, list) and all(type(item) is dict for item in entries)):
        raise UserError(f"`{column}` must be a list of messages")
    messages = [
        {_SHAREGPT_KEYS.get(key, key): value for key, value in entry.items()} for entry in entries
    ]
    for message in messages:
        if "role" not in message:
            raise UserError(f"a message in `{column}` has no `role`")
        content = message.get("content")
        for part in content if isinstance(content, list) else []:
            if not isinstance(part, dict) or part.get("type") != "text":
                raise UserError(
                    f"`{column}` has a part that is not text, and only text can be evaluated"
                )
    return messages


def _template_fields(row: dict[str, Any]) -> dict[str, Any]:
    tools = row.get("tools")
    fields = {
        "tools": json.loads(tools) if tools and isinstance(tools, str) else tools,
        "chat_template_kwargs": row.get("chat_template_kwargs"),
    }
    return {name: value for name, value in fields.items() if value}
