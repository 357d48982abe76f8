"""Fetches and decodes images, within the server's limits."""

import asyncio
import base64
import io
import warnings
from collections.abc import Callable, Sequence
from typing import Protocol

import aiohttp
import numpy as np
from PIL import Image, ImageOps
from yarl import URL

from lorabay.utils.errors import ImageError, safe_error_name

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_FETCH_SECONDS = 10
_POLL_SECONDS = 0.1
_MAX_REDIRECTS = 3
warnings.simplefilter("ignore", Image.DecompressionBombWarning)


class ImageLimits(Protocol):
    """The flags of `lorabay serve` that limit images."""

    @property
    def max_image_size(self) -> int: ...

    @property
    def max_image_pixels(self) -> int: ...

    @property
    def allowed_media_domains(self) -> Sequence[str]: ...


def fetch(url: str, limits: ImageLimits, is_wanted: Callable[[], bool] = lambda: True) -> bytes:
    """Returns the file at a URL. No error quotes the URL, which may be signed."""
    try:
        if url[:5].lower() != "data:":
            return asyncio.run(_download_while_wanted(URL(url), limits, is_wanted))
        head, _, data = url.partition(",")
        if not head.lower().endswith(";base64"):
            raise ImageError("a data URL must have the form data:image/png;base64,DATA")
        content = base64.b64decode("".join(data.split()), validate=True)
    except TimeoutError as error:
        raise ImageError(f"fetching it took over {_FETCH_SECONDS} seconds") from error
    except (aiohttp.ClientError, OSError) as error:
        raise ImageError(f"fetching it failed ({safe_error_name(error)})") from error
    except ValueError as error:
        raise ImageError("its URL, or the base64 in it, is malformed") from error
    _check_size(len(content), limits)
    return content


def open_image(content: bytes, limits: ImageLimits) -> Image.Image:
    """Reads only the file's header, and checks the image's size."""
    # Opening a GIF may already fill its canvas, unless that has twice as many pixels as this.
    limit = limits.max_image_pixels
    Image.MAX_IMAGE_PIXELS = limit
    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
    except Image.DecompressionBombError as error:
        raise ImageError(
            f"it has over {2 * limit} pixels, but --max-image-pixels is {limit}"
        ) from error
    except Exception as error:  # a damaged file raises nearly any type
        raise ImageError("it is no PNG, JPEG, WebP or GIF file") from error
    if image.width * image.height > limit:
        raise ImageError(
            f"it has {image.width} by {image.height} pixels, but --max-image-pixels is {limit}"
        )
    return image


def decode(image: Image.Image) -> Image.Image:
    """Returns the image as a viewer shows it: upright, opaque, and in 8-bit RGB.

    Pillow's own conversion to RGB would drop the transparency, and clip 16-bit greys to white."""
    try:
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):
            image = _to_8_bits(image)
        if image.has_transparency_data:
            return _on_background(image.convert("RGBA"))
        return image.convert("RGB")
    except Exception as error:
        raise ImageError(f"its file is damaged: {error}") from error


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Scales 16-bit greys. Pillow itself scales every other kind of 16-bit pixel."""
    levels = np.asarray(image)
    scaled = Image.fromarray((levels >> 8).astype(np.uint8))
    if (transparent_level := image.info.get("transparency")) is not None:
        scaled.putalpha(Image.fromarray(levels != transparent_level))
    return scaled


def _on_background(image: Image.Image) -> Image.Image:
    """Flattens an image onto white as transformers does, or onto black if that leaves it blank."""

    def flatten_onto(colour: str) -> Image.Image:
        return Image.alpha_composite(Image.new("RGBA", image.size, colour), image).convert("RGB")

    on_white = flatten_onto("white")
    is_blank = on_white.getextrema() == ((255, 255),) * 3
    min_alpha, max_alpha = image.getchannel("A").getextrema()
    is_white_ink = is_blank and min_alpha != max_alpha
    return flatten_onto("black") if is_white_ink else on_white


async def _download_while_wanted(
    url: URL, limits: ImageLimits, is_wanted: Callable[[], bool]
) -> bytes:
    """Stops once the request has ended, since the router has then given its turn to another."""
    download = asyncio.create_task(asyncio.wait_for(_download(url, limits), _FETCH_SECONDS))
    while not download.done():
        if not is_wanted():
            raise ImageError("its request has ended")
        await asyncio.wait([download], timeout=_POLL_SECONDS)
    return download.result()


async def _download(url: URL, limits: ImageLimits) -> bytes:
    allowed = {host.lower() for host in limits.allowed_media_domains}
    async with aiohttp.ClientSession() as session:
        for _ in range(_MAX_REDIRECTS + 1):
            if url.scheme not in ("http", "https"):
                raise ImageError("its URL must begin with data:, https: or http:")
            if url.raw_host not in allowed:
                raise ImageError(f"host {url.raw_host!r} is not among --allowed-media-domains")
            async with session.get(url, allow_redirects=False) as response:
                if response.status // 100 == 3 and "Location" in response.headers:
                    url = url.join(URL(response.headers["Location"]))
                    continue
                if response.status != 200:
                    raise ImageError(f"fetching it failed (status {response.status})")
                content = bytearray()
                async for data in response.content.iter_any():
                    content += data
                    _check_size(len(content), limits)
                return bytes(content)
    raise ImageError(f"it is redirected more than {_MAX_REDIRECTS} times")


def _check_size(size: int, limits: ImageLimits) -> None:
    if size > limits.max_image_size:
        raise ImageError(f"it has more than {limits.max_image_size} bytes (--max-image-size)")
