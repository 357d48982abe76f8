"""Encodes images one at a time, on a thread of their own, so that no step waits for one.

The router has an image encoded by a call of its own, before it queues the request. The features
return to the router, which sends them with the request, so that it can be replayed on any shard.
`ImageEmbeddings` then writes them into the buffers that the forward pass reads.
"""

import hashlib
import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch
from loguru import logger
from PIL.Image import Image

from lorabay.adapters.pool.packed import unpack_adapter
from lorabay.adapters.pool.store import AdapterStore
from lorabay.layers.target_modules import TargetModules
from lorabay.models.base import VisionTower
from lorabay.multimodal import image_io
from lorabay.multimodal.image_processor import ImageProcessor
from lorabay.ops import Backend
from lorabay.ops.patch import Patch
from lorabay.proto import shard_pb2 as pb
from lorabay.shard import device
from lorabay.shard.settings import ShardSettings
from lorabay.utils.errors import ImageError, safe_error_name
from lorabay.utils.memory import CPU, trim_heap

# Features are cached, since each turn of a chat sends all its images again.
CACHE_BYTES = 128 << 20
_POLL_SECONDS = 0.1
_NICENESS = 5  # where both want a core, steps get three quarters of it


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
        backend: Backend,
        settings: ShardSettings,
    ) -> None:
        self._tower = tower
        self._target_modules = target_modules
        self._store = store
        self._format = backend.format
        self._settings = settings
        self._cache: dict[_CacheKey, pb.EncodedImage] = {}  # least recently used first
        self._lock = threading.Lock()
        self._thread = ThreadPoolExecutor(1)
        previous_threads = torch.get_num_threads()
        self._thread.submit(self._prepare_thread, backend.threads).result()
        torch.set_num_threads(previous_threads)  # for the threads that start later

    def encode(self, request: pb.ImageRequest, is_wanted: Callable[[], bool]) -> pb.ImageResponse:
        """Fetches and encodes an image. `is_wanted` turns false if the router cancels the call."""
        try:
            content = image_io.fetch(request.url, self._settings)
            image = image_io.open_image(content, self._settings)
            key = _CacheKey(
                request.scope, self._image_digest(request, content), self._tower_digest(request)
            )
            encoded = self._cached(key) or self._encode_in_queue(request, image, key, is_wanted)
            _check_length(encoded.num_tokens, request)
        except ImageError as error:
            return pb.ImageResponse(invalid=str(error))
        except Exception as error:  # such as a lack of memory, which must harm no other request
            logger.exception("Encoding an image failed")
            return pb.ImageResponse(unavailable=f"encoding it failed ({safe_error_name(error)})")
        return pb.ImageResponse(encoded=encoded)

    def _prepare_thread(self, threads: int) -> None:
        device.enter(self._format.device)
        with suppress(OSError):
            thread_id = threading.get_native_id()
            niceness = os.getpriority(os.PRIO_PROCESS, thread_id) + _NICENESS
            os.setpriority(os.PRIO_PROCESS, thread_id, niceness)
        if self._format.device != CPU:
            torch.cuda.set_stream(torch.cuda.Stream())
        torch.get_num_threads()  # initialises this thread's count, which would undo the next line
        torch.set_num_threads(threads)

    def _image_processor(self, request: pb.ImageRequest) -> ImageProcessor:
        task = self._store.layout(request.adapter).task if request.HasField("adapter") else None
        return (task and task.image_processor) or self._tower.image_processor

    def _image_digest(self, request: pb.ImageRequest, content: bytes) -> str:
        """Hashes the file with the processor's settings, since an aLoRA shares base KV blocks."""
        digest = hashlib.sha256(self._image_processor(request).settings.encode())
        digest.update(content)
        return digest.hexdigest()

    def _tower_digest(self, request: pb.ImageRequest) -> str:
        """Returns the adapter's digest, or "" if it leaves the tower's features unchanged."""
        if not request.HasField("adapter"):
            return ""
        layout = self._store.layout(request.adapter)
        # The tower's target modules have the highest indices.
        tower_mask = layout.active_modules.module_mask >> self._tower.target_modules[0].index
        return layout.digest if tower_mask else ""

    def _encode_in_queue(
        self, request: pb.ImageRequest, image: Image, key: _CacheKey, is_wanted: Callable[[], bool]
    ) -> pb.EncodedImage:
        """Waits for the encoder's thread. A request that ends meanwhile leaves the queue."""
        # The executor keeps a cancelled job in its queue, so `job` lets go of the image.
        job = [partial(self._encode, request, image, key)]
        encoding = self._thread.submit(lambda: job[0]())
        while not wait([encoding], _POLL_SECONDS).done:
            if not is_wanted() and encoding.cancel():
                job.clear()
                raise ImageError("its request has ended")
        return encoding.result()

    def _encode(self, request: pb.ImageRequest, image: Image, key: _CacheKey) -> pb.EncodedImage:
        if encoded := self._cached(key):  # by a request that came together with this one
            return encoded
        processed = self._tower.process(image_io.decode(image), self._image_processor(request))
        _check_length(processed.num_tokens, request)
        message = pb.Image(digest=key.image_digest, width=processed.width)
        encoded = pb.EncodedImage(
            text=processed.text, num_tokens=processed.num_tokens, image=message
        )
        if request.skips_features:
            return encoded
        patches = self._read_patches(request.adapter) if key.tower_digest else {}
        features = self._tower.encode(processed, patches)
        if not features.isfinite().all():
            raise ImageError("its features are not finite; are the adapter's weights too large?")
        encoded.image.features = features.numpy().tobytes()
        self._add_to_cache(key, encoded)
        trim_heap()
        return encoded

    def _read_patches(self, handle: int) -> Mapping[int, Patch]:
        layout, memory = self._store.read(handle)
        return unpack_adapter(layout, memory, self._target_modules, self._format).patches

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


def _check_length(num_tokens: int, request: pb.ImageRequest) -> None:
    if num_tokens > request.max_tokens:
        raise ImageError(
            f"it takes {num_tokens} tokens, and the model's context leaves {request.max_tokens}"
        )
