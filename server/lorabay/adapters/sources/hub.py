"""The Hugging Face Hub."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lorabay.adapters import config, weights
from lorabay.adapters.sources.limits import UNLIMITED, SizeLimits
from lorabay.errors import AdapterError, AdapterNotFound, SourceUnavailable, kind_of
from lorabay.files import VOCABULARY_FILES

# No part can be `..`, as each becomes a part of a path.
_PART = r"\w[\w.+=-]*"
ID = re.compile(
    rf"(?P<repo>{_PART}/{_PART})(/(?P<subfolder>{_PART}(/{_PART})*))?"
    rf"(@(?P<revision>{_PART}(/{_PART})*))?"
)
_UNREADABLE = "it is not a local folder, nor a Hub repository that this caller may read"


def download(id: str, token: str | bool | None, into: Path, limits: SizeLimits = UNLIMITED) -> Path:
    """`token` is as in huggingface_hub: None for the server's own, False for none."""
    from huggingface_hub import errors, hf_hub_download

    parts = ID.fullmatch(id)
    assert parts
    repo = parts["repo"]
    # Not into the shared cache, which would give a private adapter to a caller without a token.
    where: dict[str, Any] = {"subfolder": parts["subfolder"], "token": token, "cache_dir": into}

    def fetch(name: str, revision: str | None) -> Path | None:
        with _explained(name, revision):
            try:
                file = hf_hub_download(repo, name, revision=revision, dry_run=True, **where)
            except errors.RemoteEntryNotFoundError:
                return None
            limits.check(name, file.file_size)
            path = hf_hub_download(repo, name, revision=file.commit_hash, dry_run=False, **where)
        return Path(path)

    if not (first := fetch(config.FILE, parts["revision"])):
        raise AdapterNotFound(f"the Hub has no {config.FILE} there")
    # The cache is laid out as repository/snapshots/commit. One commit must supply every file.
    commit = first.relative_to(into).parts[2]
    any(fetch(name, commit) for name in weights.FILES)
    for name in VOCABULARY_FILES:
        fetch(name, commit)
    return first.parent


@contextmanager
def _explained(name: str, revision: str | None) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except AdapterError:
        raise
    except errors.RevisionNotFoundError as error:
        raise AdapterNotFound(f"its Hub repository has no revision {revision}") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise AdapterNotFound(_UNREADABLE) from error
    except Exception as error:
        is_wrapped = isinstance(error, errors.LocalEntryNotFoundError)
        cause = (error.__cause__ or error) if is_wrapped else error
        response = getattr(cause, "response", None)
        if response is not None and response.status_code in (401, 403, 404):
            raise AdapterNotFound(_UNREADABLE) from error
        reason = kind_of(cause) if response is None else f"status {response.status_code}"
        raise SourceUnavailable(f"downloading {name} from the Hub failed ({reason})") from error
