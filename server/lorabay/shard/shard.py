"""Puts a shard together, and answers the calls of proto/shard.proto."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue

from loguru import logger

from lorabay import models
from lorabay.adapters.arena import Arena
from lorabay.adapters.contents import ADAPTER_FILES
from lorabay.adapters.loader import Loader
from lorabay.adapters.sources import SizeLimits, Sources
from lorabay.adapters.store import Store
from lorabay.errors import (
    AdapterError,
    AdapterNotFound,
    AdapterTooLarge,
    DiskFull,
    HalfWritten,
    SourceUnavailable,
)
from lorabay.files import ORBAX_FOLDER, ORBAX_METADATA
from lorabay.generation_config import read_flag_generation_config
from lorabay.memory import CPU, trim_heap
from lorabay.models.cache import cache_groups, has_private_caches
from lorabay.models.checkpoint import Checkpoint
from lorabay.models.decoder import Decoder
from lorabay.models.protocol import Runtime
from lorabay.parallel import Group
from lorabay.proto import shard_pb2 as pb
from lorabay.scratch import Scratch
from lorabay.shard import budget, device, drafts, warmup
from lorabay.shard.engine import Engine
from lorabay.shard.model_digest import model_digest
from lorabay.shard.settings import Settings


class Shard:
    def __init__(self, settings: Settings, checkpoint: Checkpoint) -> None:
        self.device = where = device.choose_device(settings)
        device.enter(where)
        settings = budget.with_gpu_limit(settings, where)
        chosen_generation_config = read_flag_generation_config(settings.generation_config)
        dtype = device.choose_dtype(settings, checkpoint, where)
        rows, meeting = device.step_tokens(settings, where), Path(settings.scratch, "group")
        group = Group.join(settings.rank, settings.num_shard, meeting, where)
        weight_bytes = checkpoint.least_bytes(dtype) // group.size
        capacity = budget.capacity(settings, where, weight_bytes)
        backend, sampler = device.make_backend(settings, where, dtype, group)
        self.backend = backend
        with device.converting(settings, checkpoint, backend):
            model = models.load(checkpoint, backend.format, group, settings.max_images > 0)
        tower = None
        if isinstance(model, Decoder):
            weight_bytes, tower = model.weight_bytes, model.tower
        # A step may exceed its tokens by a unit.
        step_tokens, unit = (
            rows,
            min(model.longest_unit, settings.max_total_tokens or model.context_length),
        )
        rows += unit
        generates = model.sites.task.info.generates
        vocabulary_size = model.sites.vocabulary_size
        # transformers reads each token on the host, and warming up would not show its peak memory.
        is_native = checkpoint.model_impl == "native"
        is_paged = not has_private_caches(model.cache_specs)
        group_count = len(cache_groups(model.cache_specs))
        steps_in_flight = device.steps_in_flight(where) if is_native else 1
        scratch = Scratch(Path(settings.scratch), settings.rank)

        def assemble(arena_bytes: int, blocks: list[int], longest: int) -> tuple[Store, Engine]:
            arena = Arena(
                arena_bytes, settings.max_active_adapters, len(model.sites), backend.format
            )
            store = Store(arena, scratch)
            runtime = Runtime(
                backend=backend,
                arena=arena.memory,
                table=arena.table,
                block_counts=blocks,
                max_rows=rows,
                longest=longest,
            )
            engine = Engine(
                runner=model.bind(runtime),
                sampler=sampler,
                arena=arena,
                sites=model.sites,
                group_count=group_count,
                short_context=model.short_context,
                find_adapter=store.resident,
            )
            if where != CPU and is_paged and generates:
                warmup.warm_up(engine, vocabulary_size, step_tokens, longest)
            return store, engine

        if where == CPU or not (is_native and generates):
            model_bytes = weight_bytes + model.activation_bytes(rows, backend.head_rows)
            model_bytes += 0 if where == CPU else warmup.MARGIN
        else:
            free = None if settings.device_memory else capacity.free
            trial = min(settings.max_total_tokens or model.context_length, warmup.LONGEST)
            model_bytes = warmup.peak_bytes(
                lambda: assemble(0, [1] * group_count, trial), where, free
            )
        shares = budget.divide(
            settings, model, backend, capacity, model_bytes, steps_in_flight * rows
        )
        counts = [each.block_count for each in shares.cache_groups]
        self.store, self.engine = assemble(shares.arena_bytes, counts, shares.max_total_tokens)
        device.check(backend)
        if where != CPU and not settings.device_memory:
            warmup.keep_margin(where)
        sizes = SizeLimits(settings.max_adapter_size, settings.max_adapter_config_size)
        sources = Sources(
            adapter_dirs=[Path(path) for path in settings.adapter_dirs],
            scratch=scratch,
            limits=sizes,
            adapter_buckets=settings.adapter_buckets,
            private_dirs=[Path(path) for path in settings.private_dirs],
        )
        vocabulary = checkpoint.vocabulary(vocabulary_size)
        if chosen_generation_config:
            chosen_generation_config.add_to(vocabulary)
        self.loader = Loader(
            settings.model_id,
            model.sites,
            backend.format,
            sources,
            shares.pool_bytes,
            group,
            vocabulary,
            checkpoint.quantization.name,
        )
        self.sites, self.images = model.sites, None
        if tower:
            from lorabay.shard.images import ImageEncoder  # and so transformers

            self.images = ImageEncoder(tower, model.sites, self.store, backend, settings)
        bits = checkpoint.quantization.bits("", "projection") or 8 * dtype.itemsize
        self.info = pb.ShardInfo(
            device=where.type,
            kernels=backend.name,
            threads=backend.threads,
            dtype=str(dtype).removeprefix("torch."),
            model_impl=checkpoint.model_impl,
            quantization=checkpoint.quantization.name or None,
            weight_bytes=weight_bytes,
            has_private_caches=not is_paged,
            model_sha=checkpoint.commit,
            model_digest=model_digest(checkpoint.folder, checkpoint.weight_files),
            vocabulary=vocabulary,
            max_total_tokens=shares.max_total_tokens,
            step_tokens=step_tokens,
            longest_unit=unit,
            is_encoder=model.sites.pooler is not None,
            tasks=model.sites.task.info,
            vision=tower.info if tower else None,
            steps_in_flight=steps_in_flight,
            fixed_cost=drafts.fixed_cost(model, where, bits),
            block_size=shares.block_size,
            cache_groups=shares.cache_groups,
            short_context=model.short_context,
            pool_bytes=shares.pool_bytes,
            host_bytes=shares.host_bytes,
            adapter_files=[ORBAX_FOLDER if own == ORBAX_METADATA else own for own in ADAPTER_FILES],
        )

    def download(self, request: pb.DownloadRequest) -> pb.DownloadReply:
        try:
            if request.HasField("merge"):
                loaded = self.loader.merge(request.handle, request.merge, self.store)
            else:
                known = request.fingerprint if request.HasField("fingerprint") else None
                loaded = self.loader.load(request.adapter, request.lane, known)
        except AdapterError as error:
            return _refusal(error)
        except Exception as error:  # one adapter must not take the others down
            logger.exception("Reading an adapter failed")
            return pb.DownloadReply(unusable=f"reading it failed with {error!r}")
        finally:
            trim_heap()
        self.store.add(request.handle, loaded.adapter)
        layout = loaded.adapter.layout
        cost = pb.AdapterCost(
            digest=layout.digest,
            bytes=layout.size,
            memory_fraction=layout.size / max(self.info.pool_bytes, 1),
            rank=layout.rank,
            vocabulary=loaded.vocabulary,
            source=loaded.source,
            source_version=loaded.source_version,
            fingerprint=loaded.fingerprint,
            tasks=(layout.task or self.sites.task).info,
        )
        return pb.DownloadReply(downloaded=cost)

    def check_source(self, check: pb.SourceCheck) -> pb.DownloadReply:
        try:
            version = self.loader.sources.current_version(check.adapter, check.cached)
        except AdapterError as error:
            return _refusal(error)
        return pb.DownloadReply(source_version=version)

    def encode_image(
        self, request: pb.ImageRequest, is_wanted: Callable[[], bool]
    ) -> pb.ImageReply:
        assert self.images
        return self.images.encode(request, is_wanted)

    def move(self, move: pb.Move) -> pb.Moved:
        moved = pb.Moved(move=move)
        try:
            self.store.move(move.handle, move.to)
        except KeyError:
            moved.error = "an earlier move lost it"
        except (OSError, MemoryError) as error:
            logger.warning("Evicted an adapter that could not be moved: {}", error)
            moved.error = str(error)
        return moved

    def run(self, steps: Iterator[pb.Step]) -> Iterator[pb.StepResult]:
        if self.info.steps_in_flight == 1:
            yield from (self.engine.launch(step)() for step in steps)
            return
        # One thread launches a step while this one waits for the step before it.
        launched: SimpleQueue[Callable[[], pb.StepResult] | None] = SimpleQueue()

        def launch_all() -> None:
            try:
                device.enter(self.device)
                for step in steps:
                    launched.put(self.engine.launch(step))
            finally:
                launched.put(None)

        launching = ThreadPoolExecutor(1).submit(launch_all)
        while finish := launched.get():
            yield finish()
        launching.result()


def _refusal(error: AdapterError) -> pb.DownloadReply:
    match error:
        case AdapterNotFound():
            return pb.DownloadReply(not_found=str(error))
        case DiskFull():
            return pb.DownloadReply(disk_full=str(error))
        case SourceUnavailable():
            return pb.DownloadReply(unavailable=str(error), retry_after_s=error.retry_after_s)
        case AdapterTooLarge():
            return pb.DownloadReply(too_large=error.size)
        case HalfWritten():
            return pb.DownloadReply(half_written=str(error))
    return pb.DownloadReply(unusable=str(error))
