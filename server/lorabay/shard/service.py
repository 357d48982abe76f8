"""The shard's side of proto/shard.proto."""

import gc
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import torch
from loguru import logger

from lorabay import models
from lorabay.adapters.arena import Arena
from lorabay.adapters.loader import Loader
from lorabay.adapters.sources import SizeLimits, Sources
from lorabay.adapters.store import Store
from lorabay.errors import (
    AdapterError,
    AdapterNotFound,
    AdapterTooLarge,
    SourceUnavailable,
    StartError,
)
from lorabay.memory import trim_heap
from lorabay.models.checkpoint import Checkpoint
from lorabay.ops import Backend
from lorabay.proto import shard_pb2 as pb
from lorabay.shard import budget
from lorabay.shard.engine import Engine
from lorabay.shard.settings import Settings

_THREADS = 40  # more than the router's downloads and its two streams


class Shard:
    def __init__(self, settings: Settings, checkpoint: Checkpoint) -> None:
        dtype = checkpoint.choose_dtype(settings.dtype)
        free = budget.free_memory(settings, checkpoint.parameter_count() * dtype.itemsize)
        model, backend = models.load(checkpoint, dtype), _backend(dtype, settings.threads)
        block_size, elements = backend.kv_block_shape(model.heads)
        block = (block_size, elements * dtype.itemsize * len(model.blocks))
        shares = budget.divide(settings, model, dtype, free, block)

        self._info = pb.ShardInfo(
            device="cpu",
            kernels=backend.name,
            threads=backend.threads,
            dtype=str(dtype).removeprefix("torch."),
            model_sha=checkpoint.commit,
            vocabulary=checkpoint.vocabulary(),
            sampling_defaults=checkpoint.sampling_defaults(),
            max_total_tokens=shares.max_total_tokens,
            step_tokens=settings.max_batch_prefill_tokens or 256,
            steps_in_flight=1,
            block_size=block_size,
            block_count=shares.block_count,
            pool_bytes=shares.pool_bytes,
            host_bytes=shares.host_bytes,
        )
        scratch = Path(settings.scratch)
        sizes = SizeLimits(settings.max_adapter_size, settings.max_adapter_config_size)
        sources = Sources([Path(folder) for folder in settings.adapter_dirs], scratch, sizes)
        self._loader = Loader(settings.model_id, model, dtype, sources, shares.pool_bytes)
        arena = Arena(shares.arena_bytes, settings.max_active_adapters, len(model.sites))
        self._store = Store(arena, scratch)
        rows = self._info.step_tokens
        self._engine = Engine(
            model, backend, dtype, arena, self._store.resident, shares.block_count, rows
        )

    def info(self, _request: pb.InfoRequest, _context: object) -> pb.ShardInfo:
        return self._info

    def download_adapter(self, request: pb.DownloadRequest, _context: object) -> pb.DownloadReply:
        try:
            if request.HasField("merge"):
                adapter, vocabulary, source = self._loader.merge(request.merge, self._store)
            else:
                adapter, vocabulary, source = self._loader.load(request.adapter)
        except AdapterNotFound as error:
            return pb.DownloadReply(not_found=str(error))
        except SourceUnavailable as error:
            return pb.DownloadReply(unavailable=str(error))
        except AdapterTooLarge as error:
            return pb.DownloadReply(too_large=error.size)
        except AdapterError as error:
            return pb.DownloadReply(unusable=str(error))
        except Exception as error:  # one adapter must not take the others down
            logger.exception("Reading an adapter failed")
            return pb.DownloadReply(unusable=f"reading it failed with {error!r}")
        finally:
            trim_heap()
        self._store.add(request.handle, adapter)
        cost = pb.AdapterCost(
            digest=adapter.layout.digest,
            bytes=adapter.layout.size,
            memory_fraction=adapter.layout.size / max(self._info.pool_bytes, 1),
            rank=adapter.layout.rank,
            vocabulary=vocabulary,
            source=source,
        )
        return pb.DownloadReply(downloaded=cost)

    def move_adapters(self, moves: Iterator[pb.Move], _context: object) -> Iterator[pb.Moved]:
        for move in moves:
            moved = pb.Moved(move=move)
            try:
                self._store.move(move.handle, move.to)
            except KeyError:
                moved.error = "an earlier move lost it"
            except (OSError, MemoryError) as error:
                logger.warning("Dropped an adapter that could not be moved: {}", error)
                moved.error = str(error)
            yield moved

    def run(self, steps: Iterator[pb.Step], _context: object) -> Iterator[pb.StepResult]:
        return map(self._engine.step, steps)


def start(settings: Settings, checkpoint: Checkpoint) -> grpc.Server:
    # The kernels have their own threads, which loading adapters should not crowd out.
    torch.set_num_threads(1)
    shard = Shard(settings, checkpoint)
    # A full collection would otherwise walk all of torch's objects, in the middle of a step.
    gc.collect()
    gc.freeze()
    trim_heap()
    unary, stream = grpc.unary_unary_rpc_method_handler, grpc.stream_stream_rpc_method_handler
    methods = {
        "Info": (unary, shard.info, pb.InfoRequest.FromString),
        "DownloadAdapter": (unary, shard.download_adapter, pb.DownloadRequest.FromString),
        "MoveAdapters": (stream, shard.move_adapters, pb.Move.FromString),
        "Run": (stream, shard.run, pb.Step.FromString),
    }
    handlers = {
        name: kind(method, parse, lambda reply: reply.SerializeToString())
        for name, (kind, method, parse) in methods.items()
    }
    server = grpc.server(
        ThreadPoolExecutor(_THREADS),
        [grpc.method_handlers_generic_handler("lorabay.Shard", handlers)],
        options=[("grpc.max_receive_message_length", -1)],
    )
    try:
        server.add_insecure_port(f"unix:{settings.scratch}/shard-{settings.rank}.sock")
    except RuntimeError as error:
        raise StartError(f"cannot make a socket in {settings.scratch}; set TMPDIR") from error
    server.start()
    return server


def _backend(dtype: torch.dtype, threads: int | None) -> Backend:
    name = os.environ.get("LORABAY_KERNELS")
    if name == "reference":
        from lorabay.ops.reference import ReferenceBackend

        return ReferenceBackend(dtype)
    from lorabay.ops.cpu import CpuBackend

    try:
        return CpuBackend(dtype, name, threads)
    except ValueError as error:
        raise StartError(f"LORABAY_KERNELS: {error}") from error
