"""Reads one rank's share of named tensors."""

import zlib
from collections.abc import Sequence
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from vllm_graft.devices import release_reserve
from vllm_graft.errors import GraftError, UnsupportedError

Shape = tuple[int, ...]


class Checkpoint:
    def __init__(self, files: Sequence[str], device: torch.device, dtype: torch.dtype, rank: int, ranks: int) -> None:
        self.device, self.dtype, self.rank, self.ranks = device, dtype, rank, ranks
        self._files: dict[str, Any] = {}
        for path in files:
            try:
                file = safe_open(path, "pt")
            except SafetensorError as error:
                raise GraftError(f"{path} is damaged or incomplete: {error}") from error
            self._files |= dict.fromkeys(file.keys(), file)

    def has(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self._files)

    def share(self, count: int, what: str, size: int = 1, offset: int = 0) -> slice:
        """This rank's part of `count` things that each span `size`, from `offset` on."""
        if count % self.ranks:
            raise UnsupportedError(f"-tp {self.ranks} does not divide this model's {count} {what}")
        each = count // self.ranks * size
        return slice(offset + self.rank * each, offset + (self.rank + 1) * each)

    def read(
        self, name: str, shape: Shape, *parts: slice, dim: int = 0, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        """The tensor, which must have `shape`, or its `parts` along `dim` joined together."""
        pieces = [
            self._read(name, shape, (slice(None),) * dim + (part,), dtype or self.dtype)
            for part in parts or [slice(None)]
        ]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim)

    def release_scratch(self) -> None:
        """Otherwise later weights land in the holes that reading left, and a fifth of the card can be lost."""
        release_reserve(self.device)

    def _read(self, name: str, shape: Shape, index: tuple[slice, ...], dtype: torch.dtype) -> torch.Tensor:
        if name not in self._files:
            raise GraftError(f"the checkpoint lacks the tensor {name}")
        stored = self._files[name].get_slice(name)
        if tuple(stored.get_shape()) != shape:
            raise GraftError(f"{name} has the shape {stored.get_shape()}; config.json implies {list(shape)}")
        if stored.get_dtype() not in ("F32", "F16", "BF16"):
            raise UnsupportedError(f"{name} is stored as {stored.get_dtype()}; there are no kernels for that")
        # A copy even on a CPU, so that the model never depends on the mapped file.
        return stored[index].to(self.device, dtype, copy=True).contiguous()


class RandomCheckpoint(Checkpoint):
    """For `--load-format dummy`: has every tensor, made on the device at a scale that keeps activations near 1."""

    def has(self, prefix: str) -> bool:
        return True

    def _read(self, name: str, shape: Shape, index: tuple[slice, ...], dtype: torch.dtype) -> torch.Tensor:
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(f"{name} {index}".encode()))
        tensor = torch.empty(torch.empty(shape, device="meta")[index].shape, device=self.device, dtype=dtype)
        fan_in = 1 if "embed_tokens" in name else shape[-1] if len(shape) > 1 else 100
        return tensor.normal_(float(name.endswith("linear_attn.norm.weight")), fan_in**-0.5, generator=generator)
