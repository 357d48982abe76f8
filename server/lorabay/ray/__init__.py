"""Runs whole lorabay servers as the replicas of a Ray Serve application.

    client ──> Ray's proxy ──> Ingress ── 1. lease ──> Replica, which Ray chooses by adapter
                                  └────── 2. HTTP ───> that replica's `lorabay serve`

Ray sees each request as an open lease, by which it balances, autoscales and drains the replicas.
Bodies and keys go straight to the server, which applies its own limits and access control.
"""

from collections.abc import Mapping
from typing import Any

from ray import serve
from ray.serve.schema import LoggingConfig

from lorabay.ray.ingress import Ingress
from lorabay.ray.replica import Replica
from lorabay.utils.errors import UserError

__all__ = ["build_app"]

_REQUIRED_ARGS = {
    "model_id": "the base model",
    "adapter_registry": "s3://bucket/prefix or a directory that all nodes share",
}
_REFUSED_ARGS = {
    "api_key": "Ray logs its config, so set LORABAY_API_KEY where Ray starts",
    "admin_key": "Ray logs its config, so set LORABAY_ADMIN_KEY where Ray starts",
    "hostname": "each server listens on its node's address, and clients use http_options.host",
}
_SHARED_OPTIONS: dict[str, Any] = {
    # Each server limits its own queues, and shares them fairly among tenants. In a queue of Ray's,
    # one tenant's flood would hold up the others, and paused requests would block `/resume`.
    "max_ongoing_requests": 100_000,
    # Open streams have this long to finish when Ray scales down.
    "graceful_shutdown_timeout_s": 600,
    # The servers log each request.
    "logging_config": LoggingConfig(enable_access_log=False),
}
_RAY_SETTINGS = {
    # A gRPC call ends when its caller dies, so a dead ingress leaves no lease open.
    "RAY_SERVE_USE_GRPC_BY_DEFAULT": "1",
    # Nothing here blocks the event loop, so switching threads would only cost time.
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    # After the default of 0.1 s, Ray would move an adapter off a replica that is only slow.
    "RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "1",
}


def build_app(args: Mapping[str, Any]) -> serve.Application:
    """Builds the application. Apart from the two options below, `args` are flags of `serve`."""
    flags = {name.replace("-", "_"): value for name, value in args.items()}
    adapters_per_replica = _pop_integer(flags, "adapters_per_replica", default=256, minimum=1)
    stream_interval_ms = _pop_integer(flags, "stream_interval_ms", default=50, minimum=0)
    for name, reason in _REFUSED_ARGS.items():
        if name in flags:
            raise UserError(f"remove `{name}` from args: {reason}")
    for name, meaning in _REQUIRED_ARGS.items():
        if not flags.get(name):
            raise UserError(f"set `{name}` in args to {meaning}")

    replica = serve.deployment(Replica).options(health_check_period_s=2, **_SHARED_OPTIONS)
    ingress = serve.deployment(Ingress).options(
        ray_actor_options={
            "num_cpus": 0,
            # On a worker node, it would take all replicas' requests down with that node.
            "resources": {"node:__internal_head__": 0.001},
            "runtime_env": {"env_vars": _RAY_SETTINGS},
        },
        **_SHARED_OPTIONS,
    )
    base_model = str(flags.get("served_model_name") or flags["model_id"])
    replicas = replica.bind(flags, adapters_per_replica)
    return ingress.bind(replicas, base_model, stream_interval_ms / 1000)


def _pop_integer(flags: dict[str, Any], name: str, default: int, minimum: int) -> int:
    text = str(flags.pop(name, default))  # On the command line of `serve run`, all are strings.
    if not text.isdecimal() or int(text) < minimum:
        raise UserError(f"`{name}` must be a whole number of at least {minimum}, not {text!r}")
    return int(text)
