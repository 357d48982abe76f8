"""Encodes images one at a time, on a thread of their own, so that no step waits for one."""

import hashlib
import os
import threading
from collections.abc import Callable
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
from lorabay.proto import shard_pb2 as pb
from lorabay.shard import device
from lorabay.shard.settings import ShardSettings
from lorabay.utils.errors import ImageError, safe_error_name
from lorabay.utils.memory import CPU, trim_heap

# Each turn of a chat sends all its images again.
CACHE_BYTES = 128 << 20
_POLL_SECONDS = 0.1
_NICENESS = 5  # where both want a core, steps get three quarters of it


class _Key(NamedTuple):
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
        self._tower, self._target_modules, self._store = tower, target_modules, store
        self._format, self._settings = backend.format, settings
        self._cache: dict[_Key, pb.EncodedImage] = {}  # least recently used first
        self._lock, self._thread = threading.Lock(), ThreadPoolExecutor(1)
        usual = torch.get_num_threads()
        self._thread.submit(self._prepare_thread, backend.threads).result()
        torch.set_num_threads(usual)  # for the threads that start later

    def encode(self, request: pb.ImageRequest, is_wanted: Callable[[], bool]) -> pb.ImageResponse:
        try:
            content = image_io.fetch(request.url, self._settings)
            image = image_io.open_image(content, self._settings)
            key = _Key(
                request.scope, self._image_digest(request, content), self._tower_digest(request)
            )
            encoded = self._cached(key) or self._in_turn(request, image, key, is_wanted)
            _check_length(encoded.num_tokens, request)
        except ImageError as error:
            return pb.ImageResponse(invalid=str(error))
        except Exception as error:  # such as a lack of memory, which must harm no other request
            logger.exception("Encoding an image failed")
            return pb.ImageResponse(unavailable=f"encoding it failed ({safe_error_name(error)})")
        return pb.ImageResponse(encoded=encoded)

    def _prepare_thread(self, threads: int) -> None:
        device.enter(where := self._format.device)
        with suppress(OSError):
            own = threading.get_native_id()
            os.setpriority(os.PRIO_PROCESS, own, os.getpriority(os.PRIO_PROCESS, own) + _NICENESS)
        if where != CPU:
            torch.cuda.set_stream(torch.cuda.Stream())
        torch.get_num_threads()  # a thread's first call would undo the next
        torch.set_num_threads(threads)

    def _image_processor(self, request: pb.ImageRequest) -> ImageProcessor:
        task = self._store.layout(request.adapter).task if request.HasField("adapter") else None
        return (task and task.image_processor) or self._tower.image_processor

    def _image_digest(self, request: pb.ImageRequest, content: bytes) -> str:
        """The prefix cache needs the settings too: an aLoRA shares the base model's blocks."""
        digest = hashlib.sha256(self._image_processor(request).settings.encode())
        digest.update(content)
        return digest.hexdigest()

    def _tower_digest(self, request: pb.ImageRequest) -> str:
        """Adapters that leave the tower alone share the base model's features."""
        if not request.HasField("adapter"):
            return ""
        layout = self._store.layout(request.adapter)
        return (
            layout.digest
            if layout.active_modules.module_mask >> self._tower.target_modules[0].index
            else ""
        )

    def _in_turn(
        self, request: pb.ImageRequest, image: Image, key: _Key, is_wanted: Callable[[], bool]
    ) -> pb.EncodedImage:
        """A request that ends meanwhile leaves the queue, and takes its bytes along."""
        given = [partial(self._encode, request, image, key)]
        encoding = self._thread.submit(lambda: given[0]())
        while not wait([encoding], _POLL_SECONDS).done:
            if not is_wanted() and encoding.cancel():
                given.clear()
                raise ImageError("its request has ended")
        return encoding.result()

    def _encode(self, request: pb.ImageRequest, image: Image, key: _Key) -> pb.EncodedImage:
        if encoded := self._cached(key):  # by a request that came together with this one
            return encoded
        processed = self._tower.process(image_io.decode(image), self._image_processor(request))
        _check_length(processed.num_tokens, request)
        own = pb.Image(digest=key.image_digest, width=processed.width)
        encoded = pb.EncodedImage(text=processed.text, num_tokens=processed.num_tokens, image=own)
        if request.skips_features:
            return encoded
        patches = (
            unpack_adapter(
                *self._store.read(request.adapter), self._target_modules, self._format
            ).patches
            if key.tower_digest
            else {}
        )
        if not (features := self._tower.encode(processed, patches)).isfinite().all():
            raise ImageError("its features are not finite; are the adapter's weights too large?")
        encoded.image.features = features.numpy().tobytes()
        self._keep(key, encoded)
        trim_heap()
        return encoded

    def _cached(self, key: _Key) -> pb.EncodedImage | None:
        with self._lock:
            if encoded := self._cache.pop(key, None):
                self._cache[key] = encoded
            return encoded

    def _keep(self, key: _Key, encoded: pb.EncodedImage) -> None:
        with self._lock:
            self._cache[key] = encoded
            width = (
                self._tower.levels
                * self._target_modules.embed_tokens.shape[1]
                * torch.float32.itemsize
            )
            tokens = sum(each.num_tokens for each in self._cache.values())
            while tokens * width > CACHE_BYTES:
                tokens -= self._cache.pop(next(iter(self._cache))).num_tokens


def _check_length(count: int, request: pb.ImageRequest) -> None:
    if count > request.max_tokens:
        raise ImageError(
            f"it takes {count} tokens, and the model's context leaves {request.max_tokens}"
        )
