"""Describes a server, and who calls it."""

from dataclasses import dataclass, field
from urllib.parse import quote


@dataclass(frozen=True)
class Endpoint:
    url: str
    key: str | None = field(default=None, repr=False)
    tenant: str | None = None
    """The tenant that the admin's key acts as."""

    def headers(self) -> dict[str, str]:
        headers = {}
        if self.key:
            headers["Authorization"] = f"Bearer {self.key.strip()}"
        # An empty name is sent too, and refused. If `--tenant "$UNSET"` were dropped, the command
        # would change the operator's adapters.
        if self.tenant is not None:
            headers["X-Lorabay-Tenant"] = quote(self.tenant, safe="", errors="surrogateescape")
        return headers
