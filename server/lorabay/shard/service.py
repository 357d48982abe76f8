"""Offers a shard over gRPC, on a Unix socket."""

import gc
from concurrent.futures import ThreadPoolExecutor

import grpc
import torch

from lorabay.model_loader.checkpoint import Checkpoint
from lorabay.proto import shard_pb2 as pb
from lorabay.shard.device import enter
from lorabay.shard.settings import ShardSettings
from lorabay.shard.shard import Shard
from lorabay.utils.errors import StartupError
from lorabay.utils.memory import trim_heap

# Threads start as calls need them, and the router bounds its calls. None may wait for a thread,
# since a merge waits for the same call in the other shards.
_THREADS = 4096


def start(settings: ShardSettings, checkpoint: Checkpoint) -> grpc.Server:
    # The kernels have their own threads, which loading adapters should not crowd out.
    torch.set_num_threads(1)
    shard = Shard(settings, checkpoint)
    # A full collection would otherwise walk all of torch's objects, in the middle of a step.
    gc.collect()
    gc.freeze()
    trim_heap()
    unary, stream = grpc.unary_unary_rpc_method_handler, grpc.stream_stream_rpc_method_handler
    methods = {
        "Info": (unary, lambda request, _: shard.info, pb.InfoRequest.FromString),
        "DownloadAdapter": (
            unary,
            lambda request, _: shard.download(request),
            pb.DownloadRequest.FromString,
        ),
        "CheckSource": (
            unary,
            lambda request, _: shard.check_source(request),
            pb.SourceCheck.FromString,
        ),
        "EncodeImage": (
            unary,
            lambda request, context: shard.encode_image(request, context.is_active),
            pb.ImageRequest.FromString,
        ),
        "MoveAdapters": (
            stream,
            lambda moves, _: map(shard.move, moves),
            pb.MoveRequest.FromString,
        ),
        "ExecuteSteps": (stream, lambda steps, _: shard.execute_steps(steps), pb.Step.FromString),
    }
    handlers = {
        name: kind(method, parse, lambda reply: reply.SerializeToString())
        for name, (kind, method, parse) in methods.items()
    }
    server = grpc.server(
        ThreadPoolExecutor(_THREADS, initializer=enter, initargs=(shard.device,)),
        [grpc.method_handlers_generic_handler("lorabay.Shard", handlers)],
        options=[("grpc.max_receive_message_length", -1)],
    )
    try:
        server.add_insecure_port(f"unix:{settings.scratch}/shard-{settings.rank}.sock")
    except RuntimeError as error:
        raise StartupError(f"cannot make a socket in {settings.scratch}; set TMPDIR") from error
    server.start()
    return server
