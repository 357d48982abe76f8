"""Encodes images one at a time, on a thread of their own, so that no step waits for one.

The router has an image encoded by a call of its own, before it queues the request. The features
return to the router, which sends them with the request, so that it can be replayed on any shard.
`ImageEmbeddings` then writes them into the buffers that the forward pass reads.
"""

import hashlib
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import torch
from loguru import logger
from PIL.Image import Image

from lorabay import _native
from lorabay.adapters.pool.store import AdapterStore
from lorabay.layers.target_modules import TargetModules
from lorabay.models.base import TowerAdapter, VisionTower
from lorabay.multimodal import image_io
from lorabay.multimodal.image_processor import ImageProcessor
from lorabay.multimodal.processor_kwargs import ImageProcessorResolver
from lorabay.ops import Backend
from lorabay.ops.patch import TABLE_FIELDS
from lorabay.proto import shard_pb2 as pb
from lorabay.shard import device
from lorabay.shard.profiling import TowerProfile
from lorabay.shard.startup import Worker
from lorabay.utils.errors import ImageError, safe_error_name
from lorabay.utils.fair_queue import FairQueue
from lorabay.utils.memory import CPU, trim_heap

# Features are cached, since each turn of a chat sends all its images again.
CACHE_BYTES = 128 << 20


class _CacheKey(NamedTuple):
    """All that decides an image's features, and who may share them."""

    scope: str
    image_digest: str  # of its file and of the processor's settings
    tower_digest: str  # of an adapter that changes the tower, or empty


