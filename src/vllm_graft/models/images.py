"""Images on the host: their size in tokens, their place in a prompt, and their rotary positions."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
import PIL.Image
import PIL.ImageOps

from vllm_graft.errors import UnsupportedError
from vllm_graft.models.qwen_config import is_qwen3_5
from vllm_graft.models.settings_files import Count, typed

MOST_IMAGES = 256  # in a request, unless --limit-mm-per-prompt says otherwise
MOST_TOKENS = 4096  # for an image, unless --mm-processor-kwargs has max_pixels
_LEAST_PIXELS = 256 * 256


class Image(msgspec.Struct, frozen=True, array_like=True):
    start: int  # of its tokens in the prompt
    rows: int  # of tokens
    columns: int
    digest: bytes
    pixels: bytes  # RGB, row after row

    @property
    def stop(self) -> int:
        return self.start + self.rows * self.columns

    @property
    def rotary_shift(self) -> int:
        """Text after an image goes on from its longer side, not from its number of tokens."""
        return max(self.rows, self.columns) - self.rows * self.columns

    def at(self, start: int) -> "Image":
        return msgspec.structs.replace(self, start=start)

    def without_pixels(self) -> "Image":
        return msgspec.structs.replace(self, pixels=b"")


def rotary_positions(start: int, count: int, shift: int, images: Sequence[Image]) -> np.ndarray:
    """[3, count] for tokens from `start` on. `shift` comes from the images that end before them."""
    at = np.arange(start, start + count)
    positions = np.empty((3, count), dtype=np.int64)
    positions[:] = at + shift
    for image in images:
        inside = (at >= image.start) & (at < image.stop)
        row, column = np.divmod(at[inside] - image.start, image.columns)
        positions[:, inside] = image.start + shift + np.stack([0 * row, row, column])
        shift += image.rotary_shift
        positions[:, at >= image.stop] += image.rotary_shift
    return positions


@dataclass(frozen=True)
class Preprocessing:
    """What we take from preprocessor_config.json."""

    size: dict[str, Count | None] = field(default_factory=dict)
    min_pixels: Count = 0
    max_pixels: Count = 0
    image_mean: float | tuple[float, float, float] = 0.5
    image_std: float | tuple[float, float, float] = 0.5

    def __post_init__(self) -> None:
        """Not as bounds in the types: msgspec 0.23 crashes on a union of a bounded float and a tuple."""
        if not np.isfinite(self.image_mean).all():
            raise ValueError("image_mean must be finite")
        if not (np.isfinite(self.image_std) & np.greater(self.image_std, 0)).all():
            raise ValueError("image_std must be finite and above 0")


@dataclass(frozen=True)
class ImageRules:
    token: int  # stands for an image in a prompt
    side: int  # pixels that one token covers
    least_pixels: int
    most_pixels: int
    most_images: int
    published: Preprocessing

    @classmethod
    def of(cls, model_config: Any) -> "ImageRules | None":
        """None if the configuration has no vision tower, or the operator allows no images."""
        config, limits = model_config.hf_config, model_config.multimodal_config
        most_images = limits.limit_per_prompt["image"] if limits else MOST_IMAGES
        if not (is_qwen3_5(config) and config.vision and most_images):
            return None
        side = config.vision.patch_size * config.vision.spatial_merge_size
        published = typed(model_config.hf_image_processor_config, Preprocessing, "preprocessor_config.json")
        least = published.min_pixels or published.size.get("shortest_edge") or _LEAST_PIXELS
        most = min(published.max_pixels or published.size.get("longest_edge") or math.inf, MOST_TOKENS * side**2)
        asked = dict(model_config.mm_processor_kwargs or {})
        least, most = asked.pop("min_pixels", least), asked.pop("max_pixels", most)
        if asked or not all(isinstance(each, int | float) for each in (least, most)) or most < side**2:
            raise UnsupportedError(f"--mm-processor-kwargs takes min_pixels, and max_pixels of {side**2} or more")
        return cls(config.image_token_id, side, min(least, most), most, most_images, published)

    def grid(self, width: int, height: int) -> tuple[int, int]:
        """Rows and columns of tokens: the nearest to the image's own size that the pixel limits allow."""
        sides = np.array([height, width]) / self.side
        grid, most = sides.round(), self.most_pixels // self.side**2
        if grid.prod() * self.side**2 > self.most_pixels:
            grid = np.floor(sides / math.sqrt(height * width / self.most_pixels))
        elif grid.prod() * self.side**2 < self.least_pixels:
            grid = np.ceil(sides * math.sqrt(self.least_pixels / (height * width)))
        rows = min(max(1, int(grid[0])), most)
        return rows, min(max(1, int(grid[1])), most // rows)

    def insert(self, tokens: list[int], given: Any, most_tokens: int) -> tuple[list[int], list[Image]]:
        """Repeats each image's token as often as the image needs."""
        pictures = list(given) if isinstance(given, list | tuple) else [given]
        marks = [at for at, token in enumerate(tokens) if token == self.token]
        self.check_count(len(pictures))
        if len(marks) != len(pictures):
            raise ValueError(f"the prompt has {len(marks)} image placeholders for {len(pictures)} images")

        expanded: list[int] = []
        images = []
        for mark, after_previous, picture in zip(marks, [0] + [mark + 1 for mark in marks], pictures):
            expanded += tokens[after_previous:mark]
            images.append(self._prepared(picture, len(expanded)))
            expanded += [self.token] * (images[-1].stop - images[-1].start)
            self.check_length(len(expanded), most_tokens)
        return expanded + tokens[marks[-1] + 1 if marks else 0 :], images

    def check_count(self, images: int) -> None:
        if images > self.most_images:
            raise ValueError(f"a request can have at most {self.most_images} images")

    @staticmethod
    def check_length(tokens: int, most_tokens: int) -> None:
        if tokens > most_tokens:
            raise ValueError(f"with its images, the prompt exceeds the maximum context length of {most_tokens}")

    def scaled(self, picture: object) -> PIL.Image.Image:
        picture = upright_rgb(picture)
        rows, columns = self.grid(*picture.size)
        return picture.resize((columns * self.side, rows * self.side), PIL.Image.Resampling.BICUBIC)

    def _prepared(self, given: object, start: int) -> Image:
        picture = self.scaled(given)
        rows, columns, pixels = picture.height // self.side, picture.width // self.side, picture.tobytes()
        return Image(start, rows, columns, hashlib.sha256(f"{rows} {columns} ".encode() + pixels).digest(), pixels)


def upright_rgb(picture: object) -> PIL.Image.Image:
    """As a viewer would show it on white."""
    if not isinstance(picture, PIL.Image.Image) or not min(picture.size):
        raise ValueError("an image must be a PIL image of at least one pixel")
    try:
        upright = PIL.ImageOps.exif_transpose(picture)
        if upright.mode in ("RGBA", "LA", "PA") or "transparency" in upright.info:
            upright = PIL.Image.alpha_composite(PIL.Image.new("RGBA", upright.size, "white"), upright.convert("RGBA"))
        return upright.convert("RGB")
    except Exception as error:  # PIL decodes only now, and its decoders raise all kinds
        raise ValueError(f"an image cannot be decoded ({type(error).__name__})") from None
