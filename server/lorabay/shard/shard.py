"""Starts a shard, and answers the calls of proto/shard.proto."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import grpc
from loguru import logger

from lorabay.model_loader.checkpoint import Checkpoint
from lorabay.proto import shard_pb2 as pb
from lorabay.shard import device, startup
from lorabay.shard.model_runner import PendingResult
from lorabay.shard.settings import ShardSettings
from lorabay.tokenizer.generation_config import read_flag_generation_config
from lorabay.utils.errors import (
    AdapterError,
    AdapterIncomplete,
    AdapterNotFound,
    AdapterTooLarge,
    DiskFull,
    SourceUnavailable,
)
from lorabay.utils.memory import trim_heap


class Shard:
    """One device's slice of the model, with its adapters and its KV cache."""

    def __init__(self, settings: ShardSettings, checkpoint: Checkpoint) -> None:
        # A wrong flag is reported before the slow stages.
        generation_config = read_flag_generation_config(settings.generation_config)
        worker = startup.init_worker(settings, checkpoint)
        # Another process converts the tokenizer, which takes about as long as loading the weights.
        with ThreadPoolExecutor(1) as thread:
            reading_tokenizer = thread.submit(checkpoint.read_tokenizer_files)
            model_info = startup.load_model(worker, checkpoint)
        tower_profile = startup.profile_tower(worker, model_info)
        model_bytes = startup.profile_memory(worker, model_info)
        model_bytes += tower_profile.peak_bytes if tower_profile else 0
        plan = startup.plan_memory(worker, model_info, model_bytes)
        self.store, self.model_runner = startup.init_runner(worker, model_info, plan)

        self.device = worker.device
        self.backend = worker.backend
        self.target_modules = model_info.model.target_modules
        tokenizer_files = reading_tokenizer.result()
        tokenizer_files.vocab_size = self.target_modules.vocab_size
        if generation_config:
            generation_config.add_to(tokenizer_files)
        self.loader = startup.init_adapter_loader(
            worker, model_info, plan, checkpoint, tokenizer_files
        )
        self.info = startup.describe_shard(worker, model_info, plan, checkpoint, tokenizer_files)
        self._image_encoder = None
        if model_info.tower:
            from lorabay.shard.image_encoder import ImageEncoder  # imports Pillow and aiohttp

            self._image_encoder = ImageEncoder(
                model_info.tower, self.target_modules, self.store, worker, tower_profile
            )

    def download(self, request: pb.DownloadRequest) -> pb.DownloadResponse:
        """Fetches or merges an adapter into host memory, and reports its cost."""
        try:
            if request.HasField("merge"):
                loaded = self.loader.merge(request.handle, request.merge, self.store)
            else:
                fingerprint = request.fingerprint if request.HasField("fingerprint") else None
                loaded = self.loader.load(request.adapter, request.download_queue, fingerprint)
        except AdapterError as error:
            return _error_response(error)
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
            return _error_response(error)
        return pb.DownloadResponse(source_version=version)

    def encode_image(
        self, request: pb.ImageRequest, is_wanted: Callable[[], bool]
    ) -> pb.ImageResponse:
        assert self._image_encoder
        return self._image_encoder.encode(request, is_wanted)

    def move(self, request: pb.MoveRequest) -> pb.MoveResult:
        """Moves an adapter to another tier. A move that fails evicts it."""
        result = pb.MoveResult(request=request)
        try:
            self.store.move(request.handle, request.to)
        except KeyError:
            result.error = "it was evicted when an earlier move failed"
        except (OSError, MemoryError) as error:
            logger.warning("Evicted an adapter that could not be moved: {}", error)
            result.error = str(error)
        return result

    def execute_steps(self, messages: Iterator[pb.StepMessage]) -> Iterator[pb.StepResult]:
        """Runs the steps in order, and yields the result of each."""
        try:
            if self.info.steps_in_flight == 1:
                yield from (pending_result() for pending_result in self._launch_steps(messages))
            else:
                yield from self._execute_overlapped(messages)
        except grpc.RpcError:  # the router has closed the call
            raise
        except Exception:
            logger.exception("A step failed")  # gRPC would pass on only its message
            raise

    def _launch_steps(self, messages: Iterator[pb.StepMessage]) -> Iterator[PendingResult]:
        """Launches each step. One that awaits bitmasks takes the next message from the stream."""

        def receive_bitmasks() -> Mapping[int, bytes]:
            message = next(messages, None)
            if message is None:  # the router has shut down, and wants no more samples
                return {}
            assert message.HasField("grammar_bitmasks")
            return message.grammar_bitmasks.by_request_id

        for message in messages:
            assert message.HasField("step")
            yield self.model_runner.launch(message.step, receive_bitmasks)

    def _execute_overlapped(self, messages: Iterator[pb.StepMessage]) -> Iterator[pb.StepResult]:
        """Has another thread launch a step while this one waits for the step before it."""
        launched: SimpleQueue[PendingResult | None] = SimpleQueue()

        def launch_all() -> None:
            try:
                device.enter(self.device)
                for pending_result in self._launch_steps(messages):
                    launched.put(pending_result)
            finally:
                launched.put(None)

        launching = ThreadPoolExecutor(1).submit(launch_all)
        while pending_result := launched.get():
            yield pending_result()
        launching.result()


def _error_response(error: AdapterError) -> pb.DownloadResponse:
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
