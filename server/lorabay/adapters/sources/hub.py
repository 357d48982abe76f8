"""The Hugging Face Hub."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

from lorabay.adapters import contents
from lorabay.adapters.sources.limits import UNLIMITED, SizeLimits
from lorabay.errors import AdapterError, AdapterNotFound, SourceUnavailable, unavailable
from lorabay.files import ADAPTER_CONFIG

# No part can be `..`, as each becomes a part of a path.
_PART = r"\w[\w.+=-]*"
ID = re.compile(
    rf"(?P<repo>{_PART}/{_PART})(/(?P<subfolder>{_PART}(/{_PART})*))?"
    rf"(@(?P<revision>{_PART}(/{_PART})*))?"
)
_UNREADABLE = "it is not a local folder, nor a Hub repository that this caller may read"
_LONGEST_WAIT_S = 2  # for a rate limit, and only once
_USUAL_WAIT_S = 10  # where the Hub does not say

# As in huggingface_hub: None for the server's own, False for none.
Token = str | bool | None

_may_wait: ContextVar[bool | None] = ContextVar("may_wait", default=None)
_installing = threading.Lock()


def download(
    id: str, token: Token, into: Path, limits: SizeLimits = UNLIMITED, commit: str | None = None
) -> tuple[Path, str]:
    """Returns the folder and the one commit that all its files come from."""
    from huggingface_hub import constants, hf_hub_download, model_info

    repo, subfolder, revision = _parts(id)
    revision = commit or revision
    with _explained(revision):
        # The shared cache would give a private adapter to a caller without the server's token.
        if constants.HF_HUB_OFFLINE and token is None:
            first = Path(hf_hub_download(repo, subfolder + ADAPTER_CONFIG, revision=revision))
            return first.parent, first.parents[subfolder.count("/")].name
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        info = model_info(
            repo, revision=revision, token=token, files_metadata=True, timeout=timeout
        )
        listed = (file for file in info.siblings or [] if file.rfilename.startswith(subfolder))
        sizes = {file.rfilename.removeprefix(subfolder): file.size for file in listed}
        if ADAPTER_CONFIG not in sizes:
            raise contents.no_adapter(f"the Hub has no {ADAPTER_CONFIG} there", sizes)
        where: dict[str, Any] = {"revision": info.sha, "token": token, "cache_dir": into}
        names = contents.to_read(sizes)

        def size(name: str) -> int:
            if (known := sizes[name]) is not None:  # some mirrors list no sizes
                return known
            return int(hf_hub_download(repo, subfolder + name, dry_run=True, **where).file_size)

        limits.check({name: size(name) for name in names})
        paths = [hf_hub_download(repo, subfolder + name, dry_run=False, **where) for name in names]
    return Path(paths[0]).parent, str(info.sha)


def check_access(id: str, token: Token) -> None:
    """By a file, since anyone may list a gated repository."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    repo, subfolder, revision = _parts(id)
    with _explained(revision):
        url = hf_hub_url(repo, subfolder + ADAPTER_CONFIG, revision=revision)
        get_hf_file_metadata(url, token=token)


def _parts(id: str) -> tuple[str, str, str | None]:
    parts = ID.fullmatch(id)
    assert parts
    return parts["repo"], f"{parts['subfolder']}/" if parts["subfolder"] else "", parts["revision"]


@contextmanager
def _explained(revision: str | None) -> Iterator[None]:
    from huggingface_hub import errors

    with _installing:
        _install_hook()
    outside = _may_wait.set(True)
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
        if isinstance(cause, errors.OfflineModeIsEnabled):
            reason = "it is not a local folder, and HF_HUB_OFFLINE is set"
            raise AdapterNotFound(reason) from error
        if (response := getattr(cause, "response", None)) is None:
            raise unavailable("the download from the Hub", cause) from error
        if (status := response.status_code) in (401, 403, 404):
            raise AdapterNotFound(_UNREADABLE) from error
        wait = _asked_wait(response) if status == 429 else None
        reason = f"the download from the Hub failed (status {status})"
        raise SourceUnavailable(reason, wait) from error
    finally:
        _may_wait.reset(outside)


@cache
def _install_hook() -> None:
    """huggingface_hub sleeps out a rate limit five times, and has no setting for that."""
    from huggingface_hub import get_session, set_client_factory

    usual = get_session()
    hooks = usual.event_hooks | {"response": [*usual.event_hooks["response"], _refuse_to_wait]}
    set_client_factory(lambda: type(usual)(event_hooks=hooks, follow_redirects=True, timeout=None))


def _refuse_to_wait(response: Any) -> None:
    if response.status_code == 429 and (may_wait := _may_wait.get()) is not None:
        wait = _asked_wait(response)
        if not may_wait or wait > _LONGEST_WAIT_S:
            raise SourceUnavailable("the Hub limits the rate of requests (status 429)", wait)
        _may_wait.set(False)


def _asked_wait(response: Any) -> int:
    from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

    if (limit := parse_ratelimit_headers(response.headers)) and limit.remaining == 0:
        return min(limit.reset_in_seconds, 2**31)
    asked = response.headers.get("Retry-After", "")
    return int(asked) if re.fullmatch("[0-9]{1,9}", asked) else _USUAL_WAIT_S
