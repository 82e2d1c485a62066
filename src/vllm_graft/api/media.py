"""Reads the images that a request names."""

import base64
import io
import time
from collections.abc import Collection

import PIL.Image
import urllib3

MOST_BYTES = 96 << 20
MOST_PIXELS = 8192 * 8192
_FORMATS = ["PNG", "JPEG", "WEBP", "GIF", "BMP"]
_SECONDS = 30


def open_image(url: str, hosts: Collection[str]) -> PIL.Image.Image:
    """Reads only the header; the pixels are decoded when they are used."""
    data = base64.b64decode(url.partition(",")[2] + "==") if url.startswith("data:") else _download(url, hosts)
    try:
        picture = PIL.Image.open(io.BytesIO(data), formats=_FORMATS)
        too_large = picture.width * picture.height > MOST_PIXELS
    except PIL.Image.DecompressionBombError:
        too_large = True
    except OSError:
        raise ValueError(f"an image is not one of {', '.join(_FORMATS)}") from None
    if too_large:
        raise ValueError(f"an image has more than {MOST_PIXELS} pixels")
    return picture


def _download(url: str, hosts: Collection[str]) -> bytes:
    """The library that fetches is the one that says which host a URL means. Redirects are not followed."""
    parsed = urllib3.util.parse_url(url[:8192])
    if parsed.scheme not in ("http", "https") or parsed.host not in hosts:
        raise ValueError("images must be data: URLs, or come from a host that --allowed-media-domains lists")
    data, deadline = bytearray(), time.monotonic() + _SECONDS
    try:
        with urllib3.PoolManager(timeout=_SECONDS, retries=False) as pool:
            response = pool.request("GET", parsed.url, redirect=False, preload_content=False)
            if response.status != 200:
                raise ValueError(f"an image's host answered with status {response.status}")
            for piece in response.stream(1 << 16):
                data += piece
                if len(data) > MOST_BYTES or time.monotonic() > deadline:
                    raise ValueError(f"an image has more than {MOST_BYTES} bytes, or takes over {_SECONDS} s to fetch")
    except urllib3.exceptions.HTTPError as error:
        raise ValueError(f"an image could not be fetched: {type(error).__name__}") from None
    return bytes(data)