class ImageEncoder:
    def __init__(
        self,
        tower: VisionTower,
        target_modules: TargetModules,
        store: AdapterStore,
        worker: Worker,
        profile: TowerProfile | None,
    ) -> None:
        settings = worker.settings
        self._tower = tower
        self._target_modules = target_modules
        self._store = store
        self._settings = settings
        self._profile = profile
        self._processors = ImageProcessorResolver(
            tower.image_processor, settings.mm_processor_kwargs, settings.max_image_pixels
        )
        self._cache: dict[_CacheKey, pb.EncodedImage] = {}  # least recently used first
        self._lock = threading.Lock()
        self._queue = FairQueue(1, has_reserve=False)
        self._thread = ThreadPoolExecutor(1)
        previous_threads = torch.get_num_threads()
        self._backend = self._thread.submit(_prepare_thread, worker).result()
        torch.set_num_threads(previous_threads)  # for the threads that start later

    def encode(self, request: pb.ImageRequest, is_wanted: Callable[[], bool]) -> pb.ImageResponse:
        """Fetches and encodes an image. `is_wanted` turns false if the router cancels the call."""
        try:
            content = image_io.fetch(request.url, self._settings, is_wanted)
            image = image_io.open_image(content, self._settings)
            processor = self._image_processor(request, image)
            key = _CacheKey(
                request.scope, _image_digest(content, processor), self._tower_digest(request)
            )
            encoded = self._cached(key) or self._run_in_queue(
                partial(self._encode, request, image, processor, key), is_wanted
            )
            _check_length(encoded.num_tokens, request)
        except ImageError as error:
            return pb.ImageResponse(invalid=str(error))
        except Exception as error:  # such as a lack of memory, which must harm no other request
            logger.exception("Encoding an image failed")
            return pb.ImageResponse(unavailable=f"encoding it failed ({safe_error_name(error)})")
        return pb.ImageResponse(encoded=encoded)

    def _image_processor(self, request: pb.ImageRequest, image: Image) -> ImageProcessor:
        task = self._store.layout(request.adapter).task if request.HasField("adapter") else None
        return self._processors.resolve(
            adapter_processor=task.image_processor if task else None,
            request_kwargs=request.mm_processor_kwargs,
            is_low_detail=request.is_low_detail,
            image_size=image.size,
        )

    def _tower_digest(self, request: pb.ImageRequest) -> str:
        """Returns the adapter's digest, or "" if it leaves the tower's features unchanged."""
        if not request.HasField("adapter"):
            return ""
        layout = self._store.layout(request.adapter)
        # The tower's target modules have the highest indices.
        tower_mask = layout.active_modules.module_mask >> self._tower.target_modules[0].index
        return layout.digest if tower_mask else ""

    def _run_in_queue(
        self, job: Callable[[], pb.EncodedImage], is_wanted: Callable[[], bool]
    ) -> pb.EncodedImage:
        """Waits for its turn at the encoder's thread. A request that ends meanwhile leaves."""
        try:
            with self._queue.turn(is_wanted):
                return self._thread.submit(job).result()
        except CancelledError as error:
            raise ImageError("its request has ended") from error

    def _encode(
        self, request: pb.ImageRequest, image: Image, processor: ImageProcessor, key: _CacheKey
    ) -> pb.EncodedImage:
        if encoded := self._cached(key):  # by a request that came together with this one
            return encoded
        processed = self._tower.process(image_io.decode(image), processor)
        _check_length(processed.num_tokens, request)
        # Only an adapter's own image processor can exceed the profile. It might starve a step.
        if self._profile and processed.num_tokens > self._profile.max_tokens:
            raise ImageError(
                f"it takes {processed.num_tokens} tokens, and the GPU has memory for "
                f"{self._profile.max_tokens}; --mm-processor-kwargs can set a larger size"
            )
        message = pb.Image(digest=key.image_digest, width=processed.width)
        encoded = pb.EncodedImage(
            text=processed.text, num_tokens=processed.num_tokens, image=message
        )
        if request.skips_features:
            return encoded
        adapter = self._read_adapter(request.adapter) if key.tower_digest else None
        features = self._tower.encode(processed, adapter, self._backend)
        if not features.isfinite().all():
            raise ImageError("its features are not finite; are the adapter's weights too large?")
        encoded.image.features = features.numpy().tobytes()
        self._add_to_cache(key, encoded)
        trim_heap()
        return encoded

    def _read_adapter(self, handle: int) -> TowerAdapter:
        layout, memory = self._store.read(handle)
        entries = torch.zeros(len(self._target_modules), TABLE_FIELDS, dtype=torch.int64)
        entries[layout.module_indices] = layout.entries
        return TowerAdapter(memory, entries)

    def _cached(self, key: _CacheKey) -> pb.EncodedImage | None:
        with self._lock:
            if encoded := self._cache.pop(key, None):
                self._cache[key] = encoded
            return encoded

    def _add_to_cache(self, key: _CacheKey, encoded: pb.EncodedImage) -> None:
        with self._lock:
            self._cache[key] = encoded
            hidden_size = self._target_modules.embed_tokens.shape[1]
            token_bytes = self._tower.levels * hidden_size * torch.float32.itemsize
            num_tokens = sum(cached.num_tokens for cached in self._cache.values())
            while num_tokens * token_bytes > CACHE_BYTES:
                oldest = next(iter(self._cache))
                num_tokens -= self._cache.pop(oldest).num_tokens


def _prepare_thread(worker: Worker) -> Backend:
    """Gives the encoder's thread a lower priority than the steps', and returns its backend."""
    device.enter(worker.device)
    _native.lower_thread_priority()
    if worker.device != CPU:
        torch.cuda.set_stream(torch.cuda.Stream())
    torch.get_num_threads()  # initialises this thread's count, which would undo the one set below
    format = worker.backend.format
    if not format.is_fixed_point:
        torch.set_num_threads(worker.backend.threads)
        return worker.backend
    # PyTorch has little left to do, and its idle threads would spin on the kernels' cores.
    torch.set_num_threads(1)
    # A backend runs one op at a time, so sharing the steps' would make them wait for the tower.
    # The threads of this one inherit the lower priority.
    backend, _ = device.make_backend(worker.settings, worker.device, format.dtype, worker.group)
    return backend


def _image_digest(content: bytes, processor: ImageProcessor) -> str:
    """Hashes the file with the processor's settings, since an aLoRA shares base KV blocks."""
    digest = hashlib.sha256(processor.settings.encode())
    digest.update(content)
    return digest.hexdigest()


def _check_length(num_tokens: int, request: pb.ImageRequest) -> None:
    if num_tokens > request.max_tokens:
        raise ImageError(
            f"it takes {num_tokens} tokens, and the model's context leaves {request.max_tokens}"
        )
