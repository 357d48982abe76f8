"""Serves a shard over gRPC, on a Unix socket."""

import gc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import torch

from lorabay.model_loader.checkpoint import Checkpoint
from lorabay.proto import shard_pb2 as pb
from lorabay.shard.device import enter
from lorabay.shard.settings import ShardSettings
from lorabay.shard.shard import Shard
from lorabay.utils.errors import StartupError
from lorabay.utils.fair_queue import run_in_background
from lorabay.utils.memory import trim_heap

# Threads start as calls need them, and the router bounds its calls. No call may wait for a
# thread, since a merge waits for the same call in the other shards.
_MAX_THREADS = 4096


def start(settings: ShardSettings, checkpoint: Checkpoint) -> grpc.Server:
    """Loads the model, and starts to serve the `Shard` service of proto/shard.proto."""
    # The kernels have their own threads, which loading adapters should not crowd out.
    torch.set_num_threads(1)
    shard = Shard(settings, checkpoint)
    # A full collection would otherwise walk all of torch's objects, in the middle of a step.
    gc.collect()
    gc.freeze()
    trim_heap()
    server = grpc.server(
        ThreadPoolExecutor(_MAX_THREADS, initializer=enter, initargs=(shard.device,)),
        [grpc.method_handlers_generic_handler("lorabay.Shard", _handlers(shard))],
        options=[("grpc.max_receive_message_length", -1)],
    )
    try:
        server.add_insecure_port(f"unix:{settings.socket_path}")
    except RuntimeError as error:
        raise StartupError(f"cannot make a socket in {settings.scratch}; set TMPDIR") from error
    server.start()
    return server


def _handlers(shard: Shard) -> dict[str, Any]:
    """Maps each RPC's name to its handler, which gets the request and the call's context."""

    def in_background(request: Any, method: Callable[..., Any], *arguments: Any) -> Any:
        def call() -> Any:
            enter(shard.device)
            return method(request, *arguments)

        return run_in_background(request.requester, call)

    return {
        "Info": _unary(pb.InfoRequest, lambda request, _: shard.info),
        "Ping": _unary(pb.PingRequest, lambda request, _: pb.PingResponse()),
        "DownloadAdapter": _unary(
            pb.DownloadRequest, lambda request, _: in_background(request, shard.download)
        ),
        "CheckSource": _unary(pb.SourceCheck, lambda request, _: shard.check_source(request)),
        "EncodeImage": _unary(
            pb.ImageRequest,
            lambda request, context: in_background(request, shard.encode_image, context.is_active),
        ),
        "MoveAdapters": _streaming(pb.MoveRequest, lambda moves, _: map(shard.move, moves)),
        "ExecuteSteps": _streaming(pb.StepMessage, lambda stream, _: shard.execute_steps(stream)),
    }


def _unary(request_type: Any, method: Callable[[Any, Any], Any]) -> Any:
    return grpc.unary_unary_rpc_method_handler(method, request_type.FromString, _serialize)


def _streaming(request_type: Any, method: Callable[[Any, Any], Any]) -> Any:
    return grpc.stream_stream_rpc_method_handler(method, request_type.FromString, _serialize)


def _serialize(response: Any) -> Any:
    return response.SerializeToString()
