"""The stages of a shard's start. `Shard` calls them in the order in which they stand here."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from lorabay.adapters.formats.base_config import BaseModelConfig
from lorabay.adapters.formats.contents import adapter_paths
from lorabay.adapters.loader import AdapterLoader
from lorabay.adapters.pool.adapter_pool import AdapterPool
from lorabay.adapters.pool.store import AdapterStore
from lorabay.adapters.sources import AdapterSources, SizeLimits
from lorabay.layers.context import ExecutionContext
from lorabay.layers.kv_cache import cache_groups, has_per_request_caches
from lorabay.model_loader.checkpoint import Checkpoint
from lorabay.model_loader.weight_cache import WeightCache
from lorabay.models import loader
from lorabay.models.base import Model, VisionTower
from lorabay.models.decoder import Decoder
from lorabay.ops import Backend
from lorabay.proto import shard_pb2 as pb
from lorabay.shard import device, memory_plan, profiling, spec_decode, warmup
from lorabay.shard.memory_plan import Capacity, MemoryPlan
from lorabay.shard.model_digest import model_digest
from lorabay.shard.model_runner import ModelRunner
from lorabay.shard.profiling import TowerProfile
from lorabay.shard.sampling import Sampler
from lorabay.shard.settings import ShardSettings
from lorabay.utils.distributed import TensorParallelGroup
from lorabay.utils.memory import CPU, dtype_name
from lorabay.utils.s3 import SCHEME
from lorabay.utils.scratch import ScratchDir


@dataclass(frozen=True, kw_only=True)
class Worker:
    """The device that a shard runs on, and what runs on it whatever the model."""

    settings: ShardSettings  # with the limit that `--gpu-memory-utilization` stands for
    device: torch.device
    group: TensorParallelGroup
    capacity: Capacity
    backend: Backend
    sampler: Sampler[Any]
    scratch: ScratchDir


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """A loaded model, and the limits that follow from it on this device."""

    model: Model
    digest: str
    weight_cache: WeightCache | None
    tower: VisionTower | None
    weight_bytes: int
    is_native: bool
    generates: bool
    has_per_request_caches: bool
    num_cache_groups: int
    max_model_len: int  # before the KV cache's size limits it
    max_num_batched_tokens: int
    max_bidirectional_span: int
    steps_in_flight: int

    @property
    def max_num_tokens(self) -> int:
        """The most tokens in a step, which may exceed its budget by one bidirectional span."""
        return self.max_num_batched_tokens + self.max_bidirectional_span


def init_worker(settings: ShardSettings, checkpoint: Checkpoint) -> Worker:
    """Chooses device and backend, joins the other shards, and checks that the weights fit."""
    chosen_device = device.choose_device(settings)
    device.enter(chosen_device)
    settings = memory_plan.with_gpu_limit(settings, chosen_device)
    dtype = checkpoint.choose_dtype(settings.dtype, is_for_gpu=chosen_device != CPU)
    rendezvous = Path(settings.scratch, "group")
    group = TensorParallelGroup.join(settings.rank, settings.num_shard, rendezvous, chosen_device)
    weight_bytes = checkpoint.min_weight_bytes(dtype) // group.size
    capacity = memory_plan.capacity(settings, chosen_device, weight_bytes)
    backend, sampler = device.make_backend(settings, chosen_device, dtype, group)
    return Worker(
        settings=settings,
        device=chosen_device,
        group=group,
        capacity=capacity,
        backend=backend,
        sampler=sampler,
        scratch=ScratchDir(Path(settings.scratch), settings.rank),
    )


def load_model(worker: Worker, checkpoint: Checkpoint) -> ModelInfo:
    """Loads this shard's slice of the weights."""
    settings = worker.settings
    format = worker.backend.format
    digest = model_digest(checkpoint.directory, checkpoint.weight_files)
    cache = None
    # A model on S3 is downloaded into new files at each start, which no cached value would match.
    if settings.weight_cache_dir and not settings.is_on_s3:
        cache_dir = Path(settings.weight_cache_dir)
        cache = WeightCache.open(cache_dir, settings.weight_cache_size, checkpoint, digest, format)
    with device.quantization_threads(settings, checkpoint, worker.backend):
        model = loader.load_model(checkpoint, format, worker.group, settings.max_images > 0, cache)
    is_native = checkpoint.model_impl == "native"
    max_model_len = settings.max_total_tokens or model.context_length
    return ModelInfo(
        model=model,
        digest=digest,
        weight_cache=cache,
        tower=model.tower if isinstance(model, Decoder) else None,
        weight_bytes=model.weight_bytes,
        is_native=is_native,
        generates=model.target_modules.task.info.generates,
        has_per_request_caches=has_per_request_caches(model.cache_specs),
        num_cache_groups=len(cache_groups(model.cache_specs)),
        max_model_len=max_model_len,
        max_num_batched_tokens=device.max_num_batched_tokens(settings, worker.device),
        max_bidirectional_span=min(model.max_bidirectional_span, max_model_len),
        # transformers reads each token on the host, so it cannot continue from a placeholder.
        steps_in_flight=device.steps_in_flight(worker.device) if is_native else 1,
    )


