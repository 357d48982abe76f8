"""The Hugging Face Hub."""

import re
from pathlib import Path

from lorabay.adapters import config, weights
from lorabay.errors import AdapterNotFound, SourceUnavailable
from lorabay.files import VOCABULARY_FILES

_PART = r"\w[\w.+=-]*"
ID = re.compile(
    rf"(?P<repo>{_PART}/{_PART})(/(?P<subfolder>{_PART}(/{_PART})*))?(@(?P<revision>\w[\w./-]*))?"
)


def download(id: str, token: str | bool | None, into: Path) -> Path:
    """`token` is as in huggingface_hub: None for the server's own, False for none."""
    from huggingface_hub import errors, hf_hub_download

    parts = ID.fullmatch(id)
    assert parts

    def fetch(name: str, revision: str | None) -> Path | None:
        # Not into the shared cache, which would give a private adapter to a caller without a token.
        try:
            path = hf_hub_download(
                parts["repo"],
                name,
                subfolder=parts["subfolder"],
                revision=revision,
                token=token,
                cache_dir=into,
            )
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.RevisionNotFoundError as error:
            raise AdapterNotFound(f"its Hub repository has no revision {revision}") from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise AdapterNotFound(_UNREADABLE) from error
        except Exception as error:
            cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
            response = getattr(cause, "response", None)
            if response is not None and response.status_code in (401, 403, 404):
                raise AdapterNotFound(_UNREADABLE) from error
            # Only the kind of failure: a message might quote the token.
            reason = type(cause or error).__name__
            reason = reason if response is None else f"status {response.status_code}"
            raise SourceUnavailable(f"the Hub failed to deliver {name} ({reason})") from error
        return Path(path)

    if not (first := fetch(config.FILE, parts["revision"])):
        raise AdapterNotFound(f"the Hub has no {config.FILE} there")
    # The cache is laid out as repository/snapshots/commit. One commit must supply every file.
    commit = first.relative_to(into).parts[2]
    any(fetch(name, commit) for name in weights.FILES)
    for name in VOCABULARY_FILES:
        fetch(name, commit)
    return first.parent


_UNREADABLE = "it is not a local folder, nor a Hub repository that this caller may read"
