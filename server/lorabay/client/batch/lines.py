"""Parses the input file of a job."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lorabay.client.json_lines import non_empty_lines
from lorabay.utils.errors import UserError

FORMAT_VERSION = 1
COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
ROUTES = (
    COMPLETIONS,
    CHAT,
    "/v1/embeddings",
    "/classify",
    "/v1/rerank",
    "/rerank",
    "/v1/score",
    "/score",
)
# These fields of a body select its adapter.
_SELECTION = ("model", "adapter_source", "api_token", "merged_adapters", "lora_adapters")

Record = dict[str, Any]


@dataclass(frozen=True)
class Line:
    """Holds one request of the input, or the `problem` that makes its line invalid."""

    number: int
    id: str  # ties a result to its request, so that resuming notices a changed input
    custom_id: Any
    route: str
    body: dict[str, Any]
    problem: str | None

    def selection_only(self) -> "Line":
        """Returns the line with only those fields of its body that select the adapter."""
        fields = self.body
        if isinstance(parameters := fields.get("parameters"), dict):  # LoRAX's form of /classify
            model = parameters.get("adapter_id") or fields.get("model")
            fields = fields | parameters | {"model": model}
        body = {name: fields[name] for name in _SELECTION if fields.get(name)}
        return replace(self, body=body)

    def record(self, response: Record | None, code: str = "", message: str = "") -> Record:
        """Builds the line's output record, which is an error if `code` is given."""
        error = {"code": code, "message": f"line {self.number}: {message}", "line": self.number}
        return {
            "id": self.id,
            "custom_id": self.custom_id,
            "response": response,
            "error": error if code else None,
            "format_version": FORMAT_VERSION,
        }


def read_lines(path: Path, merge: list[str] | None) -> Iterator[Line]:
    for index, (number, text) in enumerate(non_empty_lines(path)):
        yield _parse(index, number, text, merge)


def _parse(index: int, number: int, text: bytes, merge: list[str] | None) -> Line:
    body: dict[str, Any] = {}
    custom_id = None
    route = ""
    problem = None
    try:
        request = json.loads(text.decode())
        text = json.dumps(request, sort_keys=True, allow_nan=False).encode()
        custom_id = request.get("custom_id") if isinstance(request, dict) else None
        route, body = _route_and_body(request, merge)
    except (ValueError, RecursionError) as error:
        problem = f"not valid JSON: {getattr(error, 'msg', error)}"
    except UserError as error:
        problem = str(error)
    digest = hashlib.sha256(json.dumps([index, merge]).encode() + text).hexdigest()
    return Line(number, f"batch_req_{digest[:24]}", custom_id, route, body, problem)


def _route_and_body(request: Any, merge: list[str] | None) -> tuple[str, dict[str, Any]]:
    if not isinstance(request, dict) or not isinstance(request.get("body"), dict):
        raise UserError("expected an object with the request in `body`")
    body: dict[str, Any] = request["body"]
    route = request.get("url", CHAT if "messages" in body else COMPLETIONS)
    if request.get("method", "POST") != "POST" or route not in ROUTES:
        raise UserError(f"only POST is supported, to {', '.join(ROUTES)}")
    if body.get("stream"):
        raise UserError("a batch cannot `stream`")
    if merge and body.get("lora_adapters") not in (None, merge):
        raise UserError("its `lora_adapters` contradicts --lora-adapters")
    if merge:
        body = body | {"lora_adapters": merge}
    return route, body