def profile_tower(worker: Worker, info: ModelInfo) -> TowerProfile | None:
    """Measures what encoding an image takes of a GPU. On a CPU, the heap grows as it must."""
    if worker.device == CPU or not info.tower:
        return None
    return profiling.measure_tower(info.tower, worker.backend, worker.settings, info.max_model_len)


def profile_memory(worker: Worker, info: ModelInfo) -> int:
    """Returns the bytes of the weights and the activations: measured if possible, or estimated."""
    max_logits_rows = worker.backend.max_logits_rows
    estimate = info.weight_bytes + info.model.activation_bytes(info.max_num_tokens, max_logits_rows)
    if worker.device == CPU:
        return estimate
    estimate += profiling.estimate_overhead(max_logits_rows, info.model.target_modules.vocab_size)
    if info.has_per_request_caches:  # such a model has no warm-up
        return estimate

    def build_smallest_runner() -> object:
        max_model_len = min(info.max_model_len, warmup.MAX_REQUEST_TOKENS)
        return _build_runner(worker, info, 0, [1] * info.num_cache_groups, max_model_len)

    free_at_start = None if worker.settings.device_memory else worker.capacity.free
    measured = profiling.measure_steps(build_smallest_runner, worker.device, free_at_start)
    device.check_kernels(worker.backend)  # now, before the KV cache takes the memory for it
    torch.cuda.empty_cache()
    # transformers' code may take more for real tokens and adapters than for the warm-up's.
    return measured if info.is_native else max(measured, estimate)


def plan_memory(worker: Worker, info: ModelInfo, model_bytes: int) -> MemoryPlan:
    """Divides what the model leaves between the adapter pool and the KV cache."""
    tokens_in_flight = info.steps_in_flight * info.max_num_tokens
    return memory_plan.plan_memory(
        worker.settings, info.model, worker.backend, worker.capacity, model_bytes, tokens_in_flight
    )


def init_runner(
    worker: Worker, info: ModelInfo, plan: MemoryPlan
) -> tuple[AdapterStore, ModelRunner]:
    """Allocates the adapter pool and the KV cache, warms the model up, and checks the kernels."""
    num_blocks = [group.num_blocks for group in plan.cache_groups]
    store, runner = _build_runner(
        worker, info, plan.pool_reserved_bytes, num_blocks, plan.max_total_tokens
    )
    device.check_kernels(worker.backend)  # those that `profile_memory` has not checked
    if worker.device != CPU and not worker.settings.device_memory:
        profiling.keep_margin(worker.device)
    return store, runner


