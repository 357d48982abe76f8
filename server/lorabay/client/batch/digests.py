"""Notices when an adapter or the base model changes, so that no output mixes two versions."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from lorabay.client.batch.lines import Line, Record
from lorabay.utils.errors import UserError

# Maps each part of `_HEADERS` to its digest. A missing part is unknown, and None means that the
# response came from no adapter.
Digests = dict[str, str | None]

# An upload's version stands in for the digests in a record from an older release.
_VERSION = "adapter_version"
_HEADERS = {
    "model": "x-model-digest",
    "adapter": "x-adapter-digest",
    "adapter_tokenizer": "x-adapter-tokenizer-digest",
    _VERSION: "x-adapter-version",
}


def digests_in_headers(headers: Mapping[str, str]) -> Digests:
    """Reads a response's digests. The result is empty if the server is not lorabay."""
    digests = {part: headers.get(header) for part, header in _HEADERS.items()}
    return digests if any(digests.values()) else {}


def digests_in_record(record: Record) -> Digests:
    response = record.get("response") or {}
    if "digests" in response:
        return dict(response["digests"])
    # The `adapter_digest` in an older record's body was computed differently, and matches none.
    body = response.get("body")
    version = body.get(_VERSION) if isinstance(body, dict) else None
    return {_VERSION: str(version)} if version else {}


def digests_to_record(digests: Digests) -> Digests:
    """Leaves out the version, since another version may have the same weights."""
    return {part: digest for part, digest in digests.items() if part != _VERSION}


@dataclass
class UsedAdapter:
    line: Line  # the last line that it served
    digests: Digests


@dataclass
class UsedAdapters:
    """Remembers which weights have served each way in which the lines select an adapter."""

    output: Path
    by_selection: dict[str, UsedAdapter] = field(default_factory=dict)
    model_digest: str | None = None

    def remember(self, line: Line, digests: Digests) -> None:
        self.model_digest = self.model_digest or digests.get("model")
        if digests:
            self.by_selection[_selection_key(line)] = UsedAdapter(line.selection_only(), digests)

    def check(self, line: Line, digests: Digests) -> None:
        """Raises if other weights have served the line's adapter before."""
        used = self.by_selection.get(_selection_key(line))
        known = dict(used.digests) if used else {}
        if self.model_digest:
            known["model"] = self.model_digest
        changed = [part for part, digest in digests.items() if known.get(part, digest) != digest]
        if changed:
            subject = "the base model" if "model" in changed else _describe_adapter(line)
            advice = "restore it, or choose another output file"
            if "model" not in changed and digests.get(_VERSION):
                advice += ". If its traffic is split, name one version in the lines, as NAME@N"
            raise UserError(
                f"{subject} has changed since it made results in {self.output}; {advice}"
            )


def _selection_key(line: Line) -> str:
    """Identifies a line's adapter. The Hub token only gives access to it, and is left out."""
    return json.dumps(line.selection_only().body | {"api_token": None}, sort_keys=True)


def _describe_adapter(line: Line) -> str:
    name = line.body.get("model")
    if line.body.get("lora_adapters") or line.body.get("merged_adapters") or not name:
        return f"the adapter of line {line.number}"
    return f"adapter {name!r}"
