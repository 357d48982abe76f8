"""Describes a server, and who calls it."""

import time
from dataclasses import dataclass, field
from urllib.parse import quote


@dataclass(frozen=True)
class Deadline:
    """Limits the time of all requests that one call makes."""

    timeout: float
    start: float = field(default_factory=time.monotonic)

    def remaining_seconds(self) -> float:
        return self.start + self.timeout - time.monotonic()


@dataclass(frozen=True)
class Endpoint:
    url: str
    key: str | None = field(default=None, repr=False)
    tenant: str | None = None
    """The tenant that the admin's key acts as."""
    deadline: Deadline | None = None

    def headers(self) -> dict[str, str]:
        headers = {}
        if self.key:
            headers["Authorization"] = f"Bearer {self.key.strip()}"
        # An empty name is sent too, and refused. If `--tenant "$UNSET"` were dropped, the command
        # would change the operator's adapters.
        if self.tenant is not None:
            headers["X-Lorabay-Tenant"] = quote(self.tenant, safe="", errors="surrogateescape")
        return headers