def init_adapter_loader(
    worker: Worker,
    info: ModelInfo,
    plan: MemoryPlan,
    checkpoint: Checkpoint,
    tokenizer_files: pb.TokenizerFiles,
) -> AdapterLoader:
    """Sets up the downloading and conversion of adapters for this base model."""
    settings = worker.settings
    sources = AdapterSources(
        adapter_dirs=[Path(path) for path in settings.adapter_dirs],
        scratch=worker.scratch,
        limits=SizeLimits(settings.max_adapter_size, settings.max_adapter_config_size),
        adapter_buckets=settings.adapter_buckets,
        private_dirs=[Path(path) for path in settings.private_dirs if not path.startswith(SCHEME)],
        private_buckets=[path for path in settings.private_dirs if path.startswith(SCHEME)],
    )
    target_modules = info.model.target_modules
    if info.weight_cache:
        target_modules = replace(target_modules, cached_tensor=info.weight_cache.tensor)
    hf_config = checkpoint.hf_config  # the loader should not keep the checkpoint's files open
    return AdapterLoader(
        settings.model_id,
        target_modules,
        worker.backend.format,
        sources,
        plan.pool_bytes,
        worker.group,
        tokenizer_files,
        checkpoint.quantization.name,
        BaseModelConfig(lambda: hf_config),
    )


def describe_shard(
    worker: Worker,
    info: ModelInfo,
    plan: MemoryPlan,
    checkpoint: Checkpoint,
    tokenizer_files: pb.TokenizerFiles,
) -> pb.ShardInfo:
    """Returns all that the router needs to know of the shard."""
    model = info.model
    dtype = worker.backend.format.dtype
    weight_bits = checkpoint.quantization.bits("", "projection") or 8 * dtype.itemsize
    return pb.ShardInfo(
        device=worker.device.type,
        kernels=worker.backend.name,
        threads=worker.backend.threads,
        dtype=dtype_name(dtype),
        model_impl=checkpoint.model_impl,
        quantization=checkpoint.quantization.name or None,
        weight_bytes=info.weight_bytes,
        has_per_request_caches=info.has_per_request_caches,
        model_sha=checkpoint.commit,
        model_digest=info.digest,
        tokenizer_files=tokenizer_files,
        max_total_tokens=plan.max_total_tokens,
        max_num_batched_tokens=info.max_num_batched_tokens,
        max_bidirectional_span=info.max_bidirectional_span,
        is_encoder=model.target_modules.pooler is not None,
        tasks=model.target_modules.task.info,
        vision=info.tower.info if info.tower else None,
        steps_in_flight=info.steps_in_flight,
        step_overhead_tokens=spec_decode.step_overhead_tokens(model, worker.device, weight_bits),
        block_size=plan.block_size,
        cache_groups=plan.cache_groups,
        longrope_threshold=model.longrope_threshold,
        pool_bytes=plan.pool_bytes,
        host_bytes=plan.host_bytes,
        adapter_files=adapter_paths(),
    )


def _build_runner(
    worker: Worker,
    info: ModelInfo,
    pool_reserved_bytes: int,
    num_blocks_by_group: list[int],
    max_model_len: int,
) -> tuple[AdapterStore, ModelRunner]:
    target_modules = info.model.target_modules
    adapter_pool = AdapterPool(
        pool_reserved_bytes,
        worker.settings.max_active_adapters,
        len(target_modules),
        worker.backend.format,
    )
    store = AdapterStore(adapter_pool, worker.scratch)
    context = ExecutionContext(
        backend=worker.backend,
        pool_memory=adapter_pool.memory,
        adapter_table=adapter_pool.table,
        num_blocks_by_group=num_blocks_by_group,
        max_num_tokens=info.max_num_tokens,
        max_model_len=max_model_len,
    )
    runner = ModelRunner(
        model=info.model.bind(context),
        sampler=worker.sampler,
        adapter_pool=adapter_pool,
        target_modules=target_modules,
        num_cache_groups=info.num_cache_groups,
        longrope_threshold=info.model.longrope_threshold,
        find_adapter=store.resident,
    )
    if worker.device != CPU and not info.has_per_request_caches:
        warmup.WarmUp(
            runner=runner,
            backend=worker.backend,
            generates=info.generates,
            vocab_size=target_modules.vocab_size,
            max_num_batched_tokens=info.max_num_batched_tokens,
            max_num_tokens=info.max_num_tokens,
            max_model_len=max_model_len,
        ).run()
    return store, runner
