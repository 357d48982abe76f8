"""Puts a shard together, and answers the calls of proto/shard.proto."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue

from loguru import logger

from lorabay.adapters.formats.contents import ADAPTER_FILES
from lorabay.adapters.loader import AdapterLoader
from lorabay.adapters.pool.adapter_pool import AdapterPool
from lorabay.adapters.pool.store import AdapterStore
from lorabay.adapters.sources import AdapterSources, SizeLimits
from lorabay.layers.context import ExecutionContext
from lorabay.layers.kv_cache import cache_groups, has_per_request_caches
from lorabay.model_loader.checkpoint import Checkpoint
from lorabay.models.decoder import Decoder
from lorabay.models.loader import load_model
from lorabay.proto import shard_pb2 as pb
from lorabay.shard import device, memory_plan, spec_decode, warmup
from lorabay.shard.model_digest import model_digest
from lorabay.shard.model_runner import ModelRunner
from lorabay.shard.settings import ShardSettings
from lorabay.tokenizer.generation_config import read_flag_generation_config
from lorabay.utils.distributed import TensorParallelGroup
from lorabay.utils.errors import (
    AdapterError,
    AdapterIncomplete,
    AdapterNotFound,
    AdapterTooLarge,
    DiskFull,
    SourceUnavailable,
)
from lorabay.utils.files import ORBAX_DIR, ORBAX_METADATA
from lorabay.utils.memory import CPU, trim_heap
from lorabay.utils.scratch import ScratchDir


class Shard:
    def __init__(self, settings: ShardSettings, checkpoint: Checkpoint) -> None:
        self.device = where = device.choose_device(settings)
        device.enter(where)
        settings = memory_plan.with_gpu_limit(settings, where)
        chosen_generation_config = read_flag_generation_config(settings.generation_config)
        dtype = device.choose_dtype(settings, checkpoint, where)
        rows, meeting = (
            device.max_num_batched_tokens(settings, where),
            Path(settings.scratch, "group"),
        )
        group = TensorParallelGroup.join(settings.rank, settings.num_shard, meeting, where)
        weight_bytes = checkpoint.min_weight_bytes(dtype) // group.size
        capacity = memory_plan.capacity(settings, where, weight_bytes)
        backend, sampler = device.make_backend(settings, where, dtype, group)
        self.backend = backend
        with device.converting(settings, checkpoint, backend):
            model = load_model(checkpoint, backend.format, group, settings.max_images > 0)
        tower = None
        if isinstance(model, Decoder):
            weight_bytes, tower = model.weight_bytes, model.tower
        # A step may exceed its tokens by a unit.
        max_num_batched_tokens, unit = (
            rows,
            min(model.max_bidirectional_span, settings.max_total_tokens or model.context_length),
        )
        rows += unit
        generates = model.target_modules.task.info.generates
        vocab_size = model.target_modules.vocab_size
        # transformers reads each token on the host, and warming up would not show its peak memory.
        is_native = checkpoint.model_impl == "native"
        is_paged = not has_per_request_caches(model.cache_specs)
        group_count = len(cache_groups(model.cache_specs))
        steps_in_flight = device.steps_in_flight(where) if is_native else 1
        scratch = ScratchDir(Path(settings.scratch), settings.rank)

        def assemble(
            arena_bytes: int, blocks: list[int], longest: int
        ) -> tuple[AdapterStore, ModelRunner]:
            arena = AdapterPool(
                arena_bytes, settings.max_active_adapters, len(model.target_modules), backend.format
            )
            store = AdapterStore(arena, scratch)
            runtime = ExecutionContext(
                backend=backend,
                pool_memory=arena.memory,
                adapter_table=arena.table,
                num_blocks_by_group=blocks,
                max_num_tokens=rows,
                max_model_len=longest,
            )
            engine = ModelRunner(
                runner=model.bind(runtime),
                sampler=sampler,
                arena=arena,
                target_modules=model.target_modules,
                group_count=group_count,
                longrope_threshold=model.longrope_threshold,
                find_adapter=store.resident,
            )
            if where != CPU and is_paged and generates:
                warmup.warm_up(engine, vocab_size, max_num_batched_tokens, longest)
            return store, engine

        if where == CPU or not (is_native and generates):
            model_bytes = weight_bytes + model.activation_bytes(rows, backend.max_logits_rows)
            model_bytes += 0 if where == CPU else warmup.MARGIN
        else:
            free = None if settings.device_memory else capacity.free
            trial = min(settings.max_total_tokens or model.context_length, warmup.LONGEST)
            model_bytes = warmup.peak_bytes(
                lambda: assemble(0, [1] * group_count, trial), where, free
            )
        shares = memory_plan.plan_memory(
            settings, model, backend, capacity, model_bytes, steps_in_flight * rows
        )
        counts = [each.num_blocks for each in shares.cache_groups]
        self.store, self.model_runner = assemble(
            shares.arena_bytes, counts, shares.max_total_tokens
        )
        device.check(backend)
        if where != CPU and not settings.device_memory:
            warmup.keep_margin(where)
        sizes = SizeLimits(settings.max_adapter_size, settings.max_adapter_config_size)
        sources = AdapterSources(
            adapter_dirs=[Path(path) for path in settings.adapter_dirs],
            scratch=scratch,
            limits=sizes,
            adapter_buckets=settings.adapter_buckets,
            private_dirs=[Path(path) for path in settings.private_dirs],
        )
        vocabulary = checkpoint.read_tokenizer_files(vocab_size)
        if chosen_generation_config:
            chosen_generation_config.add_to(vocabulary)
        self.loader = AdapterLoader(
            settings.model_id,
            model.target_modules,
            backend.format,
            sources,
            shares.pool_bytes,
            group,
            vocabulary,
            checkpoint.quantization.name,
        )
        self.target_modules, self.images = model.target_modules, None
        if tower:
            from lorabay.shard.image_encoder import ImageEncoder  # and so Pillow and aiohttp

            self.images = ImageEncoder(tower, model.target_modules, self.store, backend, settings)
        bits = checkpoint.quantization.bits("", "projection") or 8 * dtype.itemsize
        self.info = pb.ShardInfo(
            device=where.type,
            kernels=backend.name,
            threads=backend.threads,
            dtype=str(dtype).removeprefix("torch."),
            model_impl=checkpoint.model_impl,
            quantization=checkpoint.quantization.name or None,
            weight_bytes=weight_bytes,
            has_per_request_caches=not is_paged,
            model_sha=checkpoint.commit,
            model_digest=model_digest(checkpoint.directory, checkpoint.weight_files),
            tokenizer_files=vocabulary,
            max_total_tokens=shares.max_total_tokens,
            max_num_batched_tokens=max_num_batched_tokens,
            max_bidirectional_span=unit,
            is_encoder=model.target_modules.pooler is not None,
            tasks=model.target_modules.task.info,
            vision=tower.info if tower else None,
            steps_in_flight=steps_in_flight,
            step_overhead_tokens=spec_decode.step_overhead_tokens(model, where, bits),
            block_size=shares.block_size,
            cache_groups=shares.cache_groups,
            longrope_threshold=model.longrope_threshold,
            pool_bytes=shares.pool_bytes,
            host_bytes=shares.host_bytes,
            adapter_files=[ORBAX_DIR if own == ORBAX_METADATA else own for own in ADAPTER_FILES],
        )

    def download(self, request: pb.DownloadRequest) -> pb.DownloadResponse:
        try:
            if request.HasField("merge"):
                loaded = self.loader.merge(request.handle, request.merge, self.store)
            else:
                known = request.fingerprint if request.HasField("fingerprint") else None
                loaded = self.loader.load(request.adapter, request.download_queue, known)
        except AdapterError as error:
            return _refusal(error)
        except Exception as error:  # one adapter must not take the others down
            logger.exception("Reading an adapter failed")
            return pb.DownloadResponse(unusable=f"reading it failed with {error!r}")
        finally:
            trim_heap()
        self.store.add(request.handle, loaded.adapter)
        layout = loaded.adapter.layout
        cost = pb.AdapterCost(
            digest=layout.digest,
            bytes=layout.size,
            memory_fraction=layout.size / max(self.info.pool_bytes, 1),
            rank=layout.rank,
            tokenizer_files=loaded.tokenizer_files,
            source=loaded.source,
            source_version=loaded.source_version,
            fingerprint=loaded.fingerprint,
            tasks=(layout.task or self.target_modules.task).info,
        )
        return pb.DownloadResponse(downloaded=cost)

    def check_source(self, check: pb.SourceCheck) -> pb.DownloadResponse:
        try:
            version = self.loader.sources.current_version(check.adapter, check.cached)
        except AdapterError as error:
            return _refusal(error)
        return pb.DownloadResponse(source_version=version)

    def encode_image(
        self, request: pb.ImageRequest, is_wanted: Callable[[], bool]
    ) -> pb.ImageResponse:
        assert self.images
        return self.images.encode(request, is_wanted)

    def move(self, move: pb.MoveRequest) -> pb.MoveResult:
        moved = pb.MoveResult(request=move)
        try:
            self.store.move(move.handle, move.to)
        except KeyError:
            moved.error = "an earlier move lost it"
        except (OSError, MemoryError) as error:
            logger.warning("Evicted an adapter that could not be moved: {}", error)
            moved.error = str(error)
        return moved

    def execute_steps(self, steps: Iterator[pb.Step]) -> Iterator[pb.StepResult]:
        if self.info.steps_in_flight == 1:
            yield from (self.model_runner.launch(step)() for step in steps)
            return
        # One thread launches a step while this one waits for the step before it.
        launched: SimpleQueue[Callable[[], pb.StepResult] | None] = SimpleQueue()

        def launch_all() -> None:
            try:
                device.enter(self.device)
                for step in steps:
                    launched.put(self.model_runner.launch(step))
            finally:
                launched.put(None)

        launching = ThreadPoolExecutor(1).submit(launch_all)
        while finish := launched.get():
            yield finish()
        launching.result()


def _refusal(error: AdapterError) -> pb.DownloadResponse:
    match error:
        case AdapterNotFound():
            return pb.DownloadResponse(not_found=str(error))
        case DiskFull():
            return pb.DownloadResponse(disk_full=str(error))
        case SourceUnavailable():
            return pb.DownloadResponse(unavailable=str(error), retry_after_s=error.retry_after_s)
        case AdapterTooLarge():
            return pb.DownloadResponse(too_large=error.size)
        case AdapterIncomplete():
            return pb.DownloadResponse(half_written=str(error))
    return pb.DownloadResponse(unusable=str(error))
